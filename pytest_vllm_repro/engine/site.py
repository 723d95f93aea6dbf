"""Where a test's processes run: one build, on leased devices, with a private folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.engine.environment import ALWAYS, inherited_environment, merge
from pytest_vllm_repro.engine.supervised import Supervised, scratch_dir
from pytest_vllm_repro.hardware.lease import Lease
from pytest_vllm_repro.support.paths import cache_dir


@dataclass(frozen=True)
class Command:
    """One `python -m MODULE ARGS` of the build. `env` holds only what is set on purpose."""

    name: str
    module: str
    args: Sequence[str]
    env: dict[str, str]
    scratch: Path
    """Removed when the command's processes are gone."""


@dataclass(frozen=True)
class Running:
    command: Command
    tree: Supervised
    log: Path
    environment: dict[str, str]


@dataclass
class Site:
    build: Build
    lease: Lease
    packages: Sequence[str] = ()
    extras: Path | None = None
    """The folder that holds `packages`."""
    folder: Path = field(init=False)
    """Holds logs and models until the lease ends. Logs reach the evidence only once they are redacted."""

    def __post_init__(self) -> None:
        self.folder = scratch_dir(self.lease)

    def command(self, name: str, module: str, args: Sequence[str], env: dict[str, str]) -> Command:
        return Command(name, module, args, merge(ALWAYS, env), scratch_dir(self.lease))

    def start(self, command: Command) -> Running:
        log = self.folder / f"{command.name}.log"
        log.touch()
        environment = self.environment(command)
        argv = [str(self.build.python), "-m", command.module, *command.args]
        tree = Supervised(argv, env=environment, log=log, lease=self.lease, scratch=command.scratch)
        return Running(command, tree, log, environment)

    def environment(self, command: Command) -> dict[str, str]:
        host = {
            "PATH": f"{self.build.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "TMPDIR": str(command.scratch),
        }
        if not self.build.managed and "PYTHONDONTWRITEBYTECODE" in os.environ:
            host["PYTHONDONTWRITEBYTECODE"] = os.environ["PYTHONDONTWRITEBYTECODE"]
        if self.extras:
            host["PYTHONPATH"] = str(self.extras)
        # One build must not load what another compiled.
        compiled = cache_dir() / "engine-cache" / self.build.id
        # Inductor's default lies in TMPDIR, where each engine would compile its sampler afresh.
        own_cache = {"VLLM_CACHE_ROOT": str(compiled), "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor")}
        return merge(own_cache, inherited_environment(), self.build.env, host, command.env)
