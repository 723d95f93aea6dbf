"""What a hunt has tried, and what it could not try. "Nothing found" means no more than this."""

from collections import Counter
from dataclasses import dataclass, field

from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.command_line import write_options
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import count, one_line

Reasons = dict[str, int]
"""How often each reason came up."""

_MOST_REASONS_SHOWN = 3


@dataclass
class Coverage:
    """The counts of one seed on one build and kind of device, over all its runs."""

    build: str = ""
    hardware: str = ""
    seed: int | None = None
    requests: int = 0
    """The number of requests that had a fair trial."""
    fields_tried: int = 0
    fields: int = 0
    """How many values of single fields the build's schema gives."""
    models_served: int = 0
    options_served: list[str] = field(default_factory=list)
    options: int = 0
    """How many values of options the build's parser accepts, or 0 until it has said."""
    avoided: int = 0
    """Requests and starts that were left out, because they had all that an earlier death needed."""
    declined: Reasons = field(default_factory=dict)
    """Starts whose options vLLM refused in its checks, or that need a package which the build lacks."""
    blocked: Reasons = field(default_factory=dict)
    """Starts and requests that had no fair trial."""
    unexplained: Reasons = field(default_factory=dict)
    """Deaths that left no cause, so that no case can describe them."""

    def note_served(self, launch: Launch) -> None:
        spelled = (" ".join(write_options({name: value})) for name, value in launch.flags.items())
        self.options_served = sorted({*self.options_served, *spelled})
        self.models_served += not launch.flags

    def describe(self) -> list[str]:
        where = f" on {self.build} and {self.hardware}, with seed {self.seed}" if self.build else ""
        lines = [f"Tried{where}: {count(self.requests, 'request')}."]
        if self.fields:
            options = f"{len(self.options_served):,} of {self.options:,}" if self.options else "no"
            lines.append(
                f"  {self.fields_tried:,} of {self.fields:,} values of single fields were drawn. "
                f"Engines served with {count(self.models_served, 'drawn model')} and {options} drawn options."
            )
        if self.avoided:
            lines.append(f"  Skipped, as too like an earlier death: {count(self.avoided, 'draw')}.")
        kinds = {
            "DIED with no cause": self.unexplained,
            "No fair trial": self.blocked,
            "Declined": self.declined,
        }
        for title, reasons in kinds.items():
            commonest = Counter(reasons).most_common(_MOST_REASONS_SHOWN)
            lines += [f"  {title}, {count(times, 'time')}: {reason}" for reason, times in commonest]
            if others := len(reasons) - len(commonest):
                lines.append(f"  {title} for {count(others, 'other reason')}, which --json lists.")
        return lines


def tally(reasons: Reasons, reason: str | None) -> None:
    line = one_line(redact(reason or "no reason was given"), 200)
    reasons[line] = reasons.get(line, 0) + 1
