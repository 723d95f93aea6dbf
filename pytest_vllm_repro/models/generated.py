"""The description of a model, which is written to disk only when it is served."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pytest_vllm_repro.models import scripted, tokenizer
from pytest_vllm_repro.models.own_files import PROCESSOR_FILES, OwnFiles
from pytest_vllm_repro.models.source import language_part
from pytest_vllm_repro.models.weights import write_safetensors
from pytest_vllm_repro.support.errors import BadInput

# A simulated card gives no values, and no RAM, to the weights of a model whose folder has this file.
NO_VALUES_FILE = "no-values"
_LONGEST_DEFAULT_CONTEXT = 512
# An image or half a minute of sound can take more tokens than that.
_LONGEST_MEDIA_CONTEXT = 2048
_LEAST_REAL_VOCABULARY = 32000
_WORD = re.compile(r" ?\w+| ?[^\w\s]+|\s+")


@dataclass(frozen=True, init=False, repr=False)
class GeneratedModel:
    """Any architecture that vLLM knows, from the contents of its `config.json`."""

    _json: str  # Text, so that equal descriptions compare and hash as equal.
    _parts: str

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        tokens: Sequence[tuple[str, bool]] = (),
        files: Mapping[str, Any] = {},
        says: str | Sequence[str] = "",
        ids: Mapping[str, int] = {},
        own_files: Mapping[str, Any] = {},
        full_size: bool = False,
    ) -> None:
        parts: dict[str, Any] = {"tokens": tokens, "files": dict(files), "says": says}
        parts |= {"ids": dict(ids), "own_files": dict(own_files), "full_size": full_size}
        try:
            object.__setattr__(self, "_json", json.dumps(dict(config), indent=2, sort_keys=True))
            given = {name: part for name, part in parts.items() if part}
            object.__setattr__(self, "_parts", json.dumps(given, sort_keys=True) if given else "")
        except (TypeError, ValueError) as error:
            raise BadInput(f"a model's config must be plain JSON data: {error}") from None
        if not isinstance(self.config.get("model_type"), str):
            raise BadInput("a model's config needs a model_type, such as 'llama'")
        for name in [*files, *self.own_files.names]:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise BadInput(f"{name!r} would lie outside the model's folder; give a name inside it")
        needed = tokenizer.SMALLEST_VOCABULARY + len(tokens) + len(self._own_pieces())
        if not self.own_files.has_tokenizer and (
            type(size := self._vocab_size()) is not int or size < needed
        ):
            raise BadInput(
                f"vocab_size={size!r}: the generated tokenizer needs a whole number of at least "
                f"{needed}, for every byte and its special tokens"
            )
        scripted.votes(*self._reply())

    @property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self._json)
        return config

    @property
    def parts(self) -> dict[str, Any]:
        """The keywords that it was made with."""
        parts: dict[str, Any] = json.loads(self._parts or "{}")
        return parts

    @property
    def is_full_size(self) -> bool:
        """Whether it came from `models.full_size`. On a simulated card its replies then have no values."""
        return "full_size" in self.parts

    @property
    def own_files(self) -> OwnFiles:
        return OwnFiles.from_json(self.parts.get("own_files", {}))

    @property
    def has_processor(self) -> bool:
        return self.own_files.has_processor or not self.parts.get("files", {}).keys().isdisjoint(
            PROCESSOR_FILES
        )

    def with_tokens(self, *tokens: str, special: bool = False) -> "GeneratedModel":
        """Each is encoded as one token. Special ones are left out of replies, unless a request keeps them."""
        self._require_generated_tokenizer()
        for token in tokens:
            if not isinstance(token, str) or len(token) < 2 or token in tokenizer.vocabulary(()):
                raise BadInput(f"cannot add the token {token!r}: give text that is not yet a single token")
        added = self._added() | dict.fromkeys(tokens, special)
        return self._with(tokens=list(added.items()))

    def with_files(self, files: Mapping[str, str | Mapping[str, Any] | list[Any]]) -> "GeneratedModel":
        """Text or JSON data, by name. A dict for one of the tokenizer's files changes only those keys."""
        return self._with(files=self.parts.get("files", {}) | dict(files))

    def _with(self, **parts: Any) -> "GeneratedModel":
        return GeneratedModel(self.config, **self.parts | parts)

    def token_id(self, token: str) -> int:
        self._require_generated_tokenizer()
        try:
            return tokenizer.vocabulary(self._added(), fixed=self.parts.get("ids", {}))[token]
        except KeyError:
            raise BadInput(f"this model has no token {token!r}; add it with with_tokens()") from None

    @property
    def name(self) -> str:
        digest = hashlib.sha256((self._json + self._parts).encode()).hexdigest()
        return f"{self.config['model_type']}-{digest[:8]}"

    @property
    def flags(self) -> dict[str, object]:
        """Default `vllm serve` options; a test's own override them."""
        if self.is_full_size:
            return {"load_format": "dummy"}
        takes_media = self.has_processor
        longest = _LONGEST_MEDIA_CONTEXT if takes_media else _LONGEST_DEFAULT_CONTEXT
        config = language_part(self.config)
        positions = config.get("max_position_embeddings") or config.get("max_target_positions") or longest
        flags: dict[str, object] = {
            "load_format": "safetensors" if "says" in self.parts else "dummy",
            "enforce_eager": True,
            "max_model_len": min(positions, longest),
        }
        if {"text_config", "vision_config", "audio_config"} & self.config.keys() and not takes_media:
            flags["language_model_only"] = True
        return flags

    def write(self, folder: Path) -> None:
        size, own = self._vocab_size(), self.own_files
        files: dict[str, Any] = {"config.json": self._json + "\n"}
        own.copy_to(folder)
        if self.is_full_size:
            files[NO_VALUES_FILE] = ""
        if not own.has_tokenizer:
            files |= tokenizer.files(size, self._added(), self._own_pieces(), self.parts.get("ids", {}))
        for name, content in self.parts.get("files", {}).items():
            if isinstance(content, dict) and name.startswith("tokenizer") and name in own.names:
                files[name] = json.loads((folder / name).read_bytes())
            merges = isinstance(content, dict) and isinstance(files.get(name), dict)
            files[name] = files[name] | content if merges else content
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        if "says" in self.parts:
            write_safetensors(folder / "model.safetensors", scripted.weights(*self._reply(), size))

    def _vocab_size(self) -> Any:
        # A real model's nested config leaves the size out where it is the family's default.
        unstated = max(
            [_LEAST_REAL_VOCABULARY, *(number + 1 for number in self.parts.get("ids", {}).values())]
        )
        return language_part(self.config).get("vocab_size", unstated if self.is_full_size else None)

    def _require_generated_tokenizer(self) -> None:
        if self.own_files.has_tokenizer:
            raise BadInput(
                f"this model has the tokenizer of {self.own_files.source}, which is neither read nor changed "
                "here; for a generated one, give models.full_size the config as a dict"
            )

    def _added(self) -> dict[str, bool]:
        return dict(self.parts.get("tokens", ()))

    def _pieces(self) -> list[str]:
        pieces, added = self.parts.get("says", []), self._added()
        if isinstance(pieces, str):
            any_added = "|".join(map(re.escape, sorted(added, key=len, reverse=True))) or "(?!)"
            spans = re.split(f"({any_added})", pieces)
            pieces = [piece for span in spans for piece in ([span] if span in added else _WORD.findall(span))]
        if len(pieces) > scripted.MOST_TOKENS or not all(
            isinstance(piece, str) and piece for piece in pieces
        ):
            raise BadInput(
                f"saying() takes a text, or a list of texts, of at most {scripted.MOST_TOKENS} tokens. "
                "In a list each item is one token, however long, and none may be empty."
            )
        return list(pieces)

    def _own_pieces(self) -> list[str]:
        added = self._added()
        return [piece for piece in self._pieces() if piece not in added]

    def _reply(self) -> tuple[list[int], range]:
        """Its token ids, and those that only this reply uses."""
        added = self._added()
        ids = tokenizer.vocabulary(added)
        own = range(len(ids), len(ids) + len(self._own_pieces()))
        unused = iter(own)
        reply = [ids[piece] if piece in added else next(unused) for piece in self._pieces()]
        return [*reply, tokenizer.END_ID], own

    def __repr__(self) -> str:
        return f"<generated model {self.name}>"
