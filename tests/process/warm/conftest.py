"""A build whose "vLLM" runs the code that it is given, so that a warm process can be asked what it is."""

import json
import textwrap
import time

import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.process.warm.fork_servers import ForkServers
from pytest_vllm_repro.process.warm.pool import ForkServerPool
from tests.standin import make_build

FILES = {
    "__init__.py": """
        import os
        __version__ = "0.19.0"
        IMPORTED_BY = os.getpid()
        SETTING = os.environ.get("VLLM_AT_IMPORT")
        TUNING = os.environ.get("TORCHINDUCTOR_TUNING")
        state = []
        exec(os.environ.get("ON_IMPORT", ""))
    """,
    "platforms/cpu.py": 'os.environ["TORCHINDUCTOR_TUNING"] = "1"',
    "model_executor/models/registry.py": """
        import os, sys, vllm
        print(sys.stdin.read(), vllm.IMPORTED_BY)
        sys.exit(3)
    """,
    "entrypoints/cli/main.py": """
        import json, multiprocessing, os, sys, time, vllm

        def tell(answer):
            print("answer", json.dumps(answer), flush=True)

        def spawn(code):
            os.environ.setdefault("TORCHINDUCTOR_TUNING", "1")
            child = multiprocessing.get_context("spawn").Process(target=run, args=(code,))
            child.start()
            return child

        def run(code):
            exec(code, globals())

        if __name__ == "__main__":
            run(sys.argv[1])
    """,
}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def answers(running):
    lines = running.log.read_text().splitlines()
    return [json.loads(line.removeprefix("answer ")) for line in lines if line.startswith("answer ")]


def finished(running):
    """The root's exit status."""
    return eventually(lambda: [end for end in running.tree.exits() if end.root])[0].code


@pytest.fixture(scope="session")
def obedient(tmp_path_factory):
    folder = make_build(tmp_path_factory.mktemp("obedient"), "0.19.0+cpu")
    [package] = folder.glob("lib/*/site-packages/vllm")
    for name, text in FILES.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(textwrap.dedent(text))
    return folder


@pytest.fixture
def launcher(obedient, own_host):
    build = ensure_build(parse_spec(str(obedient)), print)
    pool = ForkServerPool.create()
    with acquire(Requirement(cpu=True), "cpu", holder="test", timeout=60, on_wait=print) as lease:
        yield Launcher(build, lease, fork_servers=ForkServers(pool, 60, print))
    pool.close()
    assert not pool.folder.exists()


@pytest.fixture
def start(launcher):
    names = iter(range(100))

    def start(code, **env):
        env = {**launcher.lease.env(), **env}
        return launcher.start(
            launcher.command(f"engine-{next(names)}", VllmServe.module, [textwrap.dedent(code)], env)
        )

    return start


@pytest.fixture
def ask(start):
    def ask(code, **env):
        running = start(code, **env)
        assert finished(running) == 0, running.log.read_text()
        return answers(running)

    return ask
