"""LoRA adapters with random weights, in PEFT's format."""

import hashlib
import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_repro.models.generated import GeneratedModel
from pytest_vllm_repro.models.source import Source, language_part, read_config
from pytest_vllm_repro.models.weights import Tensor, write_safetensors
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import cache_dir

_LARGEST_RANK = 512


@dataclass(frozen=True)
class GeneratedAdapter:
    """As a string or a path it is its folder, which is written on first use."""

    modules: tuple[tuple[str, int, int], ...]
    """Each one's full name, and the widths of its input and output."""
    rank: int
    seed: int

    @property
    def name(self) -> str:
        return "lora-" + hashlib.sha256(json.dumps(astuple(self)).encode()).hexdigest()[:12]

    def write(self, folder: Path) -> None:
        generator, tensors = random.Random(self.seed), {}
        for module, inputs, outputs in self.modules:
            for half, shape in {"A": (self.rank, inputs), "B": (outputs, self.rank)}.items():
                values = (generator.uniform(-0.5, 0.5) for _ in range(shape[0] * shape[1]))
                tensors[f"base_model.model.{module}.lora_{half}.weight"] = Tensor(*shape, values=values)
        targets = sorted({module.rpartition(".")[2] for module, _, _ in self.modules})
        config = {"peft_type": "LORA", "r": self.rank, "lora_alpha": self.rank, "target_modules": targets}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        write_safetensors(folder / "adapter_model.safetensors", tensors)

    def __fspath__(self) -> str:
        folder = cache_dir() / "adapters" / self.name
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                self.write(Path(scratch, "adapter"))
                with suppress(OSError):  # Another worker wrote it first.
                    Path(scratch, "adapter").rename(folder)
        return str(folder)

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"<generated adapter {self.name}>"


def lora(model: GeneratedModel | Source, *targets: str, rank: int = 8, seed: int = 0) -> GeneratedAdapter:
    """An adapter for those modules, such as "q_proj", in every layer that has them. By default, all."""
    if type(rank) is not int or not 1 <= rank <= _LARGEST_RANK:
        raise BadInput(f"rank={rank!r}: give a whole number from 1 to {_LARGEST_RANK}")
    config = model.config if isinstance(model, GeneratedModel) else read_config(model)
    try:
        modules = [(name.rpartition(".")[2], (name, *widths)) for name, widths in _modules(config)]
    except KeyError as error:
        raise BadInput(
            f"lora() needs a decoder of Llama's or Qwen's layout; this config has no {error}"
        ) from None
    known = dict.fromkeys(target for target, _ in modules)
    if unknown := [target for target in targets if target not in known]:
        raise BadInput(f"lora() knows no module {unknown[0]!r} in this model; choose from {', '.join(known)}")
    wanted = targets or known.keys() - {"lm_head"}
    return GeneratedAdapter(tuple(module for target, module in modules if target in wanted), rank, seed)


def _modules(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, int]]]:
    text = language_part(config)
    root, hidden = "model" if text is config else "model.language_model", text["hidden_size"]
    for layer, kind in enumerate(text.get("layer_types") or [""] * text["num_hidden_layers"]):
        widths = _linear_attention(text) if kind == "linear_attention" else _attention(text)
        if not any(text.get(name) for name in ("num_experts", "num_local_experts", "n_routed_experts")):
            inner = text["intermediate_size"]
            widths |= {f"mlp.{name}_proj": (hidden, inner) for name in ("gate", "up")}
            widths["mlp.down_proj"] = (inner, hidden)
        yield from ((f"{root}.layers.{layer}.{name}", width) for name, width in widths.items())
    yield "lm_head", (hidden, text["vocab_size"])


def _attention(text: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden, heads = text["hidden_size"], text["num_attention_heads"]
    head = text.get("head_dim") or hidden // heads
    cached = (hidden, (text.get("num_key_value_heads") or heads) * head)
    # Qwen's hybrids project a gate beside each query.
    queries = heads * head * (1 + text.get("attn_output_gate", "linear_num_key_heads" in text))
    widths = {"q": (hidden, queries), "k": cached, "v": cached, "o": (heads * head, hidden)}
    return {f"self_attn.{name}_proj": width for name, width in widths.items()}


def _linear_attention(text: dict[str, Any]) -> dict[str, tuple[int, int]]:
    hidden, heads = text["hidden_size"], text["linear_num_value_heads"]
    keys, values = (
        text["linear_num_key_heads"] * text["linear_key_head_dim"],
        heads * text["linear_value_head_dim"],
    )
    if text["model_type"] == "qwen3_next":
        inputs = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
    else:
        inputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    widths = {f"linear_attn.in_proj_{name}": (hidden, width) for name, width in inputs.items()}
    return widths | {"linear_attn.out_proj": (values, hidden)}
