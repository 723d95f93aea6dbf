"""Reads `remedies/`, the one table of known causes. Triage advises from it, and the judge blames the host."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from pytest_vllm_repro.logs.cause import Frame


@cache
def advice_table() -> dict[str, Any]:
    folder = files("pytest_vllm_repro.verdict") / "remedies"
    parts = sorted(folder.iterdir(), key=lambda file: file.name)
    return tomllib.loads("".join(file.read_text("utf-8") for file in parts if file.name.endswith(".toml")))


@dataclass(frozen=True)
class Remedy:
    """An entry of the table, with the words that fitted it."""

    id: str
    found: re.Match[str]

    def advice(self, known: Mapping[str, object]) -> str:
        """Return the entry's sentences, without those that need a value which nothing gives."""
        table = advice_table()
        given = {name: value for name, value in {**known, **self._values()}.items() if value}
        sentences = []
        for sentence in table[table[self.id].get("like", self.id)]["say"]:
            with suppress(KeyError):
                sentences.append(sentence.format_map(given))
        return " ".join(sentences)

    def _values(self) -> dict[str, str]:
        table = advice_table()
        matches = (self.found, *(re.search(pattern, self.found.string) for pattern in table["values"]))
        values = {
            name: text for match in matches if match for name, text in match.groupdict().items() if text
        }
        if (
            "free" in values
            and (percent := int(100 * float(values["free"]) / float(values["total"])) - 1) > 0
        ):
            values["share"] = f"{percent / 100:.2f}"
        flags = re.findall(r"--[\w-]+", values.get("flags", "").replace("_", "-"))
        replaced = table["replaced"]
        return values | {
            "replacements": " ".join(f"{flag} {replaced[flag]}." for flag in flags if flag in replaced)
        }


def remedies_for(said: str, frames: Sequence[Frame], *, with_group: str | None = None) -> Iterator[Remedy]:
    """Yield the entries that fit an error's words and frames, best first.

    With `with_group`, an entry fits only through the part of its pattern that has this name.
    """
    where = "\n".join(map(str, frames))
    for name, entry in advice_table().items():
        if "when" not in entry or (with_group and f"(?P<{with_group}>" not in entry["when"]):
            continue
        matches = (found for found in re.finditer(entry["when"], said) if not with_group or found[with_group])
        if (found := next(matches, None)) and re.search(entry.get("inside", ""), where):
            yield Remedy(name, found)
