"""The lines that say why, where the root cause's own message does not."""

import re

from pytest_vllm_repro.logs.suspects import Suspect
from pytest_vllm_repro.logs.text.lines import Line

_MOST_SHOWN = 3
_MOST_KEPT = 50
_LONGEST = 600
# What a vague cause says, and the line that a library or a compiler printed about it.
_EXPLAINED_BY = {
    r"NCCL|nccl": r"NCCL WARN .+",
    r"device-side assert|unspecified launch failure": (
        r"(?:\S+:\d+: .*?)?(?:A|Device-side a)ssertion [`'].+ failed\.?"
    ),
    r"(?i:ninja|nvcc|ptxas|compil|non-zero exit)": (
        r"(?:ptxas|nvcc) .*(?:fatal|error) *: .+|\S+: (?:fatal )?error: .+|\S*ld: cannot find .+"
        r"|\S+: (?:command )?not found$|Killed signal terminated.*"
    ),
}
_LINES = {cause: re.compile(rf"(?<!\S)(?:{line})") for cause, line in _EXPLAINED_BY.items()}
_WORTH_A_LOOK = re.compile(r"NCCL WARN|ssertion [`']|rror[: ]|fatal|not f[io]|Killed signal")
_THREAD = re.compile(r" block: \[[\d,]+\], thread: \[[\d,]+\]")
# A kernel's C++ signature can fill a thousand characters before its assertion.
_SIGNATURE = re.compile(r"(?<=\d): .{100,}?: ?(?=Assertion )")
_ADVISES = re.compile(r"(?i)\b(?:please|try|consider|make sure|you (?:can|may|must|need|should))\b")


class Reasons:
    def __init__(self) -> None:
        self._seen: dict[str, dict[str, None]] = {cause: {} for cause in _LINES}

    def feed(self, line: Line) -> None:
        text = without_middle(line.text, 4 * _LONGEST)
        if _WORTH_A_LOOK.search(text):
            for cause, pattern in _LINES.items():
                if len(self._seen[cause]) < _MOST_KEPT and (found := pattern.search(text)):
                    self._seen[cause][_SIGNATURE.sub(": ", _THREAD.sub("", found[0]))] = None

    def behind(self, blamed: Suspect) -> tuple[str, ...]:
        said = str(blamed.cause)
        # The library's own error is the root, and whoever raised another from it often knew the remedy.
        advice = [
            " ".join(raised.message.split())
            for raised in blamed.report.chain
            if raised.link and _ADVISES.search(raised.message) and blamed.cause.message not in raised.message
        ]
        printed = [line for cause, lines in self._seen.items() if re.search(cause, said) for line in lines]
        new = (without_middle(line, _LONGEST) for line in advice[:1] + printed if line not in said[:300])
        return tuple(dict.fromkeys(new))[:_MOST_SHOWN]


def without_middle(text: str, longest: int) -> str:
    """Shorten a line. Its start says where, and its end says what."""
    return text if len(text) <= longest else f"{text[: longest // 3]} ... {text[-2 * longest // 3 :]}"
