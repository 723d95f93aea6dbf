import pytest

from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.simulator.claims import on_simulated_cards
from pytest_vllm_repro.simulator.report import SimulatorReport
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict


def test_a_gap_is_blocked_whatever_else_happened(simulate):
    ran = simulate("""
        pytestmark = pytest.mark.bug(BUG)
        GAP = "report:gap:CUDA graphs"

        def test_passes(vllm_serve):
            vllm_serve(MODEL).complete(GAP)

        def test_symptom_matches(vllm_serve):
            vllm_serve(MODEL).complete(f"{GAP};crash")

        def test_skips(vllm_serve):
            vllm_serve(MODEL).complete(GAP)
            pytest.skip("for a reason of its own")

        def test_never_starts(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": f"{GAP};hang"})

        def test_never_answers(vllm_serve):
            vllm_serve(MODEL).complete(f"{GAP};hang")
    """)
    ran.result.assert_outcomes(errors=5)
    assert {(each["verdict"], each["reason"]) for each in ran.records} == {
        ("blocked", "not simulated: CUDA graphs")
    }
    assert "hang" not in {each["fault"] for each in ran.records}


def test_a_shared_engine_that_met_a_gap_is_replaced(simulate):
    ran = simulate("""
        pytestmark = pytest.mark.vllm(MODEL)

        def test_gap(vllm_engine):
            vllm_engine.complete("report:gap:CUDA graphs")

        def test_next(vllm_engine):
            pass
    """)
    assert ran.verdicts == {"test_gap": "blocked", "test_next": "clean"}


def test_unrun_kernels_leave_only_what_needs_no_values(simulate):
    ran = simulate("""
        from pytest_vllm_repro import Garbage, Load, assert_no_garbage, assert_no_leak

        NOISE = Bug(id="noise", title="Noise", url="https://example.org/2", symptom=Garbage())

        @pytest.fixture
        def engine(vllm_serve):
            return vllm_serve(MODEL, env={"STANDIN_START": "report:unrun:marlin;report:unrun:flash"})

        def test_checks_garbage(engine):
            assert_no_garbage(engine.complete("fine"))

        def test_serves(engine):
            engine.complete("report:stand-in:batch_prefill")

        @pytest.mark.bug(BUG)
        def test_crashes(engine):
            engine.complete("crash")

        def test_asserts(engine):
            assert engine.complete("fine").json()["usage"]["completion_tokens"] == 7

        @pytest.mark.needs_values
        @pytest.mark.parametrize("passes", [True, False])
        def test_marked(engine, passes):
            assert passes

        @pytest.mark.control(NOISE)
        def test_control_of_garbage(engine):
            pass

        @pytest.mark.needs_values
        @pytest.mark.parametrize("passes", [True, False])
        def test_all_kernels_ran(vllm_serve, passes):
            vllm_serve(MODEL)
            assert passes

        def test_leak(engine):
            assert_no_leak(engine, Load(rate=100, count=1, input_tokens=1, output_tokens=1))
    """)
    assert ran.verdicts == {
        "test_checks_garbage": "skipped",
        "test_serves": "clean",
        "test_crashes": "reproduced",
        "test_asserts": "blocked",
        "test_marked[True]": "skipped",
        "test_marked[False]": "skipped",
        "test_control_of_garbage": "skipped",
        "test_all_kernels_ran[True]": "clean",
        "test_all_kernels_ran[False]": "failed",
        "test_leak": "skipped",
    }
    ran.result.assert_outcomes(skipped=5, passed=2, xfailed=1, errors=1, failed=1)
    assert (
        ran["test_serves"]["unrun_kernels"]
        == ran["test_marked[True]"]["unrun_kernels"]
        == ["flash", "marlin"]
    )
    assert any("batch_prefill" in note for note in ran["test_serves"]["notes"])
    assert (
        "untrue values, since the simulated card did not run flash, marlin" in ran["test_asserts"]["reason"]
    )


def test_slowness_is_never_a_failure(simulate):
    ran = simulate(
        """
        STUCK = Bug(id="stuck", title="Stuck", url="https://example.org/3", symptom=Hang())

        def test_no_token(vllm_serve):
            vllm_serve(MODEL).complete("hang")

        def test_vllm_gives_up(vllm_serve):
            vllm_serve(MODEL).complete("crash:TimeoutError:RPC call to execute_model timed out.")

        @pytest.mark.bug(STUCK)
        def test_known_hang(vllm_serve):
            vllm_serve(MODEL).complete("hang")
        """,
        "--vllm-hang-timeout=1",
    )
    assert ran.verdicts == {
        "test_no_token": "blocked",
        "test_vllm_gives_up": "blocked",
        "test_known_hang": "reproduced",
    }


@pytest.mark.parametrize(
    ("frame", "verdict"),
    [
        ("run_busy_loop (vllm/v1/engine/core.py:12)", "reproduced"),
        ("__call__ (triton/runtime/interpreter.py:12)", "blocked"),
        ('File "/venv/site-packages/triton/compiler/compiler.py", line 12 in compile', "blocked"),
    ],
)
def test_an_engine_that_is_still_computing_has_not_reproduced_a_hang(frame, verdict):
    hang = Judgement(Verdict.REPRODUCED, "hung", Fault(FaultKind.HANG, "hung"))
    assert on_simulated_cards(hang, SimulatorReport(), needs_values=False, stacks=frame).verdict == verdict


@pytest.mark.parametrize(("function", "verdict"), [("_compute", "blocked"), ("launch_only", "failed")])
def test_a_crash_of_the_simulator_is_not_vllms(function, verdict):
    frames = (Frame("vllm/x.py", 1, "forward"), Frame("vllm_repro_simulator/torch_operators.py", 2, function))
    fault = Fault(FaultKind.CRASH, "died", cause=Cause("SIGSEGV", "", frames))
    crash = Judgement(Verdict.FAILED, fault.summary, fault)
    assert on_simulated_cards(crash, SimulatorReport(), needs_values=False, stacks="").verdict == verdict


def test_a_crash_is_not_skipped_for_want_of_true_values():
    crash = Judgement(Verdict.FAILED, "died", Fault(FaultKind.CRASH, "died"))
    assert (
        on_simulated_cards(crash, SimulatorReport(unrun=("marlin",)), needs_values=True, stacks="") == crash
    )
