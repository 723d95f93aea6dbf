import json
from pathlib import Path

import httpx
import pytest

from pytest_vllm_repro.engine.launch import Launch
from pytest_vllm_repro.engine.pair import check_pair, side_launch
from pytest_vllm_repro.engine.pair_connectors import CONNECTORS
from pytest_vllm_repro.engine.proxy import Proxy
from pytest_vllm_repro.support.errors import BadInput

PAIRS = """
from pytest_vllm_repro import Load

DIES = Bug(id="dies", title="It dies", url="https://example.org/2", symptom=Crash(engine="producer"))
pytestmark = [pytest.mark.gpu(count=2, cpu=True), pytest.mark.bug(DIES)]

def run(vllm_pair, **env):
    pair = vllm_pair(MODEL, connector="ExampleConnector", env=env)
    Load(rate=50, count=4, input_tokens=3, output_tokens=9).run(pair)
    assert pair.transfers() == 5

def test_healthy(vllm_pair):
    run(vllm_pair)

def test_producer(vllm_pair, tmp_path):
    run(vllm_pair, STANDIN_KV_PRODUCER=f"crash-every:5:{tmp_path}/count")

def test_consumer(vllm_pair, tmp_path):
    run(vllm_pair, STANDIN_KV_CONSUMER=f"crash-every:2:{tmp_path}/count")

def test_never_served(vllm_pair):
    run(vllm_pair, STANDIN_KV_PRODUCER="crash")

def test_recomputed(vllm_pair):
    run(vllm_pair, STANDIN_NO_KV="1")
"""


def test_verdicts_of_a_pair(run_cases):
    ran = run_cases(PAIRS)
    assert ran.verdicts == {
        "test_healthy": "clean",
        "test_producer": "reproduced",
        "test_consumer": "failed",
        "test_never_served": "failed",
        "test_recomputed": "failed",
    }
    died = ran["test_producer"]
    assert died["reason"].startswith("producer died while serving: KeyError")
    assert "of 4 requests had finished" in died["reason"]
    assert died["log"] == "producer/engine.log"
    assert ran["test_consumer"]["reason"].startswith("consumer died")
    assert "no KV went from the producer" in ran["test_recomputed"]["reason"]

    def lengths(side):
        sent = map(json.loads, (ran.evidence("test_healthy") / side / "requests.jsonl").open())
        return [request["json"]["max_tokens"] for request in sent if not request.get("probe")]

    assert (lengths("producer"), lengths("consumer")) == ([1] * 4, [9] * 4)


def connector(name):
    return CONNECTORS[name](range(7000, 7008), Path("/kv"), "cuda")


def transfer_config(name, side, **transfer):
    return side_launch(Launch("model"), side, name, connector(name), transfer).flags["kv_transfer_config"]


def test_nixl_passes_the_producers_answer_on():
    nixl, request = connector("NixlConnector"), {"stream": True, "stream_options": {}, "min_tokens": 5}
    prefill = nixl.prefill_request(request)
    assert prefill.pop("kv_transfer_params")["do_remote_decode"] is True
    assert prefill == {"stream": False, "max_tokens": 1}
    where = {"kv_transfer_params": {"remote_block_ids": [3]}}
    assert nixl.decode_request(request, httpx.Response(200, json=where)) == request | where
    assert nixl.env("producer") != nixl.env("consumer")


def test_p2p_request_ids_name_the_ports_that_the_engines_got():
    ports = [transfer_config("P2pNcclConnector", side)["kv_port"] for side in ("producer", "consumer")]
    expected = "___prefill_addr_127.0.0.1:{}___decode_addr_127.0.0.1:{}_".format(*ports)
    assert ports == [7000, 7004]
    assert connector("P2pNcclConnector").request_id().startswith(expected)


def test_pynccl_sides_meet_at_one_port():
    producer, consumer = (transfer_config("PyNcclConnector", side) for side in ("producer", "consumer"))
    assert (producer["kv_rank"], consumer["kv_rank"]) == (0, 1)
    assert producer["kv_port"] == consumer["kv_port"]


def test_a_tests_own_fields_are_added():
    config = transfer_config("ExampleConnector", "producer", kv_connector_extra_config={"mine": 1})
    assert config["kv_connector_extra_config"] == {"shared_storage_path": "/kv", "mine": 1}


@pytest.mark.parametrize(
    ("flags", "name", "devices", "advice"),
    [
        ({}, "Nixl", 2, "NixlConnector"),
        ({"kv_transfer_config": {}}, "NixlConnector", 2, "transfer="),
        ({}, "NixlConnector", 1, r"gpu\(count=N\)"),
        ({}, "NixlConnector", 3, r"gpu\(count=N\)"),
    ],
)
def test_a_bad_pair_says_what_to_change(flags, name, devices, advice):
    with pytest.raises(BadInput, match=advice):
        check_pair(Launch("model", flags=flags), name, {}, devices)


def test_the_proxy_refuses_what_it_cannot_split():
    proxy = Proxy(lambda path, body: httpx.Response(200, json=[path, body]))
    with httpx.Client(base_url=proxy.url, trust_env=False) as client:
        replies = [client.post("/v1/x", content=body) for body in (b"{}", b"[]", b"\xff")]
    proxy.close()
    assert [reply.status_code for reply in replies] == [200, 400, 400]
    assert replies[0].json() == ["/v1/x", {}]
