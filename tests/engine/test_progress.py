"""A request that advances is no hang, however long it takes to its first token."""


def test_work_that_advances_is_no_hang(run_cases):
    ran = run_cases(
        """
        def test_prefill(vllm_serve):
            vllm_serve(MODEL).complete("prefill:3")

        def test_one_long_step(vllm_serve):
            vllm_serve(MODEL).complete("compute:3")

        def test_simulated_sampler(vllm_serve):
            vllm_serve(MODEL).complete("compute:3:vllm_repro_simulator/triton_kernels.py")

        def test_waits_elsewhere(vllm_serve):
            vllm_serve(MODEL).complete("compute:30:vllm/v1/engine/core.py")

        def test_goes_round_in_circles(vllm_serve):
            vllm_serve(MODEL).complete("thrash")
        """,
        "--vllm-hang-timeout=1",
    )
    assert (ran["test_prefill"]["verdict"], ran["test_goes_round_in_circles"]["fault"]) == ("clean", "hang")
    # Where py-spy may not look, the stacks are had only by ending the engine.
    for step in (ran["test_one_long_step"], ran["test_simulated_sampler"]):
        assert step["verdict"] == "clean" or "still computing" in step["reason"]
    assert ran["test_waits_elsewhere"]["fault"] == "hang"
