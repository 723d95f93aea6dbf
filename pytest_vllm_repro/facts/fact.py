"""Declares a fact about vLLM. One declaration gives the code its value and tells `check.py` what to seek."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

Kind = Literal["log line", "process title", "metric", "function", "module", "file", "variable", "attribute"]

# The source of one release of every series in this range has been checked.
OLDEST_CHECKED, NEWEST_CHECKED = "0.19", "0.36"
GAP = "{}"
NUMBER = r"(-?[\d,]*\.?\d+)"


class Fact(NamedTuple):
    kind: Kind
    name: str
    since: str = OLDEST_CHECKED
    before: str | None = None
    """The fact is known to hold from the release `since` up to this one. None includes all later ones."""

    def holds_for(self, release: str) -> bool:
        numbers = _numbers(release)
        return _numbers(self.since) <= numbers and (self.before is None or numbers < _numbers(self.before))


DECLARED: list[Fact] = []


def names(kind: Kind, words: str, since: str = OLDEST_CHECKED, before: str | None = None) -> tuple[str, ...]:
    """Declare each of the words as a fact, and return them."""
    DECLARED.extend(Fact(kind, word, since, before) for word in words.split())
    return tuple(words.split())


def line(words: str, *gaps: str, since: str = OLDEST_CHECKED, before: str | None = None) -> str:
    """Declare words that vLLM prints, and return a regular expression for them.

    `{}` stands for what varies. It matches the next of `gaps`, or one word when those have run out.
    Words without a gap or a special character are their own expression.
    """
    DECLARED.append(Fact("log line", words, since, before))
    first, *rest = (re.sub(r"[\\.^$*+?\[\]|()]", r"\\\g<0>", part) for part in words.split(GAP))
    patterns = iter(gaps)
    return first + "".join(next(patterns, r"\S+") + part for part in rest)


def old_line(words: str, *gaps: str) -> str:
    """Declare a line that only releases before the oldest checked one print."""
    return line(words, *gaps, since="0", before=OLDEST_CHECKED)


def any_of(*patterns: str) -> str:
    return f"(?:{'|'.join(patterns)})"


def is_newer_than_checked(release: str) -> bool:
    return _numbers(release)[:2] > _numbers(NEWEST_CHECKED)


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)[:3]]
