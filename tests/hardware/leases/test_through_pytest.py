"""Leases, as a user of the plugin meets them."""

GPU_BUILD = ["0.19.0"]


def test_n_auto_follows_the_gpus_and_a_wait_is_visible(run_cases, gpu_host, take, monkeypatch):
    gpu_host("4xA30")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    take()
    ran = run_cases(
        """
        def test_one(vllm_serve, vllm_gpus):
            assert [gpu.index for gpu in vllm_gpus] == [1]
            vllm_serve(MODEL)

        @pytest.mark.gpu(count=2)
        def test_two(vllm_serve):
            vllm_serve(MODEL)
        """,
        "-n=auto",
        "--vllm-lease-timeout=3",
        builds=GPU_BUILD,
    )
    assert "2 workers" in ran.output
    assert ran.verdicts == {"test_one": "clean", "test_two": "blocked"}
    assert "vllm-repro: waiting up to" in ran.output
    assert "GPU 3 held by this-test" in ran["test_two"]["reason"]
    assert ran["test_one"]["hardware"]["label"] == "A30 (sm_80)"


def test_a_crash_on_a_lost_gpu_is_blocked_and_the_run_goes_on(run_cases, gpu_host):
    gpu_host("4xA30")
    ran = run_cases(
        """
        import os, pathlib

        @pytest.mark.bug(BUG)
        def test_loses_it(vllm_serve):
            engine = vllm_serve(MODEL)
            table = pathlib.Path(os.environ["STANDIN_GPU_HOST"], "nvidia")
            table.write_text(table.read_text().replace(" ok ", " lost ", 1))
            engine.complete("crash")

        @pytest.mark.gpu(count=4)
        def test_needs_all(vllm_serve):
            vllm_serve(MODEL)

        def test_needs_one(vllm_serve, vllm_gpus):
            assert vllm_gpus[0].index == 1
            vllm_serve(MODEL)
        """,
        builds=("0.24.0",),  # Older ones take only indices, which may shift once a GPU is lost.
    )
    assert ran.verdicts == {
        "test_loses_it": "blocked",
        "test_needs_all": "blocked",
        "test_needs_one": "clean",
    }
    assert "GPU 0 (NVIDIA A30) was lost" in ran["test_loses_it"]["reason"]
    assert any("GPU 0 is set aside" in note for note in ran["test_needs_one"]["notes"])
