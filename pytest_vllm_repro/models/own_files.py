"""The files that a real model has beside its config and its weights: finding them, and copying them."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_repro.models.source import Source, hub_file, is_hub_name
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import read_json

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json", "vocab.txt")
_OF_THE_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
)
_OTHERS = (
    *PROCESSOR_FILES,
    *("video_preprocessor_config.json", "chat_template.jinja", "chat_template.json"),
    *("generation_config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"),
)


@dataclass(frozen=True)
class OwnFiles:
    """A tokenizer is too large for a scenario to hold, so this names where the files are."""

    source: str = ""
    """A hub name, or a folder's absolute path."""
    names: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "OwnFiles":
        return cls(data.get("source", ""), tuple(data.get("names", ())))

    def to_json(self) -> dict[str, Any]:
        return {"source": self.source, "names": list(self.names)} if self.names else {}

    @property
    def has_tokenizer(self) -> bool:
        return any(name in _VOCABULARIES for name in self.names)

    @property
    def has_processor(self) -> bool:
        return any(name in PROCESSOR_FILES for name in self.names)

    def copy_to(self, folder: Path) -> None:
        for name in self.names:
            if (path := _locate(self.source, name)) is None:
                raise BadInput(
                    f"{self.source} no longer has {name}. Put it back, or give full_size another source"
                )
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)


def find_own_files(source: Source, config: dict[str, Any]) -> OwnFiles:
    """Return the files of `source`. A config under another name than `config.json` stands alone."""
    if isinstance(source, Mapping):
        return OwnFiles()
    path = Path(source).expanduser().absolute()
    if is_hub_name(source):
        place = str(source)
    elif path.is_dir() or path.name == "config.json":
        place = str(path if path.is_dir() else path.parent)
    else:
        return OwnFiles()
    found = {name: file for name in (*_OF_THE_TOKENIZER, *_OTHERS) if (file := _locate(place, name))}
    if found.keys().isdisjoint(_VOCABULARIES):
        found = {name: path for name, path in found.items() if name not in _OF_THE_TOKENIZER}
    modules = modules_named_by(config)
    for name in found.keys() & {"tokenizer_config.json", *PROCESSOR_FILES}:
        with suppress(BadInput):  # vLLM reports a damaged file in its own words.
            modules |= modules_named_by(read_json(found[name]))
    return OwnFiles(place, (*found, *(name for name in sorted(modules) if _locate(place, name))))


def modules_named_by(settings: object) -> set[str]:
    """Return the files of a model's own code that read its config or its input.

    They run only under `--trust-remote-code`. The layers are always vLLM's own.
    """
    classes = settings.get("auto_map") if isinstance(settings, dict) else None
    if not isinstance(classes, dict):
        return set()
    named = str([name for role, name in classes.items() if not role.startswith("AutoModel")])
    return {f"{module}.py" for module in re.findall(r"'(\w+)\.\w+'", named)}


def _locate(source: str, name: str) -> Path | None:
    if is_hub_name(source):
        return hub_file(source, name)
    return path if (path := Path(source, name)).is_file() else None
