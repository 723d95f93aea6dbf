"""What a trial has to know of a program in order to start it. `vllm_serve.py` is the fullest example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from pytest_vllm_repro.clusters.cluster import Cluster
from pytest_vllm_repro.engine.signs import Signs
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.scenario.given_files import named_paths
from pytest_vllm_repro.scenario.launch import Launch


@dataclass(frozen=True)
class Place:
    """What the trial has chosen for one program."""

    folder: Path
    """A folder of its own, which does not exist yet."""
    port: int
    peer_port: int
    """A port that all programs of the trial are given, at which peers can meet."""
    devices: Sequence[Device]
    env: dict[str, str]
    """The variables that make those devices visible."""
    platform: str
    cluster: Cluster | None = None


class Invocation(NamedTuple):
    module: str
    """It runs as `python -m MODULE ARGS` in the build. Without a module, `args` is the whole command."""
    args: list[str]
    env: dict[str, str]


class Program(Protocol):
    """A server or a script. The defaults are those of one that needs nothing special."""

    kind: ClassVar[str]
    """Its name in a scenario, and in `programs.py`."""
    folder_name: ClassVar[str]
    """With a number, this names its folder in the evidence."""
    takes_vllm_options: ClassVar[bool] = False
    """Whether its arguments are those of `vllm serve`, which a preflight can check and reduce can shrink."""
    launch: Launch
    """What the test gave. Its `env` goes over that of the invocation."""
    signs: Signs
    needs_ray: bool = False
    why_not_warm: str | None = None

    def __init__(self, launch: Launch, **settings: Any) -> None: ...

    def invocation(self, place: Place) -> Invocation: ...

    def as_typed(self, args: Sequence[str]) -> list[str]:
        """Return the command that a user would type for these arguments of its invocation."""
        return list(args)

    def prepare(self, launcher: Launcher) -> None:
        """Raise an error that names the fix if it cannot run here, and add to the build what it needs."""
        return

    def share_of(self, leased: Sequence[Device]) -> Sequence[Device]:
        return leased

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        return None

    def given_paths(self) -> dict[str, str]:
        """Return the files and folders that the evidence should copy, as `named_paths` does."""
        return named_paths(self.launch)

    def own_files(self) -> dict[str, Path]:
        """Return the plugin's folders that it runs from, by the names of their copies in the evidence."""
        return {}

    def source(self) -> Path | None:
        """Return the file that a report of its failure should quote."""
        return None

    def settings(self) -> dict[str, Any]:
        """Return what a scenario has to store, besides the launch, to make this program again."""
        return {}


def equal_share(devices: Sequence[Device], rank: int, of: int) -> Sequence[Device]:
    size = len(devices) // of
    return devices[rank * size : (rank + 1) * size]
