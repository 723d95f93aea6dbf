"""One line of `results.jsonl`. Readers ignore fields that they do not know."""

from typing import Any, Literal, NotRequired, TypedDict

FORMAT = 1
CAVEAT = "No real GPU ran this, so it does not show what a real card does."
_LABEL_ENDING = "simulated)"

VerdictName = Literal["skipped", "blocked", "reproduced", "failed", "clean"]
RoleName = Literal["trigger", "control", "workaround", "plain"]


class CauseRecord(TypedDict):
    exception: str
    message: str
    frames: NotRequired[list[str]]  # "file:line in function", outermost first
    process: NotRequired[str | None]


class ImageRecord(TypedDict):
    id: str  # sha256:...
    digest: str | None  # REPOSITORY@sha256:..., for an image that came from a registry
    env: dict[str, str]  # its own VLLM_* settings


class EditRecord(TypedDict):
    wheel: str  # the build whose compiled parts a checkout or a patch ran on
    untested: str | None  # a sentence on the changes that only a compiler could bring in


class BuildRecord(TypedDict):
    id: str | None  # null when the test ended before the build was installed
    spec: str
    version: str | None
    platform: NotRequired[str]  # cpu, cuda or rocm
    release: NotRequired[bool]
    commit: NotRequired[str | None]
    committed: NotRequired[str | None]  # UTC time of the commit
    published: NotRequired[str | None]  # UTC time of the upload
    image: NotRequired[ImageRecord]
    edit: NotRequired[EditRecord]


class HardwareRecord(TypedDict):
    label: str  # "H100 (sm_90)", "cpu"
    count: NotRequired[int]
    name: NotRequired[str | None]
    driver: NotRequired[str | None]
    cuda: NotRequired[str | None]
    simulated: NotRequired[bool]  # then the label ends with "simulated)"
    card: NotRequired[str]  # what --vllm-simulate was given: "4xa30"


class BugRecord(TypedDict):
    title: str
    url: str
    flaky: bool
    affects: NotRequired[list[str]]
    symptoms: NotRequired[list[dict[str, Any]]]
    explanation: NotRequired[str]  # the docstring of the test's file


class Record(TypedDict):
    format: int
    test: str
    case: str | None
    role: RoleName
    digest: str
    verdict: VerdictName
    hits: int
    trials: int
    reason: str | None
    masked_by: str | None
    cause: CauseRecord | None
    build: BuildRecord
    hardware: HardwareRecord
    started: str
    seconds: float
    evidence: str | None  # relative to the folder of results.jsonl
    run: NotRequired[str]
    folder: NotRequired[str | None]  # of the test's file, from pytest's root folder; null for a shipped case
    bug: NotRequired[BugRecord | None]
    advice: NotRequired[str | None]  # a workaround's
    expected: NotRequired[Literal["bug", "fix"] | None]
    fault: NotRequired[str | None]  # a FaultKind
    phase: NotRequired[Literal["start", "serving"] | None]
    status: NotRequired[int | None]  # of the reply, for an http fault
    command: NotRequired[str | None]
    log: NotRequired[str | None]  # relative to the evidence folder
    start: NotRequired[Literal["cold", "warm"] | None]
    notes: NotRequired[list[str]]
    unrun_kernels: NotRequired[list[str]]  # on a simulated card: checked at launch, but not run
    excerpt: NotRequired[str]  # the log around the cause, in a record that is kept without its evidence


def short_name(test: str) -> str:
    """Return a test's name without the folder that tells it from one in a file of the same name."""
    file, separator, rest = test.partition("::")
    return file.rpartition("/")[2] + separator + rest


def explanation(record: Record) -> str:
    """Return the root cause or, failing that, the reason. A clean record has neither."""
    cause = record["cause"]
    if cause and record["verdict"] not in ("skipped", "blocked"):
        return ": ".join(filter(None, (cause["exception"], cause["message"])))
    return record["reason"] or ""


def hardware_label(hardware: HardwareRecord) -> str:
    """Return the label by which results are pooled. It says "simulated" even if the writer did not."""
    label = hardware["label"]
    return f"{label} (simulated)" if hardware.get("simulated") and not is_simulated_label(label) else label


def is_simulated_label(label: str) -> bool:
    return label.endswith(_LABEL_ENDING)


def is_simulated(hardware: HardwareRecord) -> bool:
    return is_simulated_label(hardware_label(hardware))
