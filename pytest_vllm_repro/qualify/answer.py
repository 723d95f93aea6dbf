"""Whether the upgrade is safe, and why, as data."""

import os
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pytest_vllm_repro.checks.replies import Difference
from pytest_vllm_repro.qualify.deployment.deployment import Deployment
from pytest_vllm_repro.qualify.known_bugs import BugOnBothBuilds
from pytest_vllm_repro.qualify.report import headline
from pytest_vllm_repro.qualify.upgrade import SPEED, UpgradeOutcome
from pytest_vllm_repro.support.redact import redact_data


@dataclass
class UpgradeAnswer:
    deployment: Deployment
    old: str
    new: str
    results: Path
    limit: float
    outcomes: list[UpgradeOutcome] = field(default_factory=list)
    known_bugs: list[BugOnBothBuilds] = field(default_factory=list)
    test_files: dict[str | None, Path] = field(default_factory=dict)
    """The saved test file of each simulated card, or of None for real devices."""

    @property
    def safe(self) -> bool | None:
        """Whether the upgrade is safe, or None without a fair trial. One harmful difference decides."""
        breaks = any(difference.breaks for outcome in self.outcomes for _, difference in outcome.differences)
        if breaks or any(bug.is_new for bug in self.known_bugs):
            return False
        return None if any(outcome.obstacles for outcome in self.outcomes) else True

    def to_json(self) -> dict[str, Any]:
        differences = [entry for outcome in self.outcomes for entry in self._differences(outcome)]
        data = {
            "safe": self.safe,
            "from": self.old,
            "to": self.new,
            "simulated": any(outcome.card for outcome in self.outcomes),
            "differences": sorted(differences, key=lambda entry: not entry["breaks"]),
            "known_bugs": [
                asdict(bug) | {"is_new": bug.is_new}
                for bug in self.known_bugs
                if (bug.old, bug.new) != ("clean", "clean") or bug.is_open
            ],
            "known_bugs_run": len(self.known_bugs),
            "max_slowdown": self.limit,
            "hardware": [self._hardware(outcome) for outcome in self.outcomes],
            "deployment": self.deployment.to_json(),
            "tests": [*map(str, self.test_files.values())],
            "results": str(self.results),
        }
        return dict(redact_data({"headline": headline(data)} | data))

    def _hardware(self, outcome: UpgradeOutcome) -> dict[str, Any]:
        return {
            "label": outcome.hardware,
            "starts": {"from": outcome.old.serves, "to": outcome.new.serves},
            "capacity": {"from": outcome.old.capacity_json(), "to": outcome.new.capacity_json()},
            "measured_error": outcome.error and asdict(outcome.error),
            "defaults": {"from": outcome.old.defaults, "to": outcome.new.defaults},
            "compared": outcome.compared,
            "not_compared": outcome.not_compared,
            "speed": outcome.speed and asdict(outcome.speed),
            "obstacles": outcome.obstacles,
            "notes": outcome.notes,
        }

    def _differences(self, outcome: UpgradeOutcome) -> list[dict[str, Any]]:
        """Return each difference once, with all the checks in which it showed."""
        entries: dict[str, dict[str, Any]] = {}
        for check, difference in outcome.differences:
            first = asdict(difference) | {"hardware": outcome.hardware, "checks": []}
            first["bisect"] = self._bisect(check, difference, outcome.card)
            entries.setdefault(difference.summary, first)["checks"].append(check)
        return list(entries.values())

    def _bisect(self, check: str, difference: Difference, card: str | None) -> str | None:
        """Return the command that would bisect a difference, if a saved test fails on it."""
        file = self.test_files.get(card)
        if (
            not file
            or difference.kind == "command"
            or not (difference.breaks or difference.kind == "default")
        ):
            return None
        if check == SPEED and "throughput" not in difference.summary and difference.kind == "speed":
            return None
        words = ["vllm-repro", "bisect", f"{os.path.relpath(file)}::test_{check}", self.old, self.new]
        return shlex.join(words + ([f"--vllm-simulate={card}"] if card else []))
