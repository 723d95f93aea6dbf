"""What a hunt may send and start, and what it takes for one finding."""

import argparse
import json

import httpx
import pytest

from pytest_vllm_repro import assert_keeps_promises
from pytest_vllm_repro.guest.preflight import vllm_repro_options
from pytest_vllm_repro.hunt.findings import finding_id
from pytest_vllm_repro.hunt.requests import Requests
from pytest_vllm_repro.hunt.schema import OpenApi
from pytest_vllm_repro.hunt.setups import combinations
from pytest_vllm_repro.hunt.subjects import VOCABULARY
from pytest_vllm_repro.verdict.describing import symptom_for
from pytest_vllm_repro.verdict.faults import Fault, FaultKind

NODE = {"$ref": "#/components/schemas/Node"}
FIELDS = {
    "prompt": {"type": "string"},
    "ids": {"anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}]},
    "image_url": {"type": "string", "format": "uri"},
    "tree": NODE,
}
POST = {"post": {"requestBody": {"content": {"application/json": {"schema": {"properties": FIELDS}}}}}}
API = OpenApi(
    {
        "paths": {"/v1/completions": POST, "/v1/load_lora_adapter": POST},
        "components": {"schemas": {"Node": {"properties": {"leaf": {"type": "boolean"}, "child": NODE}}}},
    }
)


def sent(seed):
    requests = Requests(API, seed)
    singles = [requests.request([variation]) for variation in requests.variations]
    in_fields = [place for place, variation in enumerate(requests.variations) if variation.field]
    return singles + requests.mixtures(in_fields, 30, str(seed))


def test_a_seed_repeats_the_requests():
    assert sent(1) == sent(1) != sent(2)


def test_requests_reach_the_edges_and_mix_fields():
    bodies = [request.body for request in sent(1) if isinstance(request.body, dict)]
    assert {"prompt": "Hello", "ids": [VOCABULARY]} in bodies
    assert {"prompt": "Hello", "tree": {"leaf": False}} in bodies
    assert any(body.keys() >= {"ids", "tree"} for body in bodies)


def test_requests_name_no_address_or_path_and_manage_nothing():
    assert {request.path for request in sent(1)} == {"/v1/completions"}
    assert not [request for request in sent(1) if "/" in json.dumps(request.body)]


def test_options_are_only_switches_choices_and_numbers_that_the_build_accepts(monkeypatch):
    monkeypatch.setattr(vllm_repro_options, "config_fields", lambda name: [])
    monkeypatch.setattr(vllm_repro_options.logging, "disable", lambda level: None)
    parser = argparse.ArgumentParser()
    group = parser.add_argument_group("ModelConfig")
    for switch in ("--trust-remote-code", "--cascade"):
        group.add_argument(switch, action=argparse.BooleanOptionalAction, default=False)
    group.add_argument("--kind", choices=["auto", "fast", "refused"], default="auto")
    group.add_argument("--width", type=int)
    group.add_argument("--plugin", type=str)

    def accept(words):
        if "refused" in words:
            raise ValueError("not supported")

    drawn = vllm_repro_options.accepted_options(parser, accept)
    assert drawn == [{"cascade": True}, {"kind": "fast"}, {"width": 3}, {"width": 64}]


def test_every_option_is_tried_once_beside_others():
    options = [{f"flag_{flag}": value} for flag in range(7) for value in range(2)]
    setups = combinations(options, "seed")
    assert sorted(option for setup in setups for option in setup.items()) == [
        (*option.items(),)[0] for option in options
    ]
    assert len(setups) < len(options) / 2


def test_one_cause_has_one_id_whatever_the_request_held():
    def id_of(message):
        reply = json.dumps({"error": {"message": message}})
        fault = Fault(FaultKind.HTTP, "", status=500, reply=reply)
        return finding_id(fault, symptom_for(fault))

    assert (
        id_of("no key 'a' in row 12") == id_of("no key 'other' in row 7") != id_of("list index out of range")
    )


CHOICE = {"index": 0, "finish_reason": "length"}
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}


def reply_of(text):
    request = httpx.Request("POST", "http://127.0.0.1/v1/completions", json={"max_tokens": 2})
    return httpx.Response(200, text=text, request=request)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"choices": [{"index": 0}]}, "no finish reason"),
        ({"usage": USAGE | {"total_tokens": 4}}, "does not add up"),
        ({"usage": USAGE | {"completion_tokens": 3, "total_tokens": 4}}, "more tokens than were allowed"),
    ],
)
@pytest.mark.parametrize("form", ["{}", "data: {}\n\ndata: [DONE]\n\n"])
def test_broken_promises(form, change, complaint):
    good = {"choices": [CHOICE], "usage": USAGE}
    assert_keeps_promises(reply_of(form.format(json.dumps(good))))
    with pytest.raises(AssertionError, match=complaint):
        assert_keeps_promises(reply_of(form.format(json.dumps(good | change))))


def test_a_stream_must_end():
    with pytest.raises(AssertionError, match="no end"):
        assert_keeps_promises(reply_of(f"data: {json.dumps({'choices': [CHOICE]})}\n\n"))
