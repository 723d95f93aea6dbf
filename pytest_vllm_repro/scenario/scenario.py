"""Everything that a trial starts and sends. It drives replay, `repro.sh`, drafted cases and `reduce`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_vllm_repro.scenario.launch import Deadlines, Launch
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import STORED, read_bytes, read_json

SCENARIO_FILE = "scenario.json"
FIRST_ENGINE = "engine-1"


@dataclass(frozen=True)
class Request:
    """Its payload is one of `body`, `content` and `file`."""

    number: int
    """Its place among the test's requests, from 1, also once others are dropped. 0: the plugin's probe."""
    path: str
    body: Any = None
    """JSON data."""
    content: str | None = None
    file: str | None = None
    """A name in `Scenario.files`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    engine: str = FIRST_ENGINE
    sent: float = 0
    ended: float | None = 0
    """Both are seconds from the first step. None: it was never answered."""
    method: str = "POST"
    leaves_after: int | None = None
    """The client closed the connection after this many events of a stream; with 0, at `ended`."""
    follows: str | None = None
    """In a pair, the id of the producer's request whose KV it takes."""
    status: int | None = None
    """What it got, or the code of an error event in its stream."""
    in_stream: bool = False
    blamed: bool = False
    """The test failed on that reply."""
    checks_garbage: bool = False
    checks_promises: bool = False
    is_earlier: bool = False
    """An earlier test sent it to a shared engine."""


@dataclass(frozen=True)
class Check:
    """A call of `assert_no_leak` or `assert_memory_released`. It stands for the requests that it sent."""

    number: int
    name: str
    options: Mapping[str, Any]
    engine: str = FIRST_ENGINE
    sent: float = 0
    ended: float | None = 0


Step = Request | Check
_STEP_TYPES: dict[str, type[Step]] = {each.__name__: each for each in (Request, Check)}


@dataclass(frozen=True)
class Scenario:
    engines: Mapping[str, Launch]
    """By name, in the order of their starts. All serve before the first step."""
    steps: tuple[Step, ...] = ()
    ray_nodes: Mapping[str, int] = field(default_factory=dict)
    """The size of the Ray cluster of each engine that has one."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """By their paths in the evidence folder."""
    deadlines: Deadlines | None = None

    @property
    def launch(self) -> Launch:
        """Of a scenario with one engine."""
        [launch] = self.engines.values()
        return launch

    @property
    def nodes(self) -> int | None:
        """Of a scenario with one engine."""
        return next(iter(self.ray_nodes.values()), None)

    def to_json(self) -> dict[str, Any]:
        return {
            "engines": {name: launch.to_json() for name, launch in self.engines.items()},
            "steps": [{"kind": type(step).__name__, **vars(step)} for step in self.steps],
            "ray_nodes": self.ray_nodes,
            "files": list(self.files),
            "deadlines": self.deadlines and asdict(self.deadlines),
        }


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read_scenario(evidence: Path) -> Scenario:
    path = evidence / SCENARIO_FILE
    data = read_json(path, STORED)
    try:
        if outside := [
            name for name in data["files"] if ".." in Path(name).parts or Path(name).is_absolute()
        ]:
            raise BadInput(f"{path} names {outside[0]}, which is outside its folder. Run the test again.")
        return scenario_from_json(data, {name: read_bytes(evidence / name, STORED) for name in data["files"]})
    except (LookupError, TypeError, AttributeError):
        raise BadInput(f"{path} is not a whole scenario. Run the test again to write a new one.") from None


def scenario_from_json(data: Mapping[str, Any], files: Mapping[str, bytes]) -> Scenario:
    return Scenario(
        {name: Launch.from_json(launch) for name, launch in data["engines"].items()},
        tuple(_STEP_TYPES[step.pop("kind")](**step) for step in map(dict, data["steps"])),
        data["ray_nodes"],
        files,
        data["deadlines"] and Deadlines(**data["deadlines"]),
    )
