import json
import random

import httpx
import pytest

from pytest_vllm_repro import ChangedReply, assert_same_reply
from pytest_vllm_repro.catalogue.features import needs_of
from pytest_vllm_repro.catalogue.pytest_runs import catalogue
from pytest_vllm_repro.checks.replies import reply_differences
from pytest_vllm_repro.checks.speed import THROUGHPUT, Run, speed_change
from pytest_vllm_repro.qualify.defaults import changed_defaults, defaults_in
from pytest_vllm_repro.qualify.known_bugs import BugOnBothBuilds
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.faults import EngineFault

GREEDY = {"messages": [], "temperature": 0}
NAMED_TOOL = GREEDY | {"tools": [{}], "tool_choice": {"type": "function"}}
CALL = {"content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
SURE, TIE = {"a": -0.1, "b": -3.0}, {"a": -0.7, "b": -0.8}


def reply(*steps, request=GREEDY, status=200, finish="stop", message=None, **fields):
    """Each step is the logprobs of the likeliest tokens, of which the first was picked."""
    tops = [[{"token": token, "logprob": logprob} for token, logprob in step.items()] for step in steps]
    choice = {
        "message": message or {"content": "".join(top[0]["token"] for top in tops)},
        "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]},
        "finish_reason": finish,
    }
    sent = httpx.Request("POST", "/", json=request)
    return httpx.Response(status, json={"choices": [choice], **fields}, request=sent)


def vectors(*vector):
    return reply(request={"input": "x"}, data=[{"embedding": vector}])


@pytest.mark.parametrize(
    ("old", "new", "harm"),
    [
        (reply(SURE, id="1"), reply({"a": -0.2, "b": -2.5}, id="2"), []),
        (reply(TIE, SURE), reply({"b": -0.7, "a": -0.8}, {"c": -0.1}), []),
        (reply(SURE), reply({"b": -0.1, "a": -3.0}), ["tokens"]),
        (reply(TIE), reply({"b": -0.1, "a": -3.0}), ["tokens"]),
        (reply(SURE), reply({"c": -0.1, "d": -3.0}), ["tokens"]),
        (reply(SURE), reply({"b": -0.1, "a": -3.0}, request={"messages": [], "temperature": 1}), []),
        (reply(SURE), reply({"a": -1.0, "b": -1.1}), ["logprobs"]),
        (reply(SURE, prompt_token_ids=[1, 2]), reply(SURE, prompt_token_ids=[1, 3]), ["prompt"]),
        (reply(SURE), reply(status=500), ["status"]),
        (reply(status=500), reply(status=400), []),
        (reply(SURE, usage={"total": 1}), reply(SURE, usage={"total": "1"}), ["shape"]),
        (reply(SURE), reply(SURE, more=1), []),
        (reply(SURE, message={"reasoning": "a"}), reply(SURE), ["answer"]),
        (reply(SURE, message={"reasoning_content": "a"}), reply(SURE, message={"reasoning": "a"}), ["shape"]),
        (
            reply(SURE, message=CALL),
            reply({"b": -0.1, "c": -4.0}, request=NAMED_TOOL, finish="length"),
            ["answer"],
        ),
        (reply(TIE, message=CALL), reply({"b": -0.7, "a": -0.8}, request=NAMED_TOOL, finish="length"), []),
        (reply(SURE, message=CALL), reply({"b": -0.1, "c": -4.0}, request=NAMED_TOOL, message=CALL), []),
        (reply(SURE), reply({"b": -0.1, "c": -4.0}, request=NAMED_TOOL, message=CALL), []),
        (reply(data=[{"score": 0.90}]), reply(data=[{"score": 0.91}]), []),
        (reply(results=[{"relevance_score": 0.9}]), reply(results=[{"relevance_score": 0.5}]), ["score"]),
        (vectors(0.6, 0.8), vectors(0.601, 0.799), []),
        (vectors(0.6, 0.8), vectors(0.8, 0.6), ["embedding"]),
    ],
)
def test_only_what_rounding_cannot_explain_is_harm(old, new, harm):
    assert [found.kind for found in reply_differences(new, old) if found.breaks] == harm


def test_a_near_tie_needs_the_logprob_of_a_second_token():
    assert [found.kind for found in reply_differences(reply({"b": -0.1}), reply({"a": -0.1}))] == [
        "undecided"
    ]


def test_a_stream_is_joined_and_must_end():
    def stream(*texts, end="data: [DONE]\n\n"):
        events = "".join(f"data: {json.dumps({'choices': [{'text': text}]})}\n\n" for text in texts)
        return httpx.Response(200, text=events + end, request=httpx.Request("POST", "/", json=GREEDY))

    assert_same_reply(stream("a", "b"), stream("ab"))
    with pytest.raises(EngineFault) as raised:
        assert_same_reply(stream("ab", end=""), stream("ab"))
    assert ChangedReply(match="DONE").matches(raised.value.fault)
    assert not ChangedReply(match="near tie").matches(raised.value.fault)
    with pytest.raises(BadInput, match="logprobs"):
        assert_same_reply(stream("c"), stream("ab"))


@pytest.mark.parametrize(("speed", "found"), [(1.0, 0), (0.7, 100)])
def test_a_slowdown_counts_only_beyond_the_noise(speed, found):
    chance = random.Random(0)

    def runs(mean):
        return [Run(mean * chance.lognormvariate(0, 0.15), {}) for _ in range(30)]

    assert sum(speed_change(THROUGHPUT, runs(1), runs(speed)).exceeds(0.1) for _ in range(100)) == found


def test_changed_defaults_are_read_from_the_log():
    def log(context, tokens, backend):
        return defaults_in(
            f"[core.py:1] with config: dtype=torch.bfloat16, max_seq_len={context}, kv_cache_dtype=auto\n"
            f"[cuda.py:1] Using {backend} out of potential backends: ['A']\n"
            f"[utils.py:1] GPU KV cache size: {tokens} tokens\n"
        )

    old = log(4096, "100,000", "FLASH_ATTN attention backend")
    assert not list(changed_defaults(old, log(4096, "99,000", "FLASH_ATTN backend")))
    for cell in ("FLASH_ATTN   ", "FLASH_ATTN [kv_cache=fp8] "):
        assert defaults_in(f"[utils.py:1]   attention |   4 | {cell} | layers")["kernels"] == old["kernels"]
    changed = changed_defaults(old, log(2048, "80,000", "FLASHINFER attention backend"))
    assert [(found.summary, found.breaks) for _, found in changed] == [
        ("context: 4096 became 2048", True),
        ("KV cache capacity: 100,000 became 80,000", False),
        ("kernels: FLASH_ATTN became FLASHINFER", False),
    ]


@pytest.mark.parametrize(
    ("old", "new", "is_expected", "is_new", "is_open"),
    [
        ("clean", "reproduced", False, True, False),
        ("blocked", "reproduced", True, False, True),
        ("clean", "blocked", True, False, True),
        ("clean", "blocked", False, False, False),
        ("reproduced", "failed", True, False, False),
    ],
)
def test_a_known_bug_without_a_verdict_is_neither_new_nor_ruled_out(old, new, is_expected, is_new, is_open):
    bug = BugOnBothBuilds("id", "title", "", [], "cpu", old, new, "", False, is_expected)
    assert (bug.is_new, bug.is_open) == (is_new, is_open)


def test_a_case_needs_the_features_that_its_trigger_uses():
    needed = {test.test.partition("::")[2]: needs_of(test).features for test in catalogue().tests}
    assert needed["test_blank_word"] == set()
    assert needed["test_ngram_speculation"] == {"speculation"}
    assert needed["test_prompt_needs_every_block"] == {"fitted context"}
    assert needed["test_workers_placed_out_of_order"] == {"pipeline parallelism", "Ray"}
    assert needed["test_input_fills_the_context"] == {"pooling"}
    assert needed["test_bare_opener"] == {"tool calls", "gemma4 parser"}
    assert needed["test_fp8_cache"] == {"quantised KV cache"}
    assert "quantised weights" in needed["test_half_vocabulary"]
