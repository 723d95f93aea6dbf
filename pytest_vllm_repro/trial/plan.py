"""What a test is for, what it needs, and what it runs on."""

from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from pytest_vllm_repro.builds.spec import Kind, Spec, parse_spec
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.records.record import Record, RoleName
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.bug import Bug, in_releases


@dataclass(frozen=True)
class Target:
    """A build, and perhaps simulated cards in place of the host's."""

    spec: Spec
    simulated: SimulatedHost | None = None

    @property
    def id(self) -> str:
        """Its part of a node id."""
        return f"{self.spec.label}-simulated-{self.simulated.label}" if self.simulated else self.spec.label

    @property
    def label(self) -> str:
        return _label(self.spec.label, self.simulated.label if self.simulated else None)

    def inventory(self) -> Inventory:
        return self.simulated.inventory() if self.simulated else inventory()

    def options(self) -> list[str]:
        """Return the pytest options that name it."""
        build = [] if self.spec.kind is Kind.AMBIENT else [f"--vllm={self.spec.label}"]
        return [*build, f"--vllm-simulate={self.simulated.label}"] if self.simulated else build

    def could_be_simulated(self) -> bool:
        """Return whether the spec's text allows simulated cards."""
        try:
            parse_spec(self.spec.text or None, simulated=True)
        except BadInput:
            return False
        return True


@dataclass(frozen=True)
class Role:
    name: RoleName = "plain"
    bug: Bug | None = None
    affects: tuple[str, ...] = ()
    advice: str | None = None
    flaky: bool = False


@dataclass(frozen=True)
class ReleaseNeed:
    ranges: tuple[str, ...]
    reason: str | None

    def unmet(self, release: Version | None) -> str | None:
        if release is None or in_releases(release, self.ranges):
            return None
        why = f" ({self.reason})" if self.reason else ""
        return f"needs vLLM {' or '.join(self.ranges)}{why}; found {release}"


@dataclass(frozen=True)
class Plan:
    test: str
    """The same whatever the build. It names the folder only if another file of the run has the same name."""
    target: Target
    role: Role
    needs: Requirement
    digest: str = ""
    """Tells versions of the test's source apart."""
    node_id: str = ""
    path: str = ""
    doc: str = ""
    """The docstring of the test's file, where a case explains its bug."""
    folder: str | None = None
    """The test's folder, relative to pytest's root. A shipped case is the same anywhere, and has none."""
    releases: tuple[ReleaseNeed, ...] = ()
    flags: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    shared: Launch | None = None
    starts_engines: bool = True
    wants_cluster: bool = False
    needs_values: bool = False
    judges_answers: bool = False
    """Whether a failed assertion is about the engine's answer, though no `WrongAnswer` says so."""
    needs_timing: bool = False
    parameters: str = "{}"
    """The JSON of those of the test's parameters that are plain data."""

    @property
    def spec(self) -> Spec:
        return self.target.spec

    def lacks_release(self, release: Version | None) -> str | None:
        return next(filter(None, (need.unmet(release) for need in self.releases)), None)

    def lacks_flags(self, known: Sequence[str]) -> str | None:
        # vLLM takes underscores for hyphens.
        spellings = {flag.replace("_", "-") for flag in known}
        lacking = ", ".join(flag for flag in self.flags if flag.replace("_", "-") not in spellings)
        return f"needs a build with {lacking}; this one has no such option" if lacking else None

    def shares_engine_with(self, other: "Plan") -> bool:
        mine = (self.target, self.needs, self.packages, self.shared)
        return self.shared is not None and mine == (other.target, other.needs, other.packages, other.shared)

    def shares_cluster_with(self, other: "Plan") -> bool:
        alike = (self.target, self.needs, self.packages) == (other.target, other.needs, other.packages)
        return alike and self.wants_cluster and other.wants_cluster


def target_label(record: Record) -> str:
    return _label(record["build"]["spec"], record["hardware"].get("card"))


def _label(build: str, card: str | None) -> str:
    return f"{build} on simulated {card}" if card else build
