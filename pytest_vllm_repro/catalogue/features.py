"""What a server must use for a bug to reach it. One table serves `qualify`, `cases` and the matrix."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_vllm_repro.catalogue.pytest_runs import CaseTest, Catalogue
from pytest_vllm_repro.logs.commands import commands_in
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import count


class Rule(NamedTuple):
    """A feature is in use if such an option has such a value. The page's script reads the patterns too."""

    feature: str
    """`{}` stands for the value."""
    option: str
    value: str = r"(?!(none|false|1|auto)$).*"


RULES = (
    *(Rule(f"{kind} parallelism", f"{kind}_parallel_size") for kind in ("tensor", "pipeline", "data")),
    Rule("context parallelism", "prefill_context_parallel_size"),
    Rule("expert parallelism", "enable_expert_parallel"),
    Rule("Ray", "distributed_executor_backend|vllm_cluster", "ray|true"),
    Rule("speculation", "speculative_config|speculative_model|spec_method"),
    Rule("quantised weights", "quantization|quantization_config"),
    Rule(
        "quantised weights",
        "model",
        r".*(fp[48]|int[48]|awq|gptq|gguf|bnb|w\da\d|gpt-oss|deepseek-[vr]|kimi-k|minimax-m).*",
    ),
    Rule("quantised KV cache", "kv_cache_dtype", "(?!(none|auto|b?float16)$).*"),
    Rule("KV transfer", "kv_transfer_config|vllm_pair"),
    Rule("LoRA", "enable_lora"),
    Rule("sleep mode", "enable_sleep_mode"),
    Rule("tool calls", "tool_call_parser"),
    # A case that needs just any tool parser uses Hermes's.
    Rule("{} parser", "tool_call_parser", r"(?!(hermes|none|true)$)\w+"),
    Rule("reasoning parser", "reasoning_parser"),
    Rule("structured output settings", "structured_outputs_config"),
    Rule("media cache size", "mm_processor_cache_gb", "(?!none$).*"),
    Rule("pooling", "runner|convert|task", "pooling|embed.*|classify|reward|score"),
    Rule("pooling", "model", ".*(embed|rerank).*"),
    Rule("fitted context", "max_model_len", "-1|auto"),
)
# A command line does not show these, so they describe a case and never rule it out.
_KINDS_OF_MODEL = {
    "experts": r"num_(local_)?experts|n_routed_experts|models\.(qwen3_next|qwen3_5_moe|gpt_oss)",
    "MLA": "kv_lora_rank",
    "hybrid attention": r"models\.(qwen3_next|qwen3_5_moe)",
    "images": r"models\.vision",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class Needs(NamedTuple):
    features: frozenset[str]
    model: tuple[str, ...]
    hardware: str

    def __str__(self) -> str:
        model = [f"a model with {' and '.join(self.model)}"] if self.model else []
        return ", ".join([*sorted(self.features, key=str.lower), *model, self.hardware])


def features(options: Mapping[str, object]) -> set[str]:
    return {
        rule.feature.format(value)
        for name, value in options.items()
        for rule in RULES
        if re.fullmatch(rule.option, name) and re.fullmatch(rule.value, str(value).lower(), re.DOTALL)
    }


def features_of_command(line: str) -> set[str]:
    launch = next(commands_in(line, {}), None) or next(commands_in(f"{line} --port 0", {}), None)
    if launch is None:
        raise BadInput(
            f"{line[:200]!r} starts no server. Quote a whole command, as in 'vllm serve MODEL -tp 2'."
        )
    unknown = [name for name in launch.unreadable if any(re.fullmatch(rule.option, name) for rule in RULES)]
    if unknown := [*unknown, *{"config"} & {*launch.options, *launch.unreadable}]:
        raise BadInput(f"That command does not spell out its {unknown[0]}. Write the values into it.")
    return features({"model": launch.model, **launch.options})


def needs_of(test: CaseTest) -> Needs:
    options = [*_options_of(test)]
    names = " ".join(name for name, _ in options)
    hardware = test.needs.describe() + " or a CPU build" * bool(test.needs.cpu and test.needs.count)
    return Needs(
        frozenset(feature for name, value in options for feature in features({name: value})),
        tuple(kind for kind, sign in _KINDS_OF_MODEL.items() if re.search(sign, names)),
        hardware,
    )


def needs_by_case(known: Catalogue) -> dict[str, Needs]:
    """Return what each bug's least demanding trigger needs, less any feature that another does without."""
    found: dict[str, list[Needs]] = {}
    for test in known.tests:
        if test.role == "trigger" and test.case:
            found.setdefault(test.case, []).append(needs_of(test))
    return {
        case: min(own, key=lambda needs: len(needs.features))._replace(
            features=frozenset.intersection(*(needs.features for needs in own))
        )
        for case, own in found.items()
    }


def left_out_note(needs: Mapping[str, Needs], used: set[str]) -> str:
    unused = [own.features - used for own in needs.values() if not own.features <= used]
    named = ", ".join(sorted(set().union(*unused), key=str.lower)) or "nothing"
    return f"Left out {count(len(unused), 'case')}, since the command shows no use of: {named}."


def _options_of(test: CaseTest) -> Iterator[tuple[str, object]]:
    """Yield the keywords, fixtures and models of the test, and of the module's names that it uses."""
    path, _, name = test.target.partition("::")
    defined: dict[str, ast.stmt] = {}
    for node in ast.parse(Path(path).read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.Assign):
            defined[node.name if isinstance(node, ast.FunctionDef) else ast.unparse(node.targets[0])] = node
    reached = [defined.pop(root) for root in (name.partition("[")[0], "pytestmark") if root in defined]
    for inner in (inner for part in reached for inner in ast.walk(part)):
        if isinstance(inner, ast.Name) and inner.id in defined:
            reached.append(defined.pop(inner.id))
        elif isinstance(inner, ast.arg) and inner.arg.startswith("vllm_"):
            yield inner.arg, True
        elif isinstance(inner, ast.keyword) and inner.arg:
            yield inner.arg, _value(inner.value)
        elif isinstance(inner, ast.Dict):
            pairs = zip(inner.keys, inner.values, strict=True)
            yield from ((str(_value(key)), _value(value)) for key, value in pairs if key)
        elif isinstance(inner, ast.Attribute) and ast.unparse(inner.value) == "models":
            yield ast.unparse(inner), True
        elif isinstance(inner, ast.Constant) and _HUB_NAME.fullmatch(str(inner.value)):
            yield "model", inner.value


def _value(node: ast.expr) -> object:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return True
