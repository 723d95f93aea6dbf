import pytest

from pytest_vllm_repro.logs import starting
from pytest_vllm_repro.logs.capacity import Capacity, read_capacity
from pytest_vllm_repro.logs.starting import StartWatch


def logged(*lines):
    return "".join(f"(Worker pid=7) INFO 01-02 03:04:05 [file.py:1] {line}\n" for line in lines)


def test_the_figures_of_a_start_are_those_of_the_fullest_card():
    log = logged(
        "Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN', 'FLASHINFER'].",
        "Selected CutlassFP8ScaledMMLinearKernel for Fp8LinearMethod",
        "Using TRITON Fp8 MoE backend out of potential backends: ['DEEPGEMM', 'TRITON'].",
        "Model loading took 7.5 GiB memory and 1.25 seconds",
        "Model loading took 7.75 GiB memory and 1.25 seconds",
        "Compiling a graph for compile range (1, 8192) takes 9.10 s",
        "Available KV cache memory: 60.5 GiB",
        "Available KV cache memory: 60.25 GiB",
        "GPU KV cache size: 987,136 tokens",
        "Maximum concurrency for 8,192 tokens per request: 120.50x",
        "Graph capturing finished in 5 secs, took 0.61 GiB",
    )
    kernels = {"linear": "CutlassFP8ScaledMMLinearKernel", "moe": "TRITON"}
    assert read_capacity(log) == Capacity(
        7.75, 60.25, 987136, 8192, 120.5, 0.61, "FLASH_ATTN", kernels, "cold"
    )
    assert read_capacity("") == Capacity()


def test_a_cache_that_is_sized_after_the_warm_up_has_its_final_size():
    log = logged(
        "Directly load AOT compilation from path /cache",
        "  attention |    36 | FLASH_ATTN               | model.layers.[0-35].self_attn.attn",
        "  linear    |   146 | unquantized [w=bfloat16] | lm_head",
        "  moe       |    36 | TritonExperts [w=bfloat16] | model.layers.[0-35].mlp",
        "Available KV cache memory: 63.0 GiB",
        "Extended KV cache to 31000 blocks (61.50 GiB).",
        "GPU KV cache size: 496,000 tokens, Maximum concurrency for 4,096 tokens per request: 121.09x",
    )
    found = read_capacity(log)
    assert (found.kv_cache_gib, found.max_concurrency, found.compile_cache) == (61.5, 121.09, "warm")
    assert (found.attention_backend, found.kernels) == ("FLASH_ATTN", {"moe": "TritonExperts"})


TRIED = (
    "CUDA out of memory. Tried to allocate 1.00 GiB. "
    "GPU 0 has a total capacity of 23.5 GiB of which 256.00 MiB is free."
)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            [
                "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 GiB "
                "KV cache is needed, which is larger than the available KV cache memory (5.5 GiB). Based on "
                "the available memory, the estimated maximum model length is 45056."
            ],
            ("KV cache sizing", 10.5, 45056),
        ),
        (
            ["Available KV cache memory: -1.25 GiB", "ValueError: No available memory for the cache blocks."],
            ("KV cache sizing", 1.25, None),
        ),
        (['File "w.py", line 1, in load_model', TRIED], ("loading", 0.75, None)),
        (
            [TRIED, "CUDA out of memory occurred when warming up sampler with"],
            ("sampler warm-up", 0.75, None),
        ),
        (["Application startup complete.", TRIED], (None, None, None)),
    ],
)
def test_a_start_that_ran_out_of_memory_says_where_and_by_how_much(lines, expected):
    found = read_capacity(logged(*lines))
    assert (found.out_of_memory, found.lacking_gib, found.largest_context) == expected


def test_a_start_advances_only_with_a_step_that_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "_QUIET_SECONDS", 0)
    log = tmp_path / "log"
    log.touch()
    watch = StartWatch(log)

    def after(text):
        with log.open("a", newline="") as file:
            file.write(text)
        return watch.has_advanced(), watch.step

    bar = "\rCapturing CUDA graphs (PIECEWISE):  24%|██  | {}/51 [00:01<00:04,  9.1it/s]"
    assert after(logged("Starting to load model m...")) == (True, "loading the model")
    assert after(logged("Starting to load model m...", "Waiting for a peer")) == (False, "loading the model")
    assert after("(Worker pid=7) " + bar.format(12)) == (True, "capturing CUDA graphs (PIECEWISE): 12 of 51")
    assert after(bar.format(12))[0] is False
    assert after(bar.format(13)[:20])[0] is False
    assert after(bar.format(13)[20:])[0] is True
    assert watch.news().startswith("capturing CUDA graphs (PIECEWISE): 13 of 51 (")
    assert watch.news() is None
