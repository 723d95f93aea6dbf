from types import SimpleNamespace

from pytest_vllm_repro.hunt.steering import Steering
from pytest_vllm_repro.hunt.subjects import plain
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario


def test_a_hang_on_other_fields_is_another_finding():
    steering, launch, first = Steering(), Launch(plain()), "hang-00000000"

    def id_of(**fields):
        return steering.hang_id(first, launch, [Request(1, "/v1/completions", fields)])

    assert id_of(n=0) == first
    reduced = Scenario({"engine-1": launch}, (Request(1, "/v1/completions", {"n": 0}),))
    steering.learn(SimpleNamespace(id=first, scenario=reduced.to_json()))
    assert id_of(n=-1, seed=2) == first != id_of(seed=2)
