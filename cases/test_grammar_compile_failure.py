"""A schema that xgrammar cannot compile kills the engine, if a valid one came first.

The API server sees that xgrammar refuses the schema, and falls back to another backend. But the engine core
keeps the backend of its first structured request, so xgrammar gets the schema anyway, and its exception
escapes through the scheduler. The fix fails that one request, and keeps the engine. Later releases refuse
the second backend at once.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="grammar-compile-kills-engine",
    title="A grammar that fails to compile kills the engine",
    url="https://github.com/vllm-project/vllm/pull/47312",
    symptom=Crash("RuntimeError", match=r"json_schema_converter\.cc:\d+", frame="compile_grammar"),
    affects=">=0.11,<0.26",
)
VALID = {"json": {"type": "boolean"}}
TUPLE = {"json": {"type": "array", "items": [{"type": "string"}]}}

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.needs_vllm(">=0.11", reason="requests have no structured_outputs field before 0.11"),
]


@pytest.mark.bug(BUG)
def test_valid_schema_then_tuple_schema(vllm_serve):
    engine = vllm_serve(models.llama())
    assert engine.complete("Hello", max_tokens=4, structured_outputs=VALID).status_code == 200
    reply = engine.complete("Hello", max_tokens=4, structured_outputs=TUPLE)
    assert reply.is_success or "Failed to compile grammar" in engine.log or "one backend" in reply.text


@pytest.mark.workaround(BUG, 'Name the backend: --structured-outputs-config \'{"backend": "xgrammar"}\'')
def test_no_fallback(vllm_serve):
    engine = vllm_serve(models.llama(), structured_outputs_config={"backend": "xgrammar"})
    assert engine.complete("Hello", max_tokens=4, structured_outputs=VALID).status_code == 200
    # Releases differ in the status; all that matters here is that the engine outlives the refusal.
    assert engine.complete("Hello", max_tokens=4, structured_outputs=TUPLE).is_error
