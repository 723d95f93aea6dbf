"""A request that advances is no hang, however long it takes to its first token."""


def test_work_that_advances_is_no_hang(run_cases):
    ran = run_cases(
        """
        def test_prefill(vllm_serve):
            vllm_serve(MODEL).complete("prefill:3")

        def test_one_long_step(vllm_serve):
            vllm_serve(MODEL).complete("compute:3")

        def test_goes_round_in_circles(vllm_serve):
            vllm_serve(MODEL).complete("thrash")
        """,
        "--vllm-hang-timeout=1",
    )
    assert (ran["test_prefill"]["verdict"], ran["test_goes_round_in_circles"]["fault"]) == ("clean", "hang")
    # Where py-spy may not look, the stacks are had only by ending the engine.
    step = ran["test_one_long_step"]
    assert step["verdict"] == "clean" or "still computing" in step["reason"]
