import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_vllm_repro import Bug, Crash
from pytest_vllm_repro.triage.advice import advice_for
from pytest_vllm_repro.triage.inputs import Log
from pytest_vllm_repro.triage.known_bugs import KnownBug
from pytest_vllm_repro.triage.matches import find_matches
from pytest_vllm_repro.triage.report import report_json
from pytest_vllm_repro.verdict.describing import generalise, symptom_of
from tests.logs import samples
from tests.logs.samples import read_text
from tests.logs.test_properties import seeded

ILLEGAL = "CUDA error: an illegal memory access was encountered"


def matches(symptom, exception, *functions, affects=None):
    bug = Bug(id="bug", title="A bug", url="", symptom=symptom, affects=affects)
    places = [*samples.CORE_STEP, *(f"vllm/a.py:{function}" for function in functions)]
    reading = read_text(samples.BANNER + samples.core_dies(samples.traceback(exception, *places)))
    return find_matches(reading, [KnownBug(bug)])


@pytest.mark.parametrize(
    ("symptom", "exception", "function", "sure"),
    [
        (Crash("KeyError", match=r"layers\.\d+", frame="load"), "KeyError: 'layers.3'", "load", [True]),
        (Crash("KeyError", match=r"layers\.\d+", frame="load"), "KeyError: 'layers.3'", "other", [False]),
        (Crash("KeyError", match=r"layers\.\d+", frame="load"), "KeyError: 'cmpl-1'", "load", []),
        (Crash("KeyError", match=r"layers\.\d+"), "ValueError: 'layers.3'", "load", []),
        (Crash("KeyError"), "KeyError: 1", "load", [False]),
        (
            Crash("RuntimeError", match="an illegal memory access"),
            f"RuntimeError: {ILLEGAL}",
            "load",
            [False],
        ),
        (
            Crash(match="illegal memory access", frame="propose"),
            f"RuntimeError: {ILLEGAL}",
            "propose",
            [False],
        ),
        (Crash("KeyError", frame="load"), "KeyError: 1", "load", [True]),
        (Crash(match="illegal memory access", frame="propose"), f"RuntimeError: {ILLEGAL}", "load", [False]),
        (Crash(match="Prefill.*illegal memory access"), f"AcceleratorError: {ILLEGAL}", "load", [False]),
    ],
)
def test_only_specific_evidence_is_a_sure_match(symptom, exception, function, sure):
    assert [match.sure for match in matches(symptom, exception, function)] == sure


@pytest.mark.parametrize(
    ("affects", "fixed_in"),
    [
        (">=0.5,<0.6", "0.6.0"),
        (["<0.3", ">=0.9,<0.10.1"], "0.10.1"),
        (["<0.3", ">=0.30"], None),
        (None, None),
    ],
)
def test_the_version_rules_nothing_out_and_the_fix_comes_from_the_range(affects, fixed_in):
    [match] = matches(Crash(match="no such layer"), "ValueError: no such layer", affects=affects)
    assert (match.sure, match.fixed_in) == (True, fixed_in)


@pytest.mark.parametrize(("affects", "sure"), [("<0.6", False), ("<9", True)])
def test_a_gpu_fault_after_the_fix_is_only_a_possible_match(affects, sure):
    symptom = Crash(match="Prefill.*illegal memory access", frame="propose")
    [match] = matches(symptom, f"RuntimeError: Prefill failed: {ILLEGAL}", "propose", affects=affects)
    assert match.sure == sure


@pytest.mark.parametrize(
    ("version", "advice"), [("0.5.0", "Upgrade to 0.6.0"), ("0.7.0", "This log is from")]
)
def test_nobody_is_told_to_upgrade_to_an_older_release(version, advice):
    found = matches(Crash(match="no such layer"), "ValueError: no such layer", affects="<0.6")
    reading = read_text(f"vllm=={version}\nValueError: no such layer")
    assert report_json(Log(reading), found)["advice"].startswith(advice)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (samples.PRODUCER_DIED, "the cause is in the producer's log"),
        (
            samples.PRODUCER_DIED.replace("localhost:8100", "localhost:8200"),
            "the cause is in the consumer's log",
        ),
        (samples.PRODUCER_DIED.split("&\n")[-1], "port 8100, so the cause is in that server's log"),
        (samples.ENGINE_DEAD, "engine's whole log"),
        (samples.SAMPLES["dead-actor"].text, "worker-*.err"),
        (samples.SAMPLES["ctrl-c"].text, "was being stopped"),
        ("Worker VllmWorkerProcess pid 7 died, exit code: -9", "says SIGKILL"),
        (samples.frames(*samples.CORE_STEP), "ends inside a traceback"),
        (samples.SERVING, "Nothing here shows an engine dying"),
    ],
    ids=range(9),
)
def test_the_advice_names_the_log_to_fetch(text, advice):
    assert advice in advice_for(read_text(text)).text


@pytest.mark.parametrize(
    ("seen", "again", "another_bug"),
    [
        ("'model.layers.24.self_attn.attn'", "'model.layers.2.self_attn.attn'", "'model.layers.2.mlp'"),
        ("Tried to allocate 1.02 GiB.", "Tried to allocate 20.00 MiB.", "Tried to free 1.02 GiB."),
        ("no argument 'USE_FP64'", "no argument 'USE_FP64'", "no argument 'USE_FP32'"),
        ("'cmpl-9c6d24d863947cee-0'", "'cmpl-aca8c64d11112222-3'", "'layer-1'"),
        (
            "cannot open /home/a/x.so at 0x7f3a",
            "cannot open /opt/y.so at 0x55",
            "cannot close /opt/y.so at 0x55",
        ),
    ],
)
def test_what_belongs_to_one_run_is_generalised(seen, again, another_bug):
    assert re.search(generalise(seen), again)
    assert not re.search(generalise(seen), another_bug)


@seeded
@given(
    st.lists(st.text(max_size=9) | st.sampled_from(["-1", "0x1f", "1.5 GiB", "/a/b", "  ", "9"]), min_size=1)
)
def test_a_generalised_message_matches_its_original(parts):
    line = "x" + "".join(parts)
    assert re.match(generalise(line), line)


@pytest.mark.parametrize("name", [name for name, sample in samples.SAMPLES.items() if sample.exception])
def test_a_symptom_matches_the_crash_that_it_came_from(name):
    cause = read_text(samples.SAMPLES[name].text).cause
    assert symptom_of(cause).matches_cause(cause)
