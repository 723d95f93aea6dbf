"""Checking and cleaning text."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Control characters, direction overrides, and the lone surrogates that no encoding can write.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub's runner obeys `::name::` at the start of a line and `##[name]` anywhere.
_WORKFLOW_COMMAND = re.compile(r"^( *:)(?=:)|(##)(?=\[)", re.MULTILINE)


def printable(text: str) -> str:
    """Return `text` without colours, and with whatever could steer a terminal spelled out."""
    if text.isprintable():
        return text
    text = _COLOUR.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    line = " ".join(printable(text).split())
    return line if limit is None else shorten(line, limit)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def inert(text: str) -> str:
    return _WORKFLOW_COMMAND.sub(r"\1\2 ", text)


def is_specifier(text: object) -> bool:
    """Return whether the text is a version specifier, such as ">=8.0"."""
    try:
        return isinstance(text, str) and len(SpecifierSet(text)) > 0
    except InvalidSpecifier:
        return False


def code_span(text: str) -> str:
    """Return Markdown in which no commit subject or log line can act as markup or mention anyone."""
    text = one_line(text)
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
