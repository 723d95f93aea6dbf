"""How an engine was started, as far as its log says."""

import re
from dataclasses import dataclass, field

from pytest_vllm_repro.facts import lines
from pytest_vllm_repro.logs.reprs import Unreadable, read_fields


@dataclass(frozen=True)
class StatedLaunch:
    source: str
    """Where the text states it, in words."""
    model: str | None = None
    options: dict[str, object] = field(default_factory=dict)
    """`vllm serve` options in snake case, with plain values."""
    env: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Options and variables whose value the text does not spell out, with what it has instead."""
    complete: bool = True
    """False when the source shows only some options, or mixes them with vLLM's own choices."""


# A dump lists every setting. These are the ones that users choose, with the values that mean "not chosen".
_UNCHOSEN: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), (1,)),
    **dict.fromkeys(("decode_context_parallel_size", "num_scheduler_steps"), (1,)),
    **dict.fromkeys(("dtype", "kv_cache_dtype", "load_format", "tokenizer_mode", "task"), ("auto",)),
    **dict.fromkeys(("trust_remote_code", "enforce_eager", "disable_custom_all_reduce"), (False,)),
    **dict.fromkeys(("enable_lora", "enable_expert_parallel", "enable_auto_tool_choice"), (False,)),
    **dict.fromkeys(("enable_sleep_mode", "skip_tokenizer_init", "disable_sliding_window"), (False,)),
    **dict.fromkeys(("max_model_len", "quantization", "revision", "speculative_config", "block_size"), ()),
    **dict.fromkeys(("distributed_executor_backend", "kv_transfer_config", "max_num_seqs"), ()),
    **dict.fromkeys(("max_num_batched_tokens", "num_gpu_blocks_override", "hf_overrides"), ({},)),
    **dict.fromkeys(("speculative_model", "num_speculative_tokens", "limit_mm_per_prompt"), ({},)),
    **dict.fromkeys(("tool_call_parser", "reasoning_parser", "rope_scaling"), ("", {})),
    "gpu_memory_utilization": (0.9,),
    "cpu_offload_gb": (0,),
}
_NAMESPACE_ONLY = ("enable_prefix_caching", "enable_chunked_prefill")
_SAMPLING_DEFAULTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "repetition_penalty", "temperature", "top_p"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "ignore_eos"), (0,)),
    **dict.fromkeys(("stop", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("seed", "max_tokens", "logprobs", "prompt_logprobs"), ()),
    "top_k": (0, -1),
}
_SOURCES = re.compile(
    rf"(?P<non_default>{lines.GIVEN_OPTIONS}\{{)|(?P<namespace>\b{lines.ALL_OPTIONS})"
    rf"|(?P<dump>LLM engine (?:\(v[^)]{{1,80}}\) )?{lines.CONFIG_DUMP})"
)


def launch_in(text: str) -> StatedLaunch | None:
    """Return the launch that one line of the log states."""
    found = _SOURCES.search(text)
    if found is None:
        return None
    rest = text[found.end() :]
    if found["non_default"]:
        fields = read_fields(rest)
        tagged = fields.pop("model_tag", None)
        return launch_from("the log's non-default args", {"model": tagged} | fields, complete="}" in rest)
    if found["namespace"]:
        fields = read_fields(rest)
        chosen = _chosen(fields, _UNCHOSEN | dict.fromkeys(_NAMESPACE_ONLY, ()))
        return launch_from("the log's args", chosen | {"model": fields.get("model")}, complete=False)
    return launch_from("the log's config dump", _from_dump(read_fields(rest)), complete=False)


def launch_from(
    source: str, fields: dict[str, object], *, env: dict[str, object] | None = None, complete: bool = True
) -> StatedLaunch:
    named = (env or {}) | fields
    model = fields.get("model")
    return StatedLaunch(
        source,
        model if isinstance(model, str) else None,
        {
            name: value
            for name, value in fields.items()
            if name != "model" and value is not None and not isinstance(value, Unreadable)
        },
        {name: value for name, value in (env or {}).items() if isinstance(value, str)},
        {name: value.text for name, value in named.items() if isinstance(value, Unreadable)},
        complete,
    )


def sampling_in(text: str) -> dict[str, object] | None:
    """Return the request fields behind the first `SamplingParams(...)` of a line."""
    _, found, rest = text.partition("SamplingParams(")
    chosen = _chosen(read_fields(rest), _SAMPLING_DEFAULTS)
    return (
        {name: value for name, value in chosen.items() if not isinstance(value, Unreadable)}
        if found
        else None
    )


def _chosen(fields: dict[str, object], unchosen: dict[str, tuple[object, ...]]) -> dict[str, object]:
    return {
        name: value
        for name, value in fields.items()
        if name in unchosen and value not in (None, *unchosen[name])
    }


def _from_dump(fields: dict[str, object]) -> dict[str, object]:
    fields["max_model_len"] = fields.get("max_seq_len")
    for name in ("dtype", "load_format"):
        if isinstance(value := fields.get(name), str):
            fields[name] = value.removeprefix("torch.").removeprefix("LoadFormat.").lower()
    if isinstance(speculative := fields.get("speculative_config"), dict):
        if "num_spec_tokens" in speculative:
            speculative["num_speculative_tokens"] = speculative.pop("num_spec_tokens")
        if speculative.get("model") in (fields.get("model"), speculative.get("method")):
            speculative.pop("model", None)
    return _chosen(fields, _UNCHOSEN) | {"model": fields.get("model")}
