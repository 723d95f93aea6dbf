"""Everything that a trial starts and sends. It drives replay, `repro.sh`, drafted cases and `reduce`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_vllm_repro.scenario.launch import Deadlines, Launch
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import STORED, read_bytes, read_json

SCENARIO_FILE = "scenario.json"
FIRST_ENGINE = "engine-1"
VLLM_SERVE = "vllm serve"


@dataclass(frozen=True)
class Request:
    """A recorded request. Its payload is one of `body`, `content` and `file`."""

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
_STEP_TYPES: dict[str, type[Step]] = {kind.__name__: kind for kind in (Request, Check)}


@dataclass(frozen=True)
class Start:
    """Which program an engine is, and where its start comes among the others."""

    program: str = VLLM_SERVE
    settings: Mapping[str, Any] = field(default_factory=dict)
    """What that program needs besides its launch."""
    follows: Sequence[str] = ()
    """The engines that had served by the time this one was launched."""
    replaces: Sequence[str] = ()
    """Those of them that had been stopped."""
    takes_kv_from: str | None = None
    """For the decoding side of a pair, the side that prefills."""


@dataclass(frozen=True)
class Scenario:
    engines: Mapping[str, Launch]
    """Each engine's launch by its name, in the order of their starts."""
    steps: tuple[Step, ...] = ()
    ray_nodes: Mapping[str, int] = field(default_factory=dict)
    """The size of the Ray cluster of each engine that has one."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """The contents of files, by their paths in the evidence folder."""
    deadlines: Deadlines | None = None
    starts: Mapping[str, Start] = field(default_factory=dict)
    """An engine without one is a `vllm serve` that waits for no other."""

    def start_of(self, engine: str) -> Start:
        return self.starts.get(engine, Start())

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The names of each producer and its consumer."""
        return [(start.takes_kv_from, name) for name, start in self.starts.items() if start.takes_kv_from]

    @property
    def launch(self) -> Launch:
        """The launch of a scenario with one engine."""
        [launch] = self.engines.values()
        return launch

    @property
    def nodes(self) -> int | None:
        """The size of the Ray cluster of a scenario with one engine."""
        return next(iter(self.ray_nodes.values()), None)

    def to_json(self) -> dict[str, Any]:
        return {
            "engines": {name: launch.to_json() for name, launch in self.engines.items()},
            "starts": {name: asdict(self.start_of(name)) for name in self.engines},
            "steps": [step_to_json(step) for step in self.steps],
            "ray_nodes": self.ray_nodes,
            "files": list(self.files),
            "deadlines": self.deadlines and asdict(self.deadlines),
        }


def step_to_json(step: Step) -> dict[str, Any]:
    return {"kind": type(step).__name__, **vars(step)}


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
        {
            name: Start(**start)
            for name, start in (data.get("starts") or _implied_starts(data["engines"])).items()
        },
    )


def _implied_starts(engines: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """Read the starts of a scenario that marks a script in its launch, and a pair by its engines' names."""
    starts = {name: {"program": "script"} for name, launch in engines.items() if "is_script" in launch}
    return starts | ({"consumer": {"takes_kv_from": "producer"}} if "consumer" in engines else {})
