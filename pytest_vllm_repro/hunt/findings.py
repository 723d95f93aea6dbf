"""A hunt's folder: a subfolder for each root cause, and a file of progress for each seed and build."""

import hashlib
import re
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from pytest_vllm_repro.hunt.coverage import Coverage
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.output import as_json
from pytest_vllm_repro.support.paths import replace_file
from pytest_vllm_repro.support.reading import STORED, read_json
from pytest_vllm_repro.verdict.describing import reply_message
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.symptoms import Symptom

Stored = TypeVar("Stored")
State = Literal["found", "reduced", "not repeated", "in the older build", "confirmed"]
_BY_WORTH: tuple[State, ...] = ("found", "reduced", "not repeated", "in the older build", "confirmed")
_FILE = "finding.json"
# A message's quoted parts are mostly the request's own values, or their types.
QUOTED = re.compile(r"""\\?(['"`])(?:(?!\1).){0,200}?\\?\1""")


@dataclass
class Finding:
    id: Annotated[str, msgspec.Meta(pattern=r"\A[a-z]+-[0-9a-f]{8}\Z")]
    state: State
    summary: str
    kind: str
    cause: dict[str, Any] | None
    build: str
    hardware: str
    seed: int
    symptom: dict[str, Any]
    scenario: dict[str, Any]
    """The smallest so far."""
    known: str | None = None
    similar: list[str] = field(default_factory=list)
    """Shipped triggers that may be the same bug."""

    @property
    def is_fatal(self) -> bool:
        return self.kind in (FaultKind.CRASH, FaultKind.HANG)

    @property
    def worth(self) -> int:
        return _BY_WORTH.index(self.state)


def finding_id(fault: Fault, symptom: Symptom) -> str:
    """Return an id that is the same for one root cause, whichever request or machine found it."""
    described = symptom.to_json()
    described["match"] = QUOTED.sub("", described.get("match") or "")
    if fault.status and fault.cause and fault.cause.frames:
        # vLLM refuses a request with these. If one becomes a 500, the fault is with whoever caught it.
        is_refusal = fault.cause.exception.endswith(("ValueError", "ValidationError"))
        frame = fault.cause.frames[0 if is_refusal else -1]
        described["match"] = (is_refusal or fault.cause.exception, Path(frame.file).name, frame.function)
    return f"{described['kind'].lower()}-{hashlib.sha256(repr(described).encode()).hexdigest()[:8]}"


def summary_of(fault: Fault) -> str:
    if fault.status:
        return f"{fault.summary.partition(': ')[0]}: {reply_message(fault) or 'no message'}"
    return fault.summary.partition("\n")[0]


class HuntFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def findings(self) -> list[Finding]:
        return [self.read(file, Finding) for file in sorted(self.path.glob(f"*/{_FILE}"))]

    def coverage(self) -> list[Coverage]:
        """Return what each hunt in this folder, or merged into it, has tried."""
        return [self._coverage_in(file) for file in self._coverage_files(self.path, "").values()]

    def _coverage_files(self, folder: Path, depth: str) -> dict[str, Path]:
        """Return a file for each hunt. Where no coverage was kept, its progress counts the single fields."""
        files = (
            file
            for name in ("progress", "coverage")
            for file in sorted(folder.glob(f"{depth}{name}/seed-*.json"))
        )
        return {file.name: file for file in files}

    def _coverage_in(self, file: Path) -> Coverage:
        stored = self.read(file, Coverage)
        return replace(stored, requests=stored.fields_tried) if file.parent.name == "progress" else stored

    def case_of(self, finding: Finding) -> Path:
        return self.path / finding.id / f"test_{finding.id.replace('-', '_')}.py"

    def has(self, id: str) -> bool:
        return (self.path / id / _FILE).exists()

    def save(self, finding: Finding) -> None:
        self.write(Path(finding.id, _FILE), finding)

    def read(self, file: Path, type: type[Stored]) -> Stored:
        try:
            return msgspec.convert(read_json(file, STORED), type)
        except (BadInput, msgspec.ValidationError) as error:
            raise BadInput(
                f"cannot read {file}: {error}. Delete it, and the hunt does that part again"
            ) from None

    def write(self, name: Path, data: object) -> None:
        try:
            replace_file(self.path / name, as_json(msgspec.to_builtins(data), indent=None).encode())
        except OSError as error:
            raise Blocked(f"cannot write to {self.path}: {error.strerror}; choose another --out") from None

    def merge(self, other: Path) -> None:
        """Add another hunt's findings and coverage. Of two with one cause, the one that got further stays."""
        if not self._coverage_files(other, "**/") and not any(other.rglob(_FILE)):
            raise BadInput(f"{other} holds no hunt; give a folder that --out has written, or one above it")
        for name, file in self._coverage_files(other, "**/").items():
            own, theirs = self.path / "coverage" / name, self._coverage_in(file)
            if not own.exists() or theirs.requests > self._coverage_in(own).requests:
                self.write(Path("coverage", name), theirs)
        for file in sorted(other.rglob(_FILE)):
            finding = self.read(file, Finding)
            own = self.path / finding.id / _FILE
            if not own.exists() or finding.worth > self.read(own, Finding).worth:
                shutil.copytree(file.parent, own.parent, dirs_exist_ok=True)
