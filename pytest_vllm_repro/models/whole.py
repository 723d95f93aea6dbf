"""A real model at its real size, without its weights."""

from typing import Any

from pytest_vllm_repro.models import tokenizer
from pytest_vllm_repro.models.depth import DEPTH, cut_layers
from pytest_vllm_repro.models.generated import GeneratedModel
from pytest_vllm_repro.models.own_files import OwnFiles, find_own_files, modules_named_by
from pytest_vllm_repro.models.processors import full_size_processor
from pytest_vllm_repro.models.source import Source, language_part, read_config

_OUTER_FIELDS = ("architectures", "quantization_config")
# vLLM's reasoning and tool parsers refuse a tokenizer that lacks their markers.
_MARKERS = "<think> </think> <tool_call> </tool_call> <|channel> <channel|> <|tool_call> <tool_call|>".split()


def full_size(source: Source, **config: Any) -> GeneratedModel:
    """Return the model at a hub name, a folder or a `config.json`. Keywords override its fields."""
    whole = read_config(source)
    own = find_own_files(source, whole)
    if not modules_named_by(whole) <= set(own.names):
        del whole["auto_map"]  # Without that code, only a class that the build has can read the config.
    _override(whole, config)
    tokens, ids, files = full_size_processor(whole)
    return GeneratedModel(
        whole,
        full_size=True,
        own_files=own.to_json(),
        **_generated_tokenizer(whole, tokens, ids) if not own.has_tokenizer else {},
        files={name: content for name, content in files.items() if not _is_given(name, own)},
    )


def _override(whole: dict[str, Any], changes: dict[str, Any]) -> None:
    """Change each field where the config has it. A new field belongs to the language model."""
    text = language_part(whole)
    for name, value in changes.items():
        if name in DEPTH and type(value) is int:
            cut_layers(text, value)
        holders = [part for part in (whole, text) if name in part]
        for part in holders or [whole if name in _OUTER_FIELDS else text]:
            part[name] = value


def _generated_tokenizer(
    whole: dict[str, Any], tokens: dict[str, bool], ids: dict[str, int]
) -> dict[str, Any]:
    """Return the keywords for a tokenizer whose special tokens have the ids that the config gives them."""
    text = language_part(whole)
    taken: dict[int, str] = {}
    roles = {token: text.get(field, whole.get(field)) for field, token in tokenizer.ROLES.items()}
    for token, stated in (ids | roles).items():
        number = stated[0] if isinstance(stated, list) and stated else stated
        if type(number) is int and 0 <= number < (text.get("vocab_size") or number + 1):
            taken.setdefault(number, token)
    return {
        "tokens": list((tokens | dict.fromkeys(_MARKERS, False)).items()),
        "ids": {token: number for number, token in taken.items()},
    }


def _is_given(name: str, own: OwnFiles) -> bool:
    return own.has_tokenizer if name.startswith("tokenizer") else own.has_processor
