"""What the simulator says of itself. Any process of a lease appends `KIND<TAB>TEXT` lines to one file."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MOST_NAMED = 3
_LONGEST_NAME = 80


@dataclass(frozen=True)
class SimulatorReport:
    gaps: tuple[str, ...] = ()  # what was needed and is not simulated
    unrun: tuple[str, ...] = ()  # kernels that were checked at launch, but not run
    stand_ins: tuple[str, ...] = ()  # FlashInfer modules that were computed without being compiled
    without_values: bool = False  # the weights are a full-size model's
    guesses: tuple[str, ...] = ()  # where the host was given zeros for missing values
    sampled_addresses: bool = False
    replayed_graphs: bool = False
    unfused_all_reduce: bool = False
    stray_accesses: tuple[str, ...] = ()  # the kernels that made them

    @property
    def why_values_are_untrue(self) -> str | None:
        if self.without_values:
            return "a full-size model has no values on a simulated card"
        if not self.unrun:
            return None
        named = ", ".join(name[:_LONGEST_NAME] for name in self.unrun[:_MOST_NAMED])
        more = f" and {len(self.unrun) - _MOST_NAMED} more" if len(self.unrun) > _MOST_NAMED else ""
        return f"the simulated card did not run {named}{more}"

    @property
    def notes(self) -> list[str]:
        """What a record says of the simulation, beside its unrun kernels."""
        stand_ins = ", ".join(self.stand_ins)
        said = {
            f"computed by the simulator, so their launches were not checked: {stand_ins}": self.stand_ins,
            "the weights had no values, so all tokens and experts were equally likely": self.without_values,
            "large Triton launches had only a sample of their addresses checked": self.sampled_addresses,
            "NCCL took the place of FlashInfer's fused all-reduce": self.unfused_all_reduce,
            f"an illegal access in {'; '.join(self.stray_accesses)}. Where it stays inside torch's pool, "
            "a real card may corrupt or read other data in silence": self.stray_accesses,
            "CUDA graphs were captured and replayed": self.replayed_graphs,
        }
        return [note for note, holds in said.items() if holds]


class ReportReader:
    """Reads each line once, since the file repeats itself and is polled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_up_to = 0
        self._lines: dict[tuple[str, str], None] = {}
        self._reading = threading.Lock()

    def read(self) -> SimulatorReport:
        with self._reading:
            self._catch_up()
            return SimulatorReport(
                gaps=self._texts("gap"),
                unrun=tuple(sorted(self._texts("unrun"))),
                stand_ins=self._texts("stand-in"),
                without_values=bool(self._texts("no-values")),
                guesses=self._texts("guess"),
                sampled_addresses=bool(self._texts("sampled")),
                replayed_graphs=bool(self._texts("replayed")),
                stray_accesses=self._texts("stray"),
                unfused_all_reduce=bool(self._texts("unfused")),
            )

    def forget(self) -> None:
        """For when the processes that have written so far are gone."""
        with self._reading:
            self._catch_up()
            self._lines.clear()

    def _texts(self, wanted: str) -> tuple[str, ...]:
        return tuple(text for kind, text in self._lines if kind == wanted)

    def _catch_up(self) -> None:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read_up_to)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_up_to += len(line)
                kind, _, text = line.decode(errors="replace").partition("\t")
                self._lines[kind, text.strip()] = None
