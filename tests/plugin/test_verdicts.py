"""Each verdict and its pytest outcome, end to end on the stand-in engine."""

OLD, NEW = "0.19.0+cpu", "0.25.1+cpu"


def test_a_bug_is_reproduced_where_expected_and_clean_once_fixed(run_cases):
    ran = run_cases(
        """
        @pytest.mark.bug(BUG)
        def test_trigger(vllm_serve):
            assert vllm_serve(MODEL).complete("crash-below:0.21").status_code == 200
        """,
        builds=(OLD, NEW),
    )
    ran.result.assert_outcomes(xfailed=1, passed=1)
    old, new = ran.records
    assert (old["verdict"], old["hits"], old["trials"], old["expected"]) == ("reproduced", 1, 1, "bug")
    assert (new["verdict"], new["hits"], new["trials"], new["expected"]) == ("clean", 0, 1, "fix")
    assert old["cause"]["exception"] == "KeyError"
    assert old["test"] == new["test"] == "test_case.py::test_trigger"
    assert old["digest"] == new["digest"]
    assert old["build"]["id"] != new["build"]["id"]
    assert old["hardware"]["label"] == "cpu"
    ran.result.stdout.re_match_lines([r"layer-keyerror +reproduced +clean$"])


def test_only_this_bug_counts_as_this_bug(run_cases):
    ran = run_cases("""
        pytestmark = pytest.mark.bug(BUG)

        def test_at_start(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": "crash"})

        def test_other_message(vllm_serve):
            vllm_serve(MODEL).complete("crash:KeyError:'cmpl-123'")

        def test_body_swallows_the_crash(vllm_serve):
            engine = vllm_serve(MODEL)
            with pytest.raises(Exception):
                engine.complete("crash")

        def test_body_raises_a_lookalike(vllm_serve):
            vllm_serve(MODEL)
            raise KeyError("model.layers.2")

        def test_trigger_misses(vllm_serve):
            vllm_serve(MODEL).complete("fine")

        def test_no_engine(vllm_serve):
            pass

        def test_flag_rejected(vllm_serve):
            vllm_serve(MODEL, mxfp4_layers="lm_head")

        def test_killed_after_a_survived_error(vllm_serve):
            vllm_serve(MODEL).complete("status:500;kill")

        def test_segfault(vllm_serve):
            vllm_serve(MODEL).complete("segfault")

        def test_host_out_of_disk(vllm_serve):
            vllm_serve(MODEL).complete("crash:OSError:[Errno 28] No space left on device")
    """)
    assert {name: (verdict, ran.outcomes[name]) for name, verdict in ran.verdicts.items()} == {
        "test_at_start": ("reproduced", "XFAIL"),
        "test_other_message": ("failed", "FAILED"),
        "test_body_swallows_the_crash": ("reproduced", "XFAIL"),
        "test_body_raises_a_lookalike": ("failed", "FAILED"),
        "test_trigger_misses": ("clean", "FAILED"),
        "test_no_engine": ("blocked", "ERROR"),
        "test_flag_rejected": ("blocked", "ERROR"),
        "test_killed_after_a_survived_error": ("blocked", "ERROR"),
        "test_segfault": ("failed", "FAILED"),
        "test_host_out_of_disk": ("blocked", "ERROR"),
    }
    ran.result.assert_outcomes(xfailed=2, failed=4, errors=4)
    assert ran["test_at_start"]["phase"] == "start"
    assert ran["test_segfault"]["cause"]["exception"] == "SIGSEGV"
    ran.result.stdout.fnmatch_lines(
        [
            "failed, but not with the symptom of layer-keyerror: * KeyError: 'cmpl-123'",
            "    vllm/v1/execute_model.py:7 in execute_model",
            "log: *engine.log",
        ]
    )
    assert "EngineDeadError" not in ran.output


def test_clean_needs_a_generation_after_the_body(run_cases):
    ran = run_cases("""
        def test_dies_on_the_next_request(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_PROBE": "crash"})

        def test_stops_generating(vllm_serve):
            assert vllm_serve(MODEL).complete("mute").status_code == 200

        def test_stopped_by_the_test(vllm_serve):
            vllm_serve(MODEL).stop()

        def test_a_helper_with_the_cores_title_ends(vllm_serve):
            vllm_serve(MODEL).complete("helper")
    """)
    assert list(ran.verdicts.values()) == ["failed", "failed", "clean", "clean"]
    assert "does not generate: 500" in ran["test_stops_generating"]["reason"]


def test_hangs(run_cases):
    ran = run_cases(
        """
        import httpx
        HANG = Bug(id="hang", title="t", url="u", symptom=Hang())

        @pytest.mark.bug(HANG)
        def test_hang(vllm_serve):
            vllm_serve(MODEL).complete("hang")

        @pytest.mark.bug(HANG)
        def test_hang_in_own_client(vllm_serve):
            engine = vllm_serve(MODEL, env={"STANDIN_PROBE": "hang"})
            httpx.post(engine.url + "/v1/completions", json={"prompt": "hang"}, timeout=None, trust_env=False)

        @pytest.mark.bug(HANG)
        def test_long_generation(vllm_serve):
            assert vllm_serve(MODEL).complete("slow:3").status_code == 200

        @pytest.mark.bug(HANG)
        def test_long_generation_without_counters(vllm_serve):
            vllm_serve(MODEL, disable_log_stats=True).complete("slow:30")

        def test_plain_hang(vllm_serve):
            vllm_serve(MODEL).complete("hang")
        """,
        "--vllm-hang-timeout=1.5",
    )
    assert list(ran.verdicts.values()) == ["reproduced", "reproduced", "clean", "blocked", "failed"]
    assert ran["test_plain_hang"]["masked_by"] is None
    assert "act" in (ran.evidence("test_hang") / "engine-1" / "stacks.txt").read_text()


def test_a_start_up_deadline_counts_only_when_claimed(run_cases):
    ran = run_cases(
        """
        @pytest.mark.bug(Bug(id="start", title="t", url="u", symptom=Hang(phase="start")))
        def test_claimed(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": "hang"})

        @pytest.mark.bug(Bug(id="serving", title="t", url="u", symptom=Hang()))
        def test_unclaimed(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": "hang"})
        """,
        "--vllm-start-timeout=1",
    )
    assert list(ran.verdicts.values()) == ["reproduced", "blocked"]


def test_http_errors(run_cases):
    ran = run_cases("""
        pytestmark = pytest.mark.bug(Bug(id="h", title="t", url="u", symptom=HttpError(500, match="handled")))

        def test_asserted(vllm_serve):
            assert vllm_serve(MODEL).complete("status:500").status_code in (200, 400)

        def test_raised(vllm_serve):
            vllm_serve(MODEL).complete("status:500").raise_for_status()

        def test_other_status(vllm_serve):
            assert vllm_serve(MODEL).complete("status:503").status_code == 200

        def test_fails_on_something_else(vllm_serve):
            vllm_serve(MODEL).complete("status:500")
            assert "a" == "b"

        def test_engine_is_not_live(vllm_serve):
            engine = vllm_serve(MODEL, env={"STANDIN_PROBE": "crash"})
            assert engine.complete("status:500").status_code == 200

        def test_every_route_answers_500(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": "broken"})
    """)
    assert list(ran.verdicts.values()) == [
        "reproduced",
        "reproduced",
        "failed",
        "failed",
        "failed",
        "blocked",
    ]


def test_controls_masks_and_plain_tests(run_cases):
    ran = run_cases("""
        OTHER = Bug(id="other", title="t", url="u", symptom=Crash("IndexError"), affects="<0.20")
        FIXED = Bug(id="fixed", title="t", url="u", symptom=Crash("TypeError"), affects="<0.10")

        @pytest.mark.control(BUG)
        def test_control_hits(vllm_serve):
            vllm_serve(MODEL).complete("crash")

        @pytest.mark.workaround(OTHER, "Do not.")
        def test_workaround_holds(vllm_serve):
            vllm_serve(MODEL)

        @pytest.mark.bug(FIXED)
        def test_regressed(vllm_serve):
            vllm_serve(MODEL).complete("crash:TypeError:again")

        @pytest.mark.bug(BUG)
        def test_masked_as_expected(vllm_serve):
            vllm_serve(MODEL).complete("crash:IndexError:x")

        @pytest.mark.bug(BUG)
        def test_masked_by_a_regression(vllm_serve):
            vllm_serve(MODEL).complete("crash:TypeError:x")

        @pytest.mark.bug(BUG, affects="<0.5")
        def test_own_range(vllm_serve):
            vllm_serve(MODEL)

        def test_plain_flag_rejected(vllm_serve):
            vllm_serve(MODEL, "--nonsense")

        @pytest.mark.xfail
        def test_plain_xfail(vllm_serve):
            vllm_serve(MODEL).complete("crash:OSError:x")

        @pytest.mark.xfail
        def test_xfail_does_not_hide_a_block(vllm_serve):
            vllm_serve(MODEL, port=8000)
    """)
    assert {name: (verdict, ran.outcomes[name]) for name, verdict in ran.verdicts.items()} == {
        "test_control_hits": ("reproduced", "FAILED"),
        "test_workaround_holds": ("clean", "PASSED"),
        "test_regressed": ("reproduced", "FAILED"),
        "test_masked_as_expected": ("failed", "XFAIL"),
        "test_masked_by_a_regression": ("failed", "FAILED"),
        "test_own_range": ("clean", "PASSED"),
        "test_plain_flag_rejected": ("failed", "FAILED"),
        "test_plain_xfail": ("failed", "XFAIL"),
        "test_xfail_does_not_hide_a_block": ("blocked", "ERROR"),
    }
    assert ran["test_masked_as_expected"]["masked_by"] == "other"
    assert ran["test_workaround_holds"]["advice"] == "Do not."
    assert (ran["test_plain_xfail"]["role"], ran["test_plain_xfail"]["case"]) == ("plain", None)
