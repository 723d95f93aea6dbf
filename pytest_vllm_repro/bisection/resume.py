"""What an interrupted bisect needs in order to go on.

The trials themselves are the ordinary records in the results folder, so none is lost between a trial's
end and a note about it. This file only says which of them count.
"""

import json
from collections.abc import Callable, Set
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.catalogue.chosen import ChosenTest
from pytest_vllm_repro.records.record import Record, is_simulated
from pytest_vllm_repro.records.store import read_records
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.paths import replace_file
from pytest_vllm_repro.support.reading import read_json


@dataclass
class SavedState:
    setup: str = ""
    """A digest of the test's source and options. Trials under another set-up do not count."""
    older_runs: list[str] = field(default_factory=list)
    installed: list[str] = field(default_factory=list)
    """Labels of the builds that bisecting this test installed, oldest first."""
    cold_only: bool = False


class ResumeFile:
    def __init__(
        self,
        results: Path,
        *,
        test: str,
        case: str | None,
        setup: str,
        hardware: Set[str] | None,
        fresh: bool,
        warn: Callable[[str], None],
        card: str | None = None,
    ) -> None:
        """A bisect on a simulated `card` keeps its trials and builds apart from those of real hardware."""
        self.card = card
        self._path = results / ".bisect" / f"{digest(test, case, *filter(None, [card]))}.json"
        self.notes = self._read()
        stored = [
            (folder.name, record)
            for record, folder in (read_records([results], warn) if results.is_dir() else ())
            if (record["test"], record["case"]) == (test, case)
            and (record["hardware"].get("card") == card if card else not is_simulated(record["hardware"]))
        ]
        if fresh or self.notes.setup != setup:
            if self.notes.setup and not fresh:
                warn("The test, its options or the GPUs have changed, so earlier trials do not count.")
            self.notes = SavedState(setup, sorted({run for run, _ in stored}), self.notes.installed)
        self.save()
        older = set(self.notes.older_runs)
        # What blocked a build may have been the interruption itself, or may since have been put right.
        self.earlier: list[Record] = [
            record
            for run, record in stored
            if run not in older
            and record["verdict"] not in ("blocked", "skipped")
            and (hardware is None or set(record["hardware"]["label"].split(" + ")) <= hardware)
            and not (self.notes.cold_only and record.get("start") == "warm")
        ]

    def save(self) -> None:
        try:
            replace_file(self._path, json.dumps(asdict(self.notes)).encode())
        except OSError as error:
            raise BadInput(
                f"Cannot write {self._path}: {error.strerror}. Choose another folder with --vllm-results=DIR."
            ) from error

    def _read(self) -> SavedState:
        try:
            return SavedState(**read_json(self._path))
        except (OSError, ValueError, TypeError):
            return SavedState()


def resume_file_for(chosen: ChosenTest, *, fresh: bool) -> ResumeFile:
    labels = sorted({device.label for device in chosen.inventory().devices})
    host = chosen.simulated
    # A card file can change under its name.
    figures = [host.describe_to_simulator()] if host else []
    return ResumeFile(
        chosen.results,
        test=chosen.test.test,
        case=chosen.test.case,
        setup=digest(chosen.test.digest, chosen.options, labels, *figures),
        hardware=None if chosen.option("--vllm-ray") else {"cpu", *labels},
        fresh=fresh,
        warn=say,
        card=host.label if host else None,
    )
