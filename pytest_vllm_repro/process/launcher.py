"""Where a test's processes run: one build, on leased devices, with a private folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from pathlib import Path

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.builds.cache.entry import CacheEntry
from pytest_vllm_repro.builds.installer.extras import ensure_extras
from pytest_vllm_repro.builds.toolkit import toolkit_env, toolkit_problems
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.models.generated import NO_VALUES_FILE
from pytest_vllm_repro.process.container.environment import container_environment
from pytest_vllm_repro.process.container.tree import ContainerTree
from pytest_vllm_repro.process.environment import (
    ALWAYS,
    ON_SIMULATED_CARDS,
    SEARCH_PATHS,
    inherited_environment,
    merge,
)
from pytest_vllm_repro.process.tree import ProcessTree, scratch_dir
from pytest_vllm_repro.process.warm.fork_servers import ForkServers, WarmTree
from pytest_vllm_repro.simulator.simulation import Simulation
from pytest_vllm_repro.support.paths import cache_dir, replace_file

_FOR_IMAGES = ("TMPDIR", "PYTHONPATH")
_said: set[str] = set()


@dataclass(frozen=True)
class Command:
    """One `python -m MODULE ARGS` of the build, or with no module just ARGS. `env` is what was chosen."""

    name: str
    module: str
    args: Sequence[str]
    env: dict[str, str]
    scratch: Path
    """Removed when the command's processes are gone."""


@dataclass(frozen=True)
class Running:
    command: Command
    tree: ProcessTree
    log: Path
    environment: dict[str, str]
    """As a real card would need it: the simulator's variables are left out."""
    progress: Callable[[str], None] = lambda text: None
    """Tells the user how far its start has come."""

    @property
    def is_warm(self) -> bool:
        return isinstance(self.tree, WarmTree) and self.tree.why_cold is None


@dataclass
class Launcher:
    build: Build
    lease: Lease
    packages: Sequence[str] = ()
    extras: Path | None = None
    """The folder that holds `packages`."""
    fork_servers: ForkServers | None = None
    """With these, engines start warm where they can."""
    progress: Callable[[str], None] = field(default=lambda text: None, kw_only=True)
    simulation: Simulation | None = field(default=None, kw_only=True)
    keeps_compiled: bool = field(default=True, kw_only=True)
    """Without this, vLLM's compile cache begins empty and goes with the lease."""
    folder: Path = field(init=False)
    """Holds logs and models until the lease ends. Logs reach the evidence only once they are redacted."""
    notes: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.folder = scratch_dir(self.lease)
        if self.lease.driver_cuda:
            self._warn_of_the_host()

    def _warn_of_the_host(self) -> None:
        """Say once in a run, before the first engine, what this host lacks for the build."""
        for problem in toolkit_problems(self.build, self.lease.driver_cuda, self.lease.devices):
            if problem not in _said:
                _said.add(problem)
                self.progress(f"warning: {problem}.")

    def add_package(self, requirement: str) -> None:
        """Add a package for whatever is started from now on."""
        if requirement not in self.packages:
            self.packages = (*self.packages, requirement)
            self.extras = ensure_extras(self.build, self.packages, self.progress)

    def command(self, name: str, module: str, args: Sequence[str], env: dict[str, str]) -> Command:
        return Command(name, module, args, merge(ALWAYS, env), scratch_dir(self.lease))

    def start(self, command: Command, *, may_fork: bool = True) -> Running:
        log = self.folder / f"{command.name}.log"
        log.touch()
        environment = self.environment(command)
        argv = [*([str(self.build.python), "-m", command.module] if command.module else []), *command.args]

        def progress(text: str) -> None:
            self.progress(f"{self.build.spec.label}, {command.name}: {text}")

        if self.build.image:
            if self.fork_servers:
                self.notes.append("started cold: an engine in a container cannot be forked")
            contained = ContainerTree(
                self.build.image, argv, env=environment, log=log, lease=self.lease, scratch=command.scratch
            )
            return Running(command, contained, log, environment, progress)
        fork_servers = self.fork_servers if may_fork else None
        supervise = partial(WarmTree, fork_servers, self.build) if fork_servers else ProcessTree
        if self.simulation:
            argv = [self._at_lasting_path(word) for word in argv]
        env = self.with_simulator(environment, command)
        tree = supervise(argv, env=env, log=log, lease=self.lease, scratch=command.scratch)
        if isinstance(tree, WarmTree) and tree.why_cold:
            self.notes.append(f"started cold: {tree.why_cold}")
        return Running(command, tree, log, environment, progress)

    def with_simulator(self, environment: dict[str, str], command: Command) -> dict[str, str]:
        """Return the variables with which the command really runs."""
        if self.simulation is None:
            return environment
        # What the test has chosen stays, but the simulator comes first on every search path.
        ours = {
            name: value
            for name, value in self.simulation.env.items()
            if name in SEARCH_PATHS or name not in command.env
        }
        return merge(ON_SIMULATED_CARDS | environment, ours)

    def _at_lasting_path(self, word: str) -> str:
        """Move a full-size model to the cache, since vLLM keys its compile cache by the model's path."""
        if not word.startswith(f"{self.folder}/") or not os.path.exists(f"{word}/{NO_VALUES_FILE}"):
            return word
        files = sorted(path for path in Path(word).rglob("*") if path.is_file())
        contents = {str(path.relative_to(word)): path.read_bytes() for path in files}
        lasting = (
            cache_dir()
            / "models"
            / digest({name: sha256(data).hexdigest() for name, data in contents.items()})
        )
        CacheEntry(lasting).hold()
        for name, data in contents.items():
            if not (lasting / name).exists():
                replace_file(lasting / name, data)
        return str(lasting)

    def environment(self, command: Command) -> dict[str, str]:
        host = {
            "PATH": f"{self.build.python.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            "TMPDIR": str(command.scratch),
        }
        if not self.build.managed and "PYTHONDONTWRITEBYTECODE" in os.environ:
            host["PYTHONDONTWRITEBYTECODE"] = os.environ["PYTHONDONTWRITEBYTECODE"]
        if self.extras:
            host["PYTHONPATH"] = str(self.extras)
        # One build must not load what another compiled, nor a real card what was measured on a simulated one.
        kind = "-simulated" if self.simulation else ""
        compiled = cache_dir() / "engine-cache" / f"{self.build.wheel_id}{kind}"
        toolkit = toolkit_env(self.build, compiled)
        if image := self.build.image:
            wanted = merge(
                {name: value for name, value in host.items() if name in _FOR_IMAGES}, toolkit, command.env
            )
            return container_environment(image, compiled, self.lease.devices, wanted)
        # Inductor's default lies in TMPDIR, where each engine would compile its sampler afresh.
        own_cache = {"VLLM_CACHE_ROOT": str(compiled), "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor")}
        if self.build.edit:
            # vLLM's own cache is not keyed by all the code that shapes it.
            own_cache["VLLM_CACHE_ROOT"] = str(self.build.edit.site.with_name(f"compiled{kind}"))
        if not self.keeps_compiled:
            host["VLLM_CACHE_ROOT"] = str(self.folder / "compiled")
        return merge(own_cache, inherited_environment(), self.build.env, host, toolkit, command.env)
