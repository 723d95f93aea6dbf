"""The description of a model, which is written to disk only when it is served."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_repro.models import tokenizer
from pytest_vllm_repro.support.errors import BadInput

_LONGEST_DEFAULT_CONTEXT = 512


@dataclass(frozen=True, init=False, repr=False)
class GeneratedModel:
    """Any architecture that vLLM knows, from the contents of its `config.json`."""

    _json: str  # Text, so that equal descriptions compare and hash as equal.

    def __init__(self, config: Mapping[str, Any]) -> None:
        try:
            text = json.dumps(dict(config), indent=2, sort_keys=True)
        except (TypeError, ValueError) as error:
            raise BadInput(f"a model's config must be plain JSON data: {error}") from None
        object.__setattr__(self, "_json", text)
        if not isinstance(self.config.get("model_type"), str):
            raise BadInput("a model's config needs a model_type, such as 'llama'")
        size = self._language_config.get("vocab_size")
        if not isinstance(size, int) or size < tokenizer.SMALLEST_VOCABULARY:
            raise BadInput(
                f"vocab_size={size!r}: the generated tokenizer needs a whole number of at least "
                f"{tokenizer.SMALLEST_VOCABULARY}, for every byte and its special tokens"
            )

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self._json)
        return config

    @property
    def name(self) -> str:
        return f"{self.config['model_type']}-{hashlib.sha256(self._json.encode()).hexdigest()[:8]}"

    @property
    def flags(self) -> dict[str, object]:
        """Default `vllm serve` options; a test's own override them."""
        positions = self._language_config.get("max_position_embeddings", _LONGEST_DEFAULT_CONTEXT)
        flags: dict[str, object] = {
            "load_format": "dummy",
            "enforce_eager": True,
            "max_model_len": min(positions, _LONGEST_DEFAULT_CONTEXT),
        }
        if "vision_config" in self.config:  # No image processor is written.
            flags["language_model_only"] = True
        return flags

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(self._json + "\n", encoding="utf-8")
        tokenizer.write(folder, self._language_config["vocab_size"])

    @property
    def _language_config(self) -> dict[str, Any]:
        """Multimodal families keep the language model's settings one level down."""
        config = self.config
        nested = config.get("text_config")
        return nested if isinstance(nested, dict) else config

    def __repr__(self) -> str:
        return f"<generated model {self.name}>"
