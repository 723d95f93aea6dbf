"""Reads and writes the words of a `vllm serve` command line, as vLLM's argument parser does."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pytest_vllm_repro.support.errors import BadInput

# These tables hold for 0.19 to 0.36. `tests/real/test_command_line.py` compares them with a build's parser.
SHORT_FLAGS = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dp": "data_parallel_size",
    "dpa": "data_parallel_address",
    "dpb": "data_parallel_backend",
    "dpe": "data_parallel_external_lb",
    "dph": "data_parallel_hybrid_lb",
    "dpl": "data_parallel_size_local",
    "dpm": "data_parallel_multi_port_external_lb",
    "dpn": "data_parallel_rank",
    "dpp": "data_parallel_rpc_port",
    "dpr": "data_parallel_start_rank",
    "ep": "enable_expert_parallel",
    "n": "nnodes",
    "r": "node_rank",
    "q": "quantization",
    "ac": "attention_config",
    "cc": "compilation_config",
    "dc": "diffusion_config",
    "sc": "speculative_config",
    "asc": "api_server_count",
    "O": "compilation_config",
    "h": "help",
}
_OTHER_NAMES = {
    "device_memory_utilization": "gpu_memory_utilization",
    "disable_prefix_caching": "no_enable_prefix_caching",
    "disable_chunked_prefill": "no_enable_chunked_prefill",
}
_SWITCH_NAME = re.compile(r"(?:enable|disable|no|skip|use|trust|return)_(?!access_log_for_endpoints)")
_OTHER_SWITCHES = frozenset(
    """aggregate_engine_logging allow_credentials allow_deprecated_quantization async_scheduling
    calculate_kv_scales checkpoint_prepare_on_startup cohere_is_reasoning_model cudagraph_metrics
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb dcp_q_replicate
    enforce_eager exclude_tools_when_tool_choice_none fail_on_environ_validation fully_sharded_loras grpc
    headless help interleave_mm_strings jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill
    language_model_only log_error_stack long_prefill_token_threshold_adaptive mm_device_do_normalize
    mm_encoder_fp8_scale_save_every_wrap mm_encoder_only monokernel numa_bind ray_workers_use_nsight
    release_weight_page_cache scheduler_reserve_full_isl shuffle_safetensors_files
    sleep_mode_offload_cudagraph specialize_active_lora swa_bounded_replay tokens_only""".split()
)
_TAKE_SEVERAL = frozenset(
    """allowed_media_domains api_key collect_detailed_traces cpu_offload_params cuda_graph_sizes
    cudagraph_capture_sizes ignore_patterns kv_cache_dtype_skip_layers logits_processors lora_modules
    lora_target_modules masked_token_ids numa_bind_cpus numa_bind_nodes offload_params served_model_name
    sleep_preserve_parameter_names""".split()
)
_TAKE_A_JSON_LIST = ("allowed_origins", "allowed_methods", "allowed_headers")
_REPEATED = "middleware"
# argparse takes any unambiguous beginning of a name. Only the names that this package acts on are completed.
_COMPLETED = """tensor_parallel_size pipeline_parallel_size data_parallel_size prefill_context_parallel_size
    decode_context_parallel_size distributed_executor_backend served_model_name api_key hf_token max_model_len
    gpu_memory_utilization enforce_eager trust_remote_code nnodes node_rank headless kv_transfer_config
    speculative_config tool_call_parser reasoning_parser quantization load_format lora_modules
    allowed_local_media_path enable_prefix_caching enable_expert_parallel enable_auto_tool_choice""".split()
_HOLDS_TEXT = re.compile(r"model|tokenizer|served_model_name|\w*revision|api_key|hf_token|chat_template")
_OPTION = re.compile(r"(--?)([A-Za-z][\w-]*)((?:\.[^\s.=]+)*)(?:=(.*))?", re.DOTALL)
_JOINED = re.compile(
    r"-O=?(?P<optimization_level>\d)|-n(?P<nnodes>\d+)|-r(?P<node_rank>\d+)|-q(?P<quantization>\w+)"
)


class Option(NamedTuple):
    """One option with its values, or one positional word."""

    name: str
    """The long name in snake case, without `no_`. It is empty for a positional word."""
    values: tuple[str, ...]
    words: tuple[str, ...]
    """The words as they were written."""
    keys: tuple[str, ...] = ()
    """The parts after the dots of `--name.key.key`."""
    negated: bool = False

    @property
    def flag(self) -> str:
        """The option in its long spelling, without its values."""
        written = self.words[0].partition("=")[0]
        if written.startswith("--") and not self.name.startswith(written[2:].replace("-", "_")):
            return written
        return ".".join(["--" + self.name.replace("_", "-"), *self.keys])

    def spelled(self, values: Iterable[str] | None = None) -> list[str]:
        """Return the words of the long spelling, with other `values` if they are given."""
        if self.name == "optimization_level":  # Before 0.12, `-O3` has no long spelling.
            return list(self.words)
        return _with_values(self.flag, list(self.values if values is None else values))


def is_switch(name: str) -> bool:
    return name in _OTHER_SWITCHES or bool(_SWITCH_NAME.match(name))


def split_options(words: Iterable[str], *, has_model: bool = False) -> list[Option]:
    """Group `words` by option.

    An option that the tables lack takes one value. With `has_model`, the model is not among the words, so
    no word after an option can be positional and a new release's list options are read rightly too.
    """
    groups: list[tuple[Option, list[str]]] = []
    room: float = 0
    for word in words:
        if option := _option_in(word):
            groups.append((option, []))
            room = float("inf") if has_model else _room_after(option)
        elif room:
            groups[-1][1].append(word)
            room -= 1
        else:
            groups.append((Option("", (word,), (word,)), []))
    options = [
        option._replace(values=(*option.values, *more), words=(*option.words, *more))
        for option, more in groups
    ]
    return [
        option._replace(name="optimization_level")
        if re.fullmatch(r"-O \d", " ".join(option.words))
        else option
        for option in options
    ]


def _option_in(word: str) -> Option | None:
    if (joined := _JOINED.fullmatch(word)) and joined.lastgroup:
        return Option(joined.lastgroup, (joined[joined.lastgroup],), (word,))
    if not (found := _OPTION.fullmatch(word)):
        return None
    dashes, name, dotted, value = found.groups()
    name = name.replace("-", "_")
    if dashes == "-":
        name = SHORT_FLAGS.get(name, name)
    elif len(longer := [known for known in _COMPLETED if known.startswith(name)]) == 1:
        name = longer[0]
    name = _OTHER_NAMES.get(name, name)
    values, keys = () if value is None else (value,), tuple(dotted.split(".")[1:])
    return Option(name.removeprefix("no_"), values, (word,), keys, name.startswith("no_"))


def _room_after(option: Option) -> float:
    """Return how many of the following words the option can take."""
    if option.values or option.negated or (is_switch(option.name) and not option.keys):
        return 0
    return float("inf") if option.name in _TAKE_SEVERAL and not option.keys else 1


def typed(word: str) -> object:
    """Return the number, list or dict that `word` spells in JSON, or else the word."""
    try:
        return json.loads(word, parse_constant=str)
    except (ValueError, RecursionError):
        return word


def option_values(options: Iterable[Option], read: Callable[[str], object] = typed) -> dict[str, Any]:
    """Map each option's name to the value that vLLM ends up with. The first positional word is `model`."""
    found: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    for option in options:
        is_text = not option.keys and _HOLDS_TEXT.fullmatch(option.name or "model")
        values = list(option.values if is_text else map(read, option.values))
        if not option.name:
            found.setdefault("model", values[0])
        elif option.keys and values:
            _set_nested(dotted, [option.name, *option.keys], values[0], option.values[0])
        elif option.name == _REPEATED:
            found.setdefault(_REPEATED, []).extend(values)
        else:
            found[option.name] = values if values[1:] else values[0] if values else not option.negated
    return found | dotted  # vLLM moves dotted options to the end, so they replace a whole dict.


def read_options(words: Iterable[str], *, has_model: bool = False) -> dict[str, Any]:
    return option_values(split_options(words, has_model=has_model))


def _set_nested(data: dict[str, Any], keys: list[str], value: object, written: str) -> None:
    *outer, last = keys
    for key in outer:
        if not isinstance(data.get(key), dict):
            data[key] = {}
        data = data[key]
    if last.endswith("+"):
        last, value = last[:-1], written.split(",")
    earlier = data.get(last)
    data[last] = earlier + value if isinstance(earlier, list) and isinstance(value, list) else value


def write_options(flags: Mapping[str, object]) -> list[str]:
    """Spell `flags` as words. None and an empty list leave an option out."""
    return [word for name, value in flags.items() for word in _spell(name, value)]


def flag_of(name: str) -> str:
    """Return `--max-model-len` for `max_model_len`. Keys after a dot keep their spelling."""
    head, dot, keys = name.partition(".")
    return f"--{head.replace('_', '-')}{dot}{keys}"


def _spell(name: str, value: object) -> list[str]:
    flag = flag_of(name)
    if value is None or value in ([], ()):
        return []
    if isinstance(value, bool) and "." not in name:
        return [flag if value else f"--no-{flag[2:]}"]
    is_one_word = "." in name or name.replace("-", "_") in _TAKE_A_JSON_LIST
    items = value if isinstance(value, (list, tuple)) and not is_one_word else [value]
    values = [_spell_value(name, item) for item in items]
    if name == _REPEATED:
        return [word for item in values for word in _with_values(flag, [item])]
    return _with_values(flag, values)


def _with_values(flag: str, values: list[str]) -> list[str]:
    # argparse would take a value such as `-x` for the next option.
    return [f"{flag}={values[0]}"] if len(values) == 1 and _OPTION.fullmatch(values[0]) else [flag, *values]


def _spell_value(name: str, value: object) -> str:
    if isinstance(value, (str, int, float, os.PathLike)) and not isinstance(value, bool):
        return str(value)
    try:
        return json.dumps(value, default=os.fspath)
    except (TypeError, ValueError):
        raise BadInput(
            f"{name}={value!r} cannot go on a command line: give a string, number, bool, list or JSON dict"
        ) from None
