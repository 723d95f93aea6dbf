import string

import pytest

from pytest_vllm_repro.triage.advice import advice_for
from pytest_vllm_repro.verdict.remedy import advice_table
from tests.logs import samples
from tests.logs.samples import read_text

OOM = f"{samples.OOM} GPU 0 has a total capacity of 14.74 GiB of which 9.00 MiB is free."
# By entry: the error, a function in its traceback, and words that the advice must hold.
ERRORS = {
    "gpu-memory-taken": ("Free memory on device cuda:0 (12.0/24.0 GiB) on startup is less", "", "0.49 or"),
    "gpu-memory-changed": ("Error in memory profiling. Initial free memory 4 GiB", "", "one after"),
    "kv-cache-too-small": (
        "(3.81 GiB KV cache is needed, which is larger than the available KV cache memory (1.0 GiB). "
        "Based on the available memory, the estimated maximum model length is 262144.",
        "",
        "That takes 3.81 GiB, and 1.0 GiB is left. --max-model-len 262144 fits.",
    ),
    "no-room-for-kv-cache": ("No available memory for the cache blocks.", "", "Raise --gpu-memory"),
    "mamba-cache-too-small": ("max_num_seqs (256) exceeds available Mamba cache blocks (31).", "", "seqs 31"),
    "gpu-memory-loading": (OOM, "load_model", "14.74 GiB, of which 9.00 MiB was left when 20.00 MiB"),
    "gpu-memory-serving": (OOM, "run_busy_loop", "asked for 20.00 MiB with 9.00 MiB free"),
    "gpu-memory": (OOM, "profile_run", "--max-num-seqs"),
    "shared-memory-of-kernel": (
        "out of resource: shared memory, Required: 98304, Hardware limit: 65536.",
        "",
        "needs 98304 bytes, and the limit is 65536",
    ),
    "no-kernel-image": ("CUDA error: no kernel image is available for execution", "", "ARCH_LIST"),
    "driver-too-old": ("the provided PTX was compiled with an unsupported toolchain.", "", "the driver"),
    "ptxas-too-old": ("ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'", "", "sm_121a"),
    "nvcc-too-old": ("nvcc fatal : Unsupported gpu architecture 'compute_120a'", "", "CUDA_HOME"),
    "no-nvcc": ("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist", "", "CUDA_HOME"),
    "no-compiler": ("Failed to find C compiler. Please specify via CC", "", "build-essential"),
    "kernel-not-downloaded": ("Failed to load cubin: fmha.cubin", "", "download-kernels"),
    "mismatched-torch": ("/opt/vllm/_C.abi3.so: undefined symbol: _ZN3c10", "", "It is _C.abi3.so"),
    "no-gpu-visible": ("Failed to infer device type, please set", "", "--gpus all"),
    "missing-library": ("libcudart.so.12: cannot open shared object file", "", "libcudart.so.12 is not"),
    "dev-shm": ("Insufficient space in /dev/shm for a ring: 160 MiB required", "", "--shm-size"),
    "disk-full": ("[Errno 28] No space left on device", "", "df -h"),
    "port-in-use": ("failed to listen. port: 29500, message: address already in use", "", "port 29500"),
    "too-few-gpus": ("World size (2) is larger than the number of available GPUs (1)", "", "size is 2"),
    "collective-timeout": (samples.NCCL.replace("=9", "=9, Timeout(ms)=600000"), "", "waited 600 s"),
    "nccl-set-up": ("NCCL error: unhandled system error", "", "NCCL_DEBUG=INFO"),
    "ranks-cannot-meet": ("Gloo connectFullMesh failed with no error", "", "GLOO_SOCKET_IFNAME"),
    "slow-start": ("Timed out waiting for engine core processes to start.", "", "READY_TIMEOUT"),
    "worker-hang": ("RPC call to sample_tokens timed out.", "", "py-spy"),
    "architecture-removed": (
        "Model architecture X was supported in vLLM until v0.10.2, and",
        "",
        "0.10.2 is",
    ),
    "unknown-architecture": ("Model architectures ['Novel'] are not supported for now.", "", "It is Novel."),
    "remote-code": ("Please pass the argument `trust_remote_code=True`", "", "If you trust"),
    "gated-model": ("Client error '401 Unauthorized' for url", "", "HF_TOKEN"),
    "hub-unreachable": ("We couldn't connect to the hub to load the files", "", "HF_ENDPOINT"),
    "model-not-found": ("Repo id must be in the form 'repo_name'", "", "was given org/tiny"),
    "damaged-weights": ("Error while deserializing header: header too large", "", "download it again"),
    "context-too-long": (
        "max_model_len (9000) is greater than the derived max_model_len (max_position_embeddings=2048.0 or",
        "",
        "--max-model-len 2048 or less",
    ),
    "uneven-split": ("attention heads (3) must be divisible by tensor parallel size (2).", "", "size is 2"),
    "no-bfloat16": ("Bfloat16 is only supported on GPUs with compute capability", "", "--dtype float16"),
    "card-lacks-feature": ("type fp8e4nv not supported in this architecture", "", "--kv-cache-dtype"),
    "attention-backend": ("No valid attention backend found for cuda", "", "--attention-backend"),
    "forked-cuda": ("Cannot re-initialize CUDA in forked subprocess.", "", "spawn"),
    "no-chat-template": ("default chat template is no longer allowed", "", "--chat-template"),
    "missing-package": ("No module named 'ray'", "", "provides ray."),
    "gpu-hardware": ("CUDA error: uncorrectable ECC error encountered", "", "Xid"),
    "gpu-fault": ("CUDA error: an illegal memory access was encountered", "", "CUDA_LAUNCH_BLOCKING"),
    "no-rocm-kernel": ("HIP error: invalid device function", "", "PYTORCH_ROCM_ARCH"),
    "flashinfer-versions": (
        "flashinfer-cubin version (0.5.2) does not match flashinfer version (0.5.3). Please install",
        "",
        "flashinfer-cubin 0.5.3 to",
    ),
    "no-permission": ("[Errno 30] Read-only file system: '/.cache'", "", "HF_HOME"),
    "too-many-files": ("[Errno 24] Too many open files", "", "ulimit"),
    "custom-all-reduce": ("Cuda error custom_all_reduce.cuh:455 'invalid argument'", "", "--disable-custom"),
    "model-not-inspected": ("Model architectures ['A'] failed to be inspected.", "", "registry.py"),
    "prompt-too-long": ("This model's maximum context length is 512 tokens.", "", "fit in 512 tokens"),
    "marlin-shape": ("size_n = 96 is not divisible by tile_n_size = 64", "", "Marlin"),
    "graph-capture": ("operation not permitted when stream is capturing", "", "PIECEWISE"),
    "unknown-quantisation": ("Unknown quantization method: new.", "", "--quantization"),
    "mismatched-transformers": ("'AConfig' object has no attribute 'rope'", "", "pip show transformers"),
    "own-remedy": ("No room. Try lowering `a.b` to 0.5. Thanks", "", '"Try lowering `a.b` to 0.5"'),
    "mismatched-weights": ("start (0) + length (8) exceeds dimension size", "load_weights", "checkpoint"),
    "kernel-build": ("Ninja build failed. Ninja output:", "", "nvcc --version"),
    "call-forbidden": ("[Errno 1] Operation not permitted", "", "seccomp"),
    "damaged-json": ("1 validation error for ModelConfig\n  Value error, Expecting ','", "", "JSON files"),
    "shadowed-package": ("cannot import name 'A' from 'kit' (unknown location)", "", "folder named kit"),
    "in-chat-template": ("no such role", "apply_chat_template", "roles"),
    "triton-compile": ("PassManager::run failed", "", "Triton could not"),
}
# By entry: the error, the innermost file, and words that the advice must hold.
PLACES = {
    "dev-shm-full": ("OSError: No space left on device", "multiprocessing/synchronize.py", "--shm-size"),
    "refused-settings": ("ValueError: a must be at least 1", "vllm/config/cache.py", "refused these"),
    "torch-compile": ("KeyError: 1", "torch/_inductor/graph.py", "--enforce-eager"),
    "in-speculation": ("KeyError: 1", "vllm/v1/spec_decode/a.py", "without --speculative-config"),
    "in-graph-capture": ("KeyError: 1", "torch/cuda/graphs.py", "PIECEWISE"),
    "in-lora": ("KeyError: 1", "vllm/lora/a.py", "adapter"),
    "in-kv-transfer": ("KeyError: 1", "vllm/distributed/kv_transfer/a.py", "--kv-transfer-config"),
    "in-structured-output": ("KeyError: 1", "vllm/v1/structured_output/a.py", "config.backend"),
    "in-multimodal": ("KeyError: 1", "vllm/multimodal/a.py", "--language-model-only"),
    "in-attention": ("KeyError: 1", "vllm/v1/attention/backends/a.py", "--attention-backend"),
    "in-experts": ("KeyError: 1", "vllm/fused_moe/a.py", "--moe-backend. It may be a bug"),
}
LOGS = {
    name: (samples.core_dies(samples.traceback(error, f"{file}:run")), words)
    for name, (error, file, words) in PLACES.items()
}
LOGS |= {
    name: (
        samples.core_dies(samples.traceback(f"RuntimeError: {error}", f"vllm/a.py:{function or 'run'}")),
        words,
    )
    for name, (error, function, words) in ERRORS.items()
} | {
    "native-crash": ("Segmentation fault (core dumped)", "PYTHONFAULTHANDLER"),
    "nccl-cumem": (
        '!!!!!!! Segfault encountered !!!!!!!\n  File "a.cc", line 9, in ncclCuMemHost()',
        "CUMEM",
    ),
    "worker-silent": (samples.traceback("TimeoutError", "vllm/shm_broadcast.py:read"), "stopped answering"),
    "removed-flag": ("vllm: error: unrecognized arguments: --task embed --x", "--task is gone; use"),
    "bad-flag": ("vllm serve: error: argument --dtype: invalid choice: 'x'", "--help=all"),
    "host-memory": ("Out of memory: Killed process 7 (python3) anon-rss:900kB", "held 900 kB"),
    "cpu-lacks-instructions": ("Illegal instruction (core dumped)", "lscpu"),
}


@pytest.mark.parametrize("name", [name for name, entry in advice_table().items() if "when" in entry])
def test_each_entry_is_reached_and_uses_the_logs_numbers(name):
    text, words = LOGS[name]
    advice = advice_for(read_text(samples.BANNER + text))
    assert advice.id == name
    assert words in advice.text
    assert not set("{}") & set(advice.text)
    assert advice_table()[name]["checked"] in ("log", "engine", "source")


def test_no_sentence_waits_for_a_name_that_nothing_gives():
    table = advice_table()
    given = "tensor_parallel_size gpu_memory_utilization model share replacements report".split()
    for entry in (entry for entry in table.values() if "say" in entry):
        patterns = " ".join([entry["when"], *table["values"]])
        names = {name for _, name, _, _ in string.Formatter().parse(" ".join(entry["say"])) if name}
        assert {name for name in names if name not in given and f"(?P<{name}>" not in patterns} == set()


def test_an_unknown_crash_is_not_given_a_remedy():
    advice = advice_for(read_text(samples.core_dies(samples.traceback(samples.INDEX_ERROR, "vllm/a.py:f"))))
    assert advice.id is None
    assert "--reproduce" in advice.text


def test_a_segfault_inside_a_feature_names_that_feature():
    text = '!!!!!!! Segfault encountered !!!!!!!\n  File "a.cc", line 9, in xgrammar::Parse()'
    assert advice_for(read_text(text)).id == "in-structured-output"


def test_a_path_in_shared_memory_is_not_a_lack_of_it():
    error = "OSError: Repo id must be in the form 'repo_name': '/dev/shm/model'"
    assert advice_for(read_text(samples.traceback(error, "vllm/a.py:f"))).id == "model-not-found"


def test_a_handled_error_is_a_failed_request_without_its_access_line():
    crash = samples.traceback("KeyError: 1", "vllm/entrypoints/openai/serving.py:create_completion")
    reading = read_text(crash)
    assert (reading.finding, reading.cause) == ("failed-requests", None)
    assert "these requests" in advice_for(reading).text


MESH_LINE = samples.logged(samples.CORE, "ERROR", "group.py:3", "connectFullMesh gave up on rank 1")


@pytest.mark.parametrize(
    ("text", "entry", "words"),
    [
        (MESH_LINE, "ranks-cannot-meet", 'may be the trouble: "connectFullMesh gave up on rank 1". If so'),
        ("sh: 4: vllm: Permission denied", "no-permission", "may be the trouble"),
        (MESH_LINE + samples.READY, None, "Nothing here shows"),
        (MESH_LINE.replace("ERROR", "WARNING"), None, "Nothing here shows"),
        (samples.core_dies(samples.traceback("", "vllm/lora/a.py:f")), "in-lora", "by the frames alone"),
        (samples.ANSWERED.replace("200 OK", "422 Unprocessable") * 2, None, "2 requests got a 4xx"),
    ],
    ids=["error line", "shell", "progress follows", "warning", "cut traceback", "refusals"],
)
def test_a_hint_where_no_exception_is_named(text, entry, words):
    reading = read_text(text)
    advice = advice_for(reading)
    assert (reading.cause, advice.id) == (None, entry)
    assert words in advice.text
