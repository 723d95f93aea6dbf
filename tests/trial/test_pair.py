import json

import httpx
import pytest

from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.trial.pair.pair import check_pair
from pytest_vllm_repro.trial.pair.proxy import Proxy
from tests.standin import COMMAND, PREAMBLE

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

def test_uncounted(vllm_pair):
    vllm_pair(MODEL, connector="NixlConnector", disable_log_stats=True)
"""


def test_reduce_shrinks_the_launch_of_a_pair(pytester, standin, own_host):
    case = """
@pytest.mark.gpu(count=2, cpu=True)
@pytest.mark.bug(BUG)
def test_pair(vllm_pair):
    vllm_pair(MODEL, connector="NixlConnector", seed=7).complete("crash")
"""
    path = pytester.makepyfile(test_case=PREAMBLE + case)
    result = pytester.run(*COMMAND, "reduce", path, f"--vllm={standin()}", "--cold", "--json")
    answer = json.loads(result.stdout.str())
    assert (answer["confirmed"], answer["dropped"], answer["env"]) == (True, ["--seed"], {})


def test_verdicts_of_a_pair(run_cases):
    ran = run_cases(PAIRS)
    assert ran.verdicts == {
        "test_healthy": "clean",
        "test_producer": "reproduced",
        "test_consumer": "failed",
        "test_never_served": "failed",
        "test_recomputed": "failed",
        "test_uncounted": "blocked",
    }
    died = ran["test_producer"]
    assert died["reason"].startswith("producer died while serving: KeyError")
    assert "of 4 requests had finished" in died["reason"]
    assert died["log"] == "producer/engine.log"
    assert ran["test_consumer"]["reason"].startswith("consumer died")
    assert "no KV went from the producer" in ran["test_recomputed"]["reason"]
    assert "vllm:nixl_bytes_transferred_count" in ran["test_uncounted"]["reason"]

    def lengths(side):
        sent = map(json.loads, (ran.evidence("test_healthy") / side / "requests.jsonl").open())
        return [request["json"]["max_tokens"] for request in sent if not request.get("probe")]

    assert (lengths("producer"), lengths("consumer")) == ([1] * 4, [9] * 4)


CONNECTORS = """
@pytest.mark.gpu(count=2, cpu=True)
@pytest.mark.parametrize("name", ["NixlConnector", "P2pNcclConnector", "PyNcclConnector"])
def test_kv(vllm_pair, name):
    pair = vllm_pair(MODEL, connector=name, transfer={"kv_connector_extra_config": {"mine": 1}})
    before = pair.transfers()
    assert pair.complete([1, 2, 3], max_tokens=9).status_code == 200
    assert pair.transfers() == before + 1
    assert '"mine": 1' in pair.consumer.log
"""


def test_each_connectors_engines_find_each_other_and_pass_kv(run_cases):
    ran = run_cases(CONNECTORS)
    assert list(ran.verdicts.values()) == ["clean"] * 3, ran.output
    # The test's own fields are added to the plugin's, and do not replace them.
    assert "enforce_handshake_compat" in ran["test_kv[NixlConnector]"]["command"]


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
