"""Finds the option that a mistyped one was meant to be."""

from collections.abc import Collection
from difflib import get_close_matches


def did_you_mean(option: str, known: Collection[str], *, prefix: str = "--") -> str:
    """Return a suggestion with a space in front, or nothing. A shared `prefix` is no likeness."""
    typed = option.replace("_", "-")
    stems = {name.removeprefix(prefix).lstrip("-"): name for name in known}
    close = get_close_matches(typed.removeprefix(prefix).lstrip("-"), stems, n=1, cutoff=0.75)
    meant = [stems[name] for name in close] or get_close_matches(typed, known, n=1, cutoff=0.9)
    return f" Did you mean {meant[0]}?" if meant else ""
