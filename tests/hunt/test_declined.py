import pytest

from pytest_vllm_repro.hunt.prober import is_declined
from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.judge import judge


@pytest.mark.parametrize(
    ("exception", "message", "function", "declined"),
    [
        ("ValueError", "this dtype is not supported", "create_engine_config", True),
        ("ModuleNotFoundError", "No module named 'bitsandbytes'", "load_model", True),
        ("ValueError", "2 GiB KV cache is needed, which is more than there is", "get_kv_cache_configs", True),
        ("ValueError", "this dtype is not supported", "load_model", False),
        ("RuntimeError", "Int4 must not be used on this card", "profile_run", False),
        ("OutOfResources", "shared memory, Required: 9", "forward", False),
        ("ModuleNotFoundError", "No module named 'vllm.moved'", "load_model", False),
    ],
)
def test_a_refusal_after_the_options_were_accepted_is_a_finding(exception, message, function, declined):
    cause = Cause(exception, message, (Frame("vllm/a.py", 1, function),))
    assert is_declined(judge(Fault(FaultKind.CRASH, str(cause), "start", cause), None, ())) == declined
