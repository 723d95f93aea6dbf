"""A cold retry clears a warm failure only if the new engine saw all that the old one had seen."""


def test_a_death_is_not_retried_away(run_cases):
    ran = run_cases(
        """
        import itertools

        PROMPTS = itertools.chain(["crash:ValueError:once"], itertools.repeat("fine"))

        @pytest.mark.vllm(MODEL)
        def test_prepares(vllm_engine):
            vllm_engine.complete("fragile")

        @pytest.mark.vllm(MODEL)
        def test_dies_after_its_neighbour(vllm_engine):
            vllm_engine.stream("events:100", leave_after=1)
            vllm_engine.complete("sleep:1")

        def test_sends_something_else_the_second_time(vllm_serve):
            vllm_serve(MODEL).complete(next(PROMPTS))
        """,
        "--vllm-warm",
    )
    assert list(ran.verdicts.values()) == ["clean", "failed", "failed"]
    ran.result.assert_outcomes(passed=1, failed=2)
    assert "not retried cold" in ran["test_dies_after_its_neighbour"]["notes"][-1]
    other = "test_sends_something_else_the_second_time"
    assert "did not send the same requests" in ran[other]["notes"][-1]
    assert "ValueError: once" in (ran.evidence(other) / "engine-1" / "engine.log").read_text()
