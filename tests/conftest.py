import functools
import itertools
import signal
import textwrap

import httpcore  # noqa: F401  # If pytester unloaded it, httpx would no longer know its exceptions.
import pytest

from pytest_vllm_repro.catalogue.pytest_runs import catalogue
from tests.standin import PREAMBLE, Ran, make_build, read_results

# `make test-cluster` names the first of these, and the second holds a release's own output.
collect_ignore = ["two_hosts", "released/written"]


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """`standin("0.19.0+cpu")` is the path of a build with the stand-in engine."""
    root = tmp_path_factory.mktemp("builds")
    build = functools.cache(lambda version: make_build(root / version, version))
    return lambda version="0.19.0+cpu": build(version)


@pytest.fixture(scope="session")
def shipped_cases():
    return catalogue()


@pytest.fixture
def own_host(tmp_path_factory, monkeypatch):
    """Keeps a test away from the user's build cache and leases, and from a CI runner's settings."""
    monkeypatch.setenv("PYTEST_VLLM_REPRO_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("PYTEST_VLLM_REPRO_LOCKS", str(tmp_path_factory.mktemp("locks")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTEST_VLLM_REPRO_PUBLIC", "STANDIN_*")
    for name in ("GITHUB_ACTIONS", "PYTEST_XDIST_WORKER", "CI"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def run_cases(pytester, standin, own_host):
    """Runs pytest on `source`, which may use what PREAMBLE defines, against stand-in builds."""
    numbers = itertools.count()

    def run(source, *options, builds=("0.19.0+cpu",)):
        pytester.makepyfile(test_case=PREAMBLE + textwrap.dedent(source))
        results = pytester.path / f"results-{next(numbers)}"
        named = [f"--vllm={standin(version)}" for version in builds]
        quick = ["-p", "no:hypothesispytest", "-p", "no:anyio", "-p", "no:cacheprovider"]
        result = pytester.runpytest_subprocess("-v", *quick, f"--vllm-results={results}", *named, *options)
        return Ran(result, read_results(results), results)

    return run


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, and runs that tests interrupt would inherit it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
