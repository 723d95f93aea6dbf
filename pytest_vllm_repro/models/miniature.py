"""A real model's config, shrunk. Fields are known by their usual names; any other is kept as it is."""

import math
import re
from collections.abc import Iterator
from typing import Any

from pytest_vllm_repro.models import tokenizer
from pytest_vllm_repro.models.depth import DEPTH, cut_layers, cut_tower, layers_needed
from pytest_vllm_repro.models.generated import GeneratedModel
from pytest_vllm_repro.models.processors import with_processor
from pytest_vllm_repro.models.size import EXPERTS, HIDDEN
from pytest_vllm_repro.models.source import Source, language_part, read_config
from pytest_vllm_repro.support.errors import BadInput

Config = dict[str, Any]

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num", "num_attention_groups")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_k")
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_hidden_size|ffn_dim$|^n_inner$|^d_ff$|_ff_dim$")
_SAME_AS_HIDDEN = re.compile(r"hidden_size$|^(?:output|projection|block|conv|embedding)_(?:dim|size)")
_TOKEN = re.compile(r"_token_(?:id|index)$")
_OWN_TOKENS = {"pad": tokenizer.PAD_ID, "bos": tokenizer.BEGIN_ID, "eos": tokenizer.END_ID}
# Kernels tile by up to 128, and a width is split over up to eight ranks first.
_TILE, _RANKS = 128, 8
_MOST_POSITIONS = 1 << 18
_MOST_WEIGHTS = 10**9
_MOST_LAYERS = 16
# Nested configs leave out what equals the family's default.
_DEFAULTS = {
    "llama": {"hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 11008},
    "mistral": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8},
    "qwen2": {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 32},
    "gemma3_text": {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4},
}


def like(source: Source, **config: Any) -> GeneratedModel:
    """A miniature of the model at a hub name, a folder or a `config.json`. Keywords override its fields."""
    whole = read_config(source)
    text = language_part(whole)
    if text is not whole:
        text |= _DEFAULTS.get(text.get("model_type", ""), {}) | text
    repeated = [name for name in whole.keys() & text.keys() if whole[name] == text[name]]
    hidden = _required(text, HIDDEN)
    real_hidden = text[hidden]
    layers, deepest = layers_needed(text)
    cut_layers(text, next((config[name] for name in DEPTH if name in config), layers))
    _shrink_attention(text, hidden)
    _shrink_experts(text)
    _shrink_widths(text)
    text[hidden] = config.get(hidden, text[hidden])
    for part in _nested(whole):
        part.pop("auto_map", None)  # It names remote code.
        for name, value in part.items():
            is_towers_own = name in HIDDEN and part is not whole
            if value == real_hidden and _SAME_AS_HIDDEN.search(name) and not is_towers_own:
                part[name] = text[hidden]
            elif name.startswith("vocab_size") and value:
                part[name] = config.get("vocab_size", text["vocab_size"])
            elif name.endswith(("vision_config", "audio_config")) and isinstance(value, dict):
                cut_tower(value)
    _renumber_tokens(whole, text["vocab_size"])
    if not config and (weights := _rough_weights(text, text[hidden], layers)) > _MOST_WEIGHTS:
        field, override = (deepest, DEPTH[0]) if layers > _MOST_LAYERS else (hidden, hidden)
        raise BadInput(
            f"cannot shrink this {whole.get('model_type')} model below {2 * weights / 1e9:.0f} GB: "
            f"{field} is in the way. Override it, as in like(..., {override}=...)"
        )
    text.update(config)
    whole.update({name: text[name] for name in repeated if name in text})
    return with_processor(whole)


def _field(config: Config, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if type(config.get(name)) is int and config[name] > 0), None)


def _number(config: Config, names: tuple[str, ...], default: int) -> int:
    return int(config[name]) if (name := _field(config, names)) else default


def _required(config: Config, names: tuple[str, ...]) -> str:
    if name := _field(config, names):
        return name
    raise BadInput(
        f"cannot shrink this {config.get('model_type')} model: {names[0]} is {config.get(names[0])!r}, not a "
        "positive whole number. Correct it, or write a small config yourself for models.GeneratedModel"
    )


def _nested(config: Config) -> Iterator[Config]:
    yield config
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            yield from _nested(value)


def _narrowed(width: int, least: int = 2 * _TILE) -> int:
    """The smallest width that leaves the same remainder in a kernel's tiles."""
    return min(width, least + (width - least) % (_TILE * _RANKS))


def _shrink_attention(text: Config, hidden: str) -> None:
    """Keeps the size of a head, the queries for each key, and the tensor-parallel sizes that divide them."""
    real_hidden, heads = text[hidden], _number(text, _HEADS, 0)
    kv_heads = _number(text, _KV_HEADS, heads)
    head_size = text.get("head_dim") or text.get("v_head_dim")
    hidden_is_heads = heads and "kv_lora_rank" not in text and head_size in (None, real_hidden // heads)
    # Other counts of heads, as of sliding or encoder layers, shrink in step.
    counts = [name for name in text if name.endswith(("attention_heads", "key_value_heads", *_KV_HEADS))]
    counts = [name for name in {*counts, *_HEADS} if _field(text, (name,))]
    factor = max(
        fewer
        for fewer in range(1, max(kv_heads // 2, 1) + 1)
        if all(text[name] % fewer == 0 for name in counts)
        and heads // fewer % math.gcd(heads, _RANKS) == 0
        and (not hidden_is_heads or (real_hidden - real_hidden // fewer) % _TILE == 0)
    )
    text.update({name: text[name] // factor for name in counts})
    # Some families state a head size and ignore it, so the two part only where that saves much.
    must_part = head_size and real_hidden // factor > 2 * _TILE * _RANKS
    text[hidden] = real_hidden // factor if hidden_is_heads and not must_part else _narrowed(real_hidden)
    if type(text.get("mamba_n_heads")) is int and not text.get("mamba_d_ssm"):  # They divide the hidden size.
        text["mamba_n_heads"] = text["mamba_n_heads"] * text[hidden] // real_hidden


def _shrink_experts(text: Config) -> None:
    """Keeps the groups and the number that each token picks, with some left unpicked."""
    groups = _number(text, ("n_group", "num_expert_group"), 1)
    chosen = _number(text, _CHOSEN_EXPERTS, 1)
    per_group = max(
        2, math.ceil((chosen + 1) / groups), math.ceil(chosen / (text.get("topk_group") or groups))
    )
    step = math.lcm(groups, _RANKS)
    for name in EXPERTS:
        if _field(text, (name,)):
            text[name] = min(text[name], math.ceil(per_group * groups / step) * step)


def _shrink_widths(text: Config) -> None:
    for name, value in text.items():
        if _INNER_WIDTH.search(name) and type(value) is int:
            text[name] = _narrowed(value)
        elif _INNER_WIDTH.search(name) and isinstance(value, list):
            text[name] = list(map(_narrowed, value))
    vocabulary = max(_narrowed(text.get("vocab_size") or 1024, least=512), 512)
    # vLLM's sampler takes blocks of 1024 logits. In a part-empty first one, a NaN picks an id past the end.
    text["vocab_size"] = vocabulary + 1024 * (vocabulary < 1024)
    if "padded_vocab_size" in text:
        text["padded_vocab_size"] = text["vocab_size"]
    if _field(text, ("max_position_embeddings",)):  # vLLM keeps a table with a row for each.
        text["max_position_embeddings"] = min(text["max_position_embeddings"], _MOST_POSITIONS)


def _renumber_tokens(whole: Config, vocab_size: int) -> None:
    """Ids past the bytes become the generated tokenizer's, or else the vocabulary's last."""
    spare: dict[str, int] = {}
    for part in _nested(whole):
        for name, value in part.items():
            if _TOKEN.search(name) and (isinstance(value, list) or (type(value) is int and value > 255)):
                last_unused = vocab_size - 1 - len(spare)
                part[name] = _OWN_TOKENS.get(name.partition("_")[0]) or spare.setdefault(
                    str(value), last_unused
                )


def _rough_weights(text: Config, hidden: int, layers: int) -> int:
    widths = [value for name, value in text.items() if _INNER_WIDTH.search(name) and type(value) is int]
    experts = _number(text, EXPERTS, 1)
    return int(layers * hidden * (2 * hidden + 3 * experts * min(filter(None, widths), default=hidden)))
