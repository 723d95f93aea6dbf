"""Drafts a case from what a log states, and marks what it does not."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_vllm_repro import models
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.launch import StatedLaunch
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.case_file import case_source
from pytest_vllm_repro.scenario.launch import BACKEND, Launch
from pytest_vllm_repro.scenario.scenario import FIRST_ENGINE, Scenario, write_files
from pytest_vllm_repro.scenario.sizes import FAMILIES, device_count, generated_model_for, size_of
from pytest_vllm_repro.support.errors import BadInput, ReproError
from pytest_vllm_repro.support.output import write_text
from pytest_vllm_repro.support.redact import is_secret_name, redact, redact_data
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.triage.companions import split_off, with_companions
from pytest_vllm_repro.triage.traffic import fatal_request
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.describing import gpu_fault_in, symptom_of, telling_line

UNKNOWN_URL = "https://github.com/vllm-project/vllm/issues"
DESCRIBE_THE_BUG = "Give the bug a title, the url of its report, and the releases that it affects."

_DEPLOYMENT = re.compile(
    r"host|port|uds|env|cluster|model|served_model_name|ssl_\w+|root_path|download_dir|otlp_\w+|allowed_\w+"
    r"|nnodes|node_rank|headless|master_\w+|device_ids|data_parallel_(?:address|rank|start_rank|size_local|rpc_port)"
)
# Whoever wrote the log must not choose what code the person who runs the case imports.
_LOADS_CODE = re.compile(
    r"\w*(?:_cls|_plugins?|_module_path|logits_processors|_class_overrides|inductor_passes)"
    r"|middleware|config|tool_server"
)
# argparse completes the beginning of a name, so `--worker-c` loads code too.
_NOT_TO_COMPLETE = """worker_cls worker_extension_cls scheduler_cls middleware logits_processors tool_server
    tool_parser_plugin reasoning_parser_plugin io_processor_plugin model_class_overrides config download_dir
    allowed_local_media_path otlp_traces_endpoint master_addr data_parallel_address host port""".split()
_PYTHON_NAME = re.compile(r"(?!vllm[.:])[A-Za-z_]\w*(?:[.:][A-Za-z_]\w*)+")
_ADDRESS = re.compile(r"://|^(?!127\.)(?:\d+\.){3}\d+|^[A-Za-z][\w.-]*:\d+$")
# The paths in these are the server's own, as in `/health`, and name no file.
_HOLDS_ROUTES = re.compile(r"(?:endpoint|route|url)s?$")
_NEEDS_THE_REAL_MODEL = re.compile(
    r"\w*revision|tokenizer(?:_mode)?|config_format|hf_config_path|lora_modules"
)
_QUANTISES_ANY_WEIGHTS = ("fp8", "experts_int8")
_ENGINE_VARIABLE = re.compile(
    r"(?:VLLM|NCCL|RCCL|TORCH|PYTORCH|CUDA|HIP|HSA|TRITON|FLASHINFER|OMP)_[A-Z0-9_]+"
)
_HOST_VARIABLE = re.compile(
    r"VISIBLE_DEVICES|_(?:IP|HOST|PORT|PATH|DIR|ROOT|HOME|FILE|IFNAME|HCA)$|PLUGIN|INSECURE"
)
_ARCHITECTURE_OF_MODULE = {
    "qwen3_5": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_next": "Qwen3NextForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
}
_ATTENTION_BACKEND = re.compile(r"attention/backends/(flashinfer|flash_attn|triton_attn|flex_attention)\.py")
_BEFORE_THE_BACKEND_FLAG = re.compile(r"0\.(?:[2-9]|1[0-2])\.")
_ON_A_GPU = re.compile(r"CUDA|HIP|NCCL|GPU|/gpu_worker|marlin|cutlass|flashinfer")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def check_case_path(path: Path) -> None:
    if not re.fullmatch(r"test_[a-z0-9]\w*\.py", path.name, re.ASCII | re.IGNORECASE):
        raise BadInput(f"--new-case {path}: name the file test_NAME.py, so that pytest collects it")
    if path.exists() or path.with_name(f"{path.stem}_files").exists():
        raise BadInput(f"--new-case {path}: the file exists; choose another name or remove it")


def case_id(path: Path) -> str:
    return re.sub(r"[^a-z0-9]+", "-", path.stem.removeprefix("test_").lower()).strip("-")


def write_case(path: Path, source: str, *, overwrite: bool = False) -> None:
    try:
        write_text(path, source, must_be_new=not overwrite)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; choose another place") from None


@dataclass(frozen=True)
class Draft:
    cause: Cause
    bug: Bug
    scenario: Scenario
    needs: Requirement
    seen: str
    todo: list[str]
    """What the log left open, which is also marked in the file."""

    def write(self, path: Path, *, overwrite: bool = False) -> None:
        remarks = [self.seen, *(f"TODO: {item}" for item in self.todo)]
        summary = "Drafted from a crash log by `vllm-repro triage`."
        source = case_source(self.bug, self.scenario, self.needs, summary, remarks)
        write_case(path, source, overwrite=overwrite)
        write_files(path.parent, self.scenario.files)


def draft_case(
    reading: Reading,
    path: Path,
    source: str | None = None,
    *,
    must_be_generated: bool = False,
    full_size: bool = False,
) -> Draft:
    """Draft a case with a miniature or full-size model. `source` is its model, in place of the log's."""
    cause = _reproducible_cause(reading)
    todo = [DESCRIBE_THE_BUG]
    model = _model(reading, source, must_be_generated, full_size, todo)
    scenario = _scenario(reading, cause, model, f"{path.stem}_files", todo)
    bug = Bug(
        id=case_id(path),
        title=one_line(f"{cause.exception}: {telling_line(cause)}".removesuffix(": "), 90),
        url=UNKNOWN_URL,
        symptom=gpu_fault_in(cause)
        or symptom_of(cause, class_is_known=bool(cause.frames) or not reading.hearsay),
    )
    on_gpu = reading.platform in ("cuda", "rocm") or _ON_A_GPU.search(f"{cause} {cause.frames}")
    needs = Requirement(
        count=device_count(scenario.launch.options), cpu=reading.platform == "cpu" or not on_gpu
    )
    if reading.platform != "cpu":
        todo.append(
            "The gpu marker only counts devices; add capability=, memory_gib= or vendor= if they matter."
        )
    seen = f"Seen on vLLM {reading.version}." if reading.version else "The log does not state vLLM's version."
    seen += f" The card was {reading.card}." if reading.card else ""
    return Draft(cause, bug, scenario, needs, seen, todo)


def _reproducible_cause(reading: Reading) -> Cause:
    if reading.cause is None:
        raise BadInput("no case was written: this text holds no root cause to make a symptom from")
    if reading.rejected:
        raise BadInput("no case was written: vLLM refused the command line, so correct the command")
    if reading.cause.exception == "SIGKILL":
        raise BadInput(
            "no case was written: a kill from outside is never a fair trial, so no case can show it"
        )
    return reading.cause


def _model(
    reading: Reading, source: str | None, must_be_generated: bool, full_size: bool, todo: list[str]
) -> GeneratedModel | str | None:
    """Return the named model without its weights, or None if a generated one of its family stands in."""
    named = source or _usable_model(reading.model)
    missing = (
        f"{redact(reading.model)} is not on this machine" if reading.model else "The text names no model"
    )
    if named:
        try:
            generated = models.full_size(named) if full_size else models.like(named)
        except ReproError as error:
            if source:
                raise
            missing = f"No miniature of {redact(named)} could be made ({one_line(str(error), 200)})"
        else:
            size = "has the full size" if full_size else "is a miniature"
            todo.append(f"The model {size} of {redact(named)}, with random weights.")
            return generated
        if not must_be_generated:
            todo.append(f"{missing}, so this serves the real model.")
            return named
    if must_be_generated and _architecture(reading) not in FAMILIES:
        raise BadInput(f"{missing}. Give its config.json, its folder or its hub name with --model")
    todo.append(f"{missing}, so a generated model stands in. --model gives it the real one's dimensions.")
    return None


def _scenario(
    reading: Reading, cause: Cause, chosen: GeneratedModel | str | None, folder: str, todo: list[str]
) -> Scenario:
    launch = reading.launch or StatedLaunch("the log", complete=False)
    if not launch.complete:
        source = (
            f"The flags come from {launch.source}, which omits some"
            if launch.options
            else "No flags were found"
        )
        todo.append(f"{source}; add those of the original command.")
    if len(reading.commands) > 1:
        todo.append(f"The text starts {len(reading.commands)} engines; this case has the first.")
    for name, text in launch.unreadable.items():
        if name != "model" and not is_secret_name(name):
            todo.append(f"Left out {name}: the text gives its value only as {one_line(redact(text), 200)}")
    named = chosen if isinstance(chosen, str) else None
    options, drafter, adapters = (
        (launch.options, None, 0) if named else split_off(launch.options, launch.model)
    )
    flags, env = _flags(options, named, todo), _env(launch.env)
    model = chosen or generated_model_for(_architecture(reading), flags)
    # vLLM chose the backend for the log's card and model, and might choose another here.
    if found := _ATTENTION_BACKEND.search(" ".join(frame.file for frame in cause.frames)):
        if _BEFORE_THE_BACKEND_FLAG.match(reading.version or ""):
            env.setdefault("VLLM_ATTENTION_BACKEND", found[1].upper())
        else:
            flags.setdefault("attention_backend", found[1].upper())
    if gpu_fault_in(cause):
        env["CUDA_LAUNCH_BLOCKING"] = "1"  # The fault then cannot surface in a later step.
    scenario = Scenario(
        {FIRST_ENGINE: Launch(model, (), flags, env)}, fatal_request(reading, bool(named), todo)
    )
    if drafter or adapters:
        todo.append(f"Generated files in {folder} stand in for the drafter or the adapters.")
        scenario = with_companions(scenario, drafter, adapters, folder)
    if flags.get(BACKEND) == "ray":
        todo.append(
            "The log does not say how many Ray nodes there were; this has one for each pipeline stage."
        )
        scenario = replace(scenario, ray_nodes={FIRST_ENGINE: size_of(flags, "pipeline_parallel_size")})
    return scenario


def _architecture(reading: Reading) -> str | None:
    """Return the architecture that the log states, or that the model's file in the traceback suggests."""
    files = " ".join(frame.file for frame in reading.cause.frames) if reading.cause else ""
    suggested = (name for module, name in _ARCHITECTURE_OF_MODULE.items() if f"/models/{module}" in files)
    return reading.architecture or next(suggested, None)


def names_usable_model(reading: Reading) -> bool:
    return bool(_usable_model(reading.model)) or _architecture(reading) in FAMILIES


def _usable_model(model: str | None) -> str | None:
    if model and os.path.isfile(model if model.endswith(".gguf") else f"{model}/config.json"):
        return str(Path(model).absolute())
    return model if model and _HUB_NAME.fullmatch(model) else None


def _flags(options: dict[str, object], model: str | None, todo: list[str]) -> dict[str, Any]:
    flags = {}
    for name, value in options.items():
        if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or _DEPLOYMENT.fullmatch(name) or is_secret_name(name):
            continue
        if reason := _reason_to_leave_out(name, value, model):
            todo.append(f"Left out {name}={json.dumps(redact_data(value))[:200]}: {reason}.")
        else:
            flags[name] = redact_data(value)
    return flags


def _reason_to_leave_out(name: str, value: object, model: str | None) -> str | None:
    names, texts = _names_and_texts(name, value)
    paths = [text for text in texts if re.match(r"\.{0,2}/|~/", text) or text.endswith(".jinja")]
    files = [] if _HOLDS_ROUTES.search(name) else paths
    is_abbreviated = name != "reasoning_parser" and any(long.startswith(name) for long in _NOT_TO_COMPLETE)
    names_code = any(map(_LOADS_CODE.fullmatch, names)) or any(
        map(_PYTHON_NAME.fullmatch, {*texts} - {*files})
    )
    if names_code or is_abbreviated or ("trust_remote_code" in names and value):
        return "it runs code that the log chose; put it back if you trust that"
    if any(map(_ADDRESS.search, texts)):
        return "it names an address that the log chose"
    if any(re.match(r"-\D", text) for text in texts):
        return "its value would be read as another option"
    if not all(os.path.isfile(path) or _usable_model(path) for path in files):
        return "no such file or model here"
    if model is None and (
        _NEEDS_THE_REAL_MODEL.fullmatch(name)
        or (name == "load_format" and value != "dummy")
        or (name == "quantization" and value not in _QUANTISES_ANY_WEIGHTS)
    ):
        return "it needs the real model's files"
    return None


def _names_and_texts(name: str, value: object) -> tuple[list[str], list[str]]:
    """Return every key and every string in an option, however nested."""
    names, texts = [name], [value] if isinstance(value, str) else []
    items = [(name, item) for item in value] if isinstance(value, list) else []
    for key, item in value.items() if isinstance(value, dict) else items:
        more_names, more_texts = _names_and_texts(key, item)
        names, texts = names + more_names, texts + more_texts
    return names, texts


def _env(env: dict[str, str]) -> dict[str, str]:
    return {
        name: redact(value)
        for name, value in env.items()
        if _ENGINE_VARIABLE.fullmatch(name)
        and not (_HOST_VARIABLE.search(name) or is_secret_name(name))
        and not ("/" in value or _PYTHON_NAME.fullmatch(value) or _ADDRESS.search(value))
    }
