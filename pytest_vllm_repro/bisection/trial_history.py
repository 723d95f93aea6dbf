"""What the records of one test say about each build. Only the bug that is being hunted counts as a hit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pytest_vllm_repro.bisection.belief import Tally
from pytest_vllm_repro.records.record import Record, explanation, hardware_label, is_simulated
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.verdict.same_failure import failure_signature

# A build that has had fair trials is given up only after this many unfair ones in a row.
_UNFAIR_IN_A_ROW = 3


class TrialHistory:
    """Records by build label. A plain test's symptom is the first failure on one of `ends`."""

    def __init__(self, ends: Sequence[str], records: Iterable[Record] = ()) -> None:
        self._ends = ends
        self._symptom: tuple[str | None, str] | None = None
        self.by_label: defaultdict[str, list[Record]] = defaultdict(list)
        self.flaky = False
        for record in records:
            self.add(record["build"]["spec"], record)

    def add(self, label: str, record: Record) -> None:
        self.by_label[label].append(record)
        self.flaky |= bool((bug := record.get("bug")) and bug["flaky"])
        if self._symptom is None and label in self._ends and _is_plain_failure(record):
            self._symptom = failure_signature(record)

    @property
    def simulated_hardware(self) -> str | None:
        """The label of the simulated card that any of the trials ran on."""
        used = (record["hardware"] for records in self.by_label.values() for record in records)
        return next(map(hardware_label, filter(is_simulated, used)), None)

    def is_hit(self, record: Record) -> bool:
        if _is_plain_failure(record):
            return failure_signature(record) == self._symptom
        return record["verdict"] == "reproduced"

    def is_fair(self, record: Record) -> bool:
        return record["verdict"] == "clean" or self.is_hit(record)

    def tally(self, label: str, *, cold_only: bool = False) -> Tally:
        hits = misses = 0
        for record in self.by_label[label]:
            if self.is_fair(record) and not (cold_only and record.get("start") == "warm"):
                found = max(record["hits"], self.is_hit(record))
                hits, misses = hits + found, misses + max(record["trials"], 1) - found
        return Tally(hits, misses)

    def incomparable(self, bad: str, good: str) -> str | None:
        """Return why `good` being clean proves nothing: it ran only on hardware where `bad` showed no bug."""
        hit = {hardware_label(record["hardware"]) for record in self.by_label[bad] if self.is_hit(record)}
        clean = {hardware_label(record["hardware"]) for record in self.by_label[good] if self.is_fair(record)}
        if hit & clean or not (hit and clean):
            return None
        return (
            f"{bad} has the bug on {', '.join(sorted(hit))}, but {good} ran on {', '.join(sorted(clean))}, "
            "so the difference may be the hardware's. Name builds for the same platform, and on a host with "
            "several kinds of GPU choose one with CUDA_VISIBLE_DEVICES."
        )

    def obstacle(self, label: str) -> Record | None:
        """Return the record that shows why this build can have no further trial."""
        latest = self.by_label[label][-_UNFAIR_IN_A_ROW:]
        return latest[-1] if latest and not any(map(self.is_fair, latest)) else None

    def example(self, label: str) -> Record | None:
        """Return the record that best stands for this build: its latest hit, else its latest fair trial."""
        newest_first = self.by_label[label][::-1]
        return max(newest_first, key=lambda tried: (self.is_hit(tried), self.is_fair(tried)), default=None)

    def outcome(self, record: Record, limit: int = 300) -> str:
        """Return one trial in a line."""
        words = one_line(explanation(record), limit)
        verdict: str = record["verdict"]
        if verdict == "failed" and not self.is_hit(record):
            verdict = f"failed with {record['masked_by']}" if record["masked_by"] else "failed in another way"
        return f"{verdict}: {words}" if words and verdict != "clean" else verdict

    def progress(self, number: int, name: str, record: Record) -> str:
        warm = ", warm" if record.get("start") == "warm" else ""
        return f"  trial {number}, {name} ({record['seconds']:.0f} s{warm}): {self.outcome(record)}"

    def drop_warm(self) -> None:
        kept = {
            label: [record for record in records if record.get("start") != "warm"]
            for label, records in self.by_label.items()
        }
        self.by_label, self._symptom = defaultdict(list), None
        for label, records in kept.items():
            for record in records:
                self.add(label, record)


def _is_plain_failure(record: Record) -> bool:
    return record["role"] == "plain" and record["verdict"] == "failed"
