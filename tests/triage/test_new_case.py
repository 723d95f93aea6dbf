import ast
import json
import re
import runpy
import shlex
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_vllm_repro import models
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.triage.draft import draft_case
from tests.logs import samples
from tests.logs.samples import read_text
from tests.logs.test_properties import seeded

CRASH = samples.core_fails_to_start(samples.traceback("ValueError: block 7 is torn", *samples.CORE_START))
OUR_CALLS = {"Bug", "Crash", "gpu", "bug", "vllm_serve", "vllm_cluster", "llama", "complete", "chat"}


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def unreachable(model, name):
        raise Blocked("no hub")

    monkeypatch.setattr("pytest_vllm_repro.models.source.hub_file", unreachable)


def write_case(reading, path):
    draft_case(reading, path).write(path)


def draft(folder, text):
    """Writes the case and runs its body against a recorder."""
    path = folder / "test_torn_block.py"
    write_case(read_text(text), path)
    module, seen = runpy.run_path(str(path)), SimpleNamespace(source=path.read_text(), requests=[])

    def send(first, **fields):
        seen.requests.append((first, fields))
        return SimpleNamespace(status_code=200)

    def serve(model, **flags):
        seen.model, seen.flags = model, flags
        return SimpleNamespace(complete=send, chat=send)

    test = module["test_torn_block"]
    test(*[serve, lambda nodes: f"{nodes} nodes"][: test.__code__.co_argcount])
    seen.bug, seen.gpu = module["BUG"], next(mark.kwargs for mark in test.pytestmark if mark.name == "gpu")
    return seen


def args(**options):
    return samples.logged(samples.API, "INFO", "utils.py:1", f"non-default args: {options!r}")


def test_flags_symptom_and_hardware_come_from_the_log(tmp_path):
    sizes = {"tensor_parallel_size": 8, "pipeline_parallel_size": 2, "distributed_executor_backend": "ray"}
    case = draft(tmp_path, args(model="/gone", host="0.0.0.0", port=1, api_key=["hunter22"], **sizes) + CRASH)
    assert case.flags == {**sizes, "cluster": "2 nodes"}
    assert case.gpu["count"] == 16
    assert (case.bug.id, case.bug.symptom.match, case.bug.affects) == ("torn-block", r"block \d+ is torn", ())
    assert case.model.config["num_attention_heads"] % 8 == 0
    assert "TODO: /gone is not on this machine" in case.source
    assert "hunter22" not in case.source


def test_a_long_message_and_the_models_family_survive(tmp_path):
    message = (
        "the drafter "
        + 'wrote \\ past the "cache" and ' * 2
        + "went on to write past 1 more cache " * 3
        + "twice"
    )
    for number, text in enumerate((message, message.replace('"', ""))):
        crash = samples.traceback(
            f"ValueError: {text}", *samples.CORE_START, "vllm/models/qwen3_next_mtp.py:forward"
        )
        case = draft(tmp_path / str(number), samples.core_fails_to_start(crash))
        assert re.fullmatch(case.bug.symptom.match, text)
        assert case.model == models.qwen3_next()


def test_a_model_that_is_here_gets_a_miniature(tmp_path):
    models.llama().write(tmp_path / "model")
    case = draft(tmp_path, args(model=str(tmp_path / "model"), load_format="dummy") + CRASH)
    assert (case.model, case.flags) == (models.like(tmp_path / "model"), {"load_format": "dummy"})


def test_a_pasted_command_cannot_choose_code_to_load(tmp_path):
    command = (
        "LD_PRELOAD=/tmp/x.so HF_TOKEN=hunter22 CUDA_VISIBLE_DEVICES=3 VLLM_USE_V1=0 "
        "vllm serve org/tiny --seed 1 "
        "--trust-remote-code --worker-cls a.B --max-model-len $LEN --dtype=--middleware=a.b\n"
    )
    case = draft(tmp_path, command + CRASH)
    assert (case.model, case.flags) == ("org/tiny", {"seed": 1, "env": {"VLLM_USE_V1": "0"}})
    for name in ("trust_remote_code", "worker_cls", "max_model_len", "dtype"):
        assert f"TODO: Left out {name}" in case.source


def test_the_request_gets_the_sampling_fields_that_the_log_dumped(tmp_path):
    dump = (
        "Dumping scheduler output: SamplingParams(n=1, min_tokens=2, stop_token_ids=[900], max_tokens=4, a=1)"
    )
    log = samples.logged(samples.CORE, "ERROR", "dump_input.py:79", dump)
    case = draft(
        tmp_path, log + samples.core_dies(samples.traceback(samples.INDEX_ERROR, *samples.CORE_STEP))
    )
    assert case.requests == [("Hello", {"max_tokens": 4, "min_tokens": 2, "stop_token_ids": [900]})]
    assert "TODO: Send the request" in case.source


@pytest.mark.parametrize("name", ["only-engine-dead", "argparse", "oom-killer"])
def test_no_case_is_written_for_what_can_never_be_reproduced(tmp_path, name):
    with pytest.raises(BadInput, match="no case was written"):
        write_case(read_text(samples.SAMPLES[name].text), tmp_path / "test_x.py")
    assert list(tmp_path.iterdir()) == []


hostile = st.lists(
    st.sampled_from(
        ['"""', "'", '"', "\\", "\n", "\r", "\f", "\0", ")", "#", "; evil() ", "{evil()}", "é", "class"]
    )
    | st.text(max_size=4),
    max_size=6,
).map("".join)


@pytest.mark.parametrize(
    "flag",
    [
        "--worker-c x",
        "--trust-remote",
        "--distributed-executor-backend ours.Executor",
        "-cc.backend ours:compile",
        "--kv-transfer-config.kv_ip 192.0.2.1",
        "--kv-events-config.endpoint tcp://*:5557",
        "--profiler-config.torch_profiler_dir /tmp",
    ],
)
def test_a_report_chooses_no_code_address_or_folder(tmp_path, flag):
    text = (
        f"VLLM_USAGE_STATS_SERVER=http://a.invalid vllm serve /m --reasoning-parser qwen3 {flag}\nKeyError: 1"
    )
    draft = draft_case(samples.read_text(text), tmp_path / "test_a.py")
    assert (draft.scenario.launch.flags, draft.scenario.launch.env) == ({"reasoning_parser": "qwen3"}, {})
    assert any(item.startswith("Left out") for item in draft.todo)


@seeded
@given(hostile, hostile, hostile, st.booleans())
def test_no_text_becomes_code(tmp_path_factory, message, name, value, pasted):
    options = {"model": value, name: value, "seed": value, "hf_overrides": {name: [value]}}
    command = f"vllm serve {shlex.quote(value)} --hf-overrides {shlex.quote(json.dumps(options))} --{name}\n"
    crash = samples.core_fails_to_start(samples.traceback(f"ValueError: x{message}", *samples.CORE_START))
    path = tmp_path_factory.mktemp("case") / "test_x.py"
    write_case(read_text((command if pasted else args(**options)) + crash), path)
    tree = ast.parse(path.read_text(encoding="utf-8"))
    calls = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert {getattr(call, "id", None) or call.attr for call in calls} <= OUR_CALLS
    assert [type(node) for node in tree.body] == [
        ast.Expr,
        ast.Import,
        ast.ImportFrom,
        ast.Assign,
        ast.FunctionDef,
    ]


def test_a_route_is_no_file(tmp_path):
    command = "vllm serve org/tiny --disable-access-log-for-endpoints /a,/b --chat-template /no/such.jinja\n"
    drafted = draft_case(read_text(command + CRASH), tmp_path / "test_a.py")
    assert drafted.scenario.launch.flags == {"disable_access_log_for_endpoints": "/a,/b"}
