"""Regular expressions for the lines that a healthy vLLM prints. A group holds the stated value."""

from pytest_vllm_repro.facts.fact import NUMBER, any_of, line, old_line

SERVER_VERSION = line("vLLM {}server version ", "(?:API )?")
ENGINE_VERSION = line("LLM engine (v")
GIVEN_OPTIONS = line("non-default args: ")
ALL_OPTIONS = old_line("args: Namespace(")
CONFIG_DUMP = line("with config: ")
ARCHITECTURE = line("Resolved architecture: {}", r"(\w{1,80})")
PLATFORM = any_of(line("detected platform "), line("device_config=")) + r"(cpu|cuda|rocm)\b"
RANK = line("world_size={} rank={} local_rank", r"\d+", r"(\d{1,5})")
RANK_IN_WORLD = line("rank {} in world size", r"(\d{1,5})")
LOADING_MODEL = line("Starting to load model {}...", r"(\S+?)", before="0.34")
UNKNOWN_VARIABLE = line("Unknown vLLM environment variable detected: {}", r"(\w+)")


def _setting(key: str, value: str = r"(\w+)", old_key: str = "") -> str:
    """Declare a key of the config dump, which vLLM prints in one piece that begins with the model."""
    line(f"model={{}}, {key}=")
    return rf"{CONFIG_DUMP}.*?\b{any_of(key, old_key) if old_key else key}={value}"


SETTINGS = {
    "dtype": _setting("dtype", r"torch\.(\w+)"),
    "quantization": _setting("quantization"),
    "KV cache dtype": _setting("kv_cache_dtype"),
    "prefix caching": _setting("enable_prefix_caching"),
    "chunked prefill": _setting("enable_chunked_prefill", old_key="chunked_prefill_enabled"),
    "context": _setting("max_seq_len", r"(\d+)"),
}

WEIGHTS_GIB = line("Model loading took {}", rf"{NUMBER} ?Gi?B")
GRAPHS_GIB = line("Graph capturing finished in {} secs, took {} GiB", r"\S+", NUMBER)
KV_CACHE_TOKENS = line("KV cache size: {} tokens", NUMBER)
CONTEXT_TOKENS = line("Maximum concurrency for {} tokens", NUMBER)
CONCURRENCY = line("Maximum concurrency for {} tokens per request: {}x", r"\S+", NUMBER)
# The first that a log has is its last word: from 0.34 on, the cache gets its size after the warm-up.
KV_CACHE_GIB = (
    line("Extended KV cache to {} blocks ({} GiB", r"\d+", NUMBER, since="0.34"),
    line("KV cache blocks ({} GiB) fit within", NUMBER, since="0.34"),
    line("Available KV cache memory: {} GiB", NUMBER),
    line("reserved {} GiB memory for KV Cache", NUMBER),
)
COMPILING = line("Compiling a graph for")
COMPILED_ALREADY = any_of(line("Directly load AOT"), line("Directly load the compiled graph"))

# The newest releases print one table in place of a line for each choice of kernel.
_TABLE_ROW = r"\] +{} +\| +\d+ \| ([^\s|]+)"
_NAME = r"(\w+)"
KERNELS = {
    "attention": (
        line("Using {} attention backend out of", _NAME),
        line("Using {} backend", r"AttentionBackendEnum\.(\w+)"),
        line("Using {} backend (selected via", _NAME),
        line("Using {} backend out of potential", _NAME),
        _TABLE_ROW.format("attention"),
    ),
    "linear": (
        line("Using {} for ", r"(\w+Kernel)"),
        line("Selected {} for ", r"(\w+Kernel)"),
        line("Using {} for {} GEMM", r"(?:\w+\.)?(\w+)", r"(?:NV|MX)FP\d"),
        _TABLE_ROW.format("linear"),
    ),
    "moe": (
        line("Using {}MoE backend", r"'?(\w+)'? (?:\w+ ){0,2}"),
        line("Using {} backend for {} MoE", _NAME, r"\w+", before="0.23"),
        _TABLE_ROW.format("moe"),
    ),
    "mla_prefill": (line("Using {} MLA prefill backend", _NAME, since="0.21"),),
    "gdn_prefill": (line("Using {} GDN prefill kernel", r"([\w/]+)"),),
    "vision": (
        line("Using {} for vit attention", r"(?:backend )?(?:\w+\.)?(\w+)"),
        line("Using {} for MMEncoderAttention", r"(?:backend )?(?:\w+\.)?(\w+)"),
    ),
    "sampler": (line("Using {} for top-p", "(FlashInfer)"),),
}
# Releases word these lines differently, so a comparison of two takes only the name of what was chosen.
ANY_KERNEL = (
    r"(?:\] (?:Using|Selected) '?|\| +\d+ \| )(\w*[A-Z]\w*)'? "
    r"(?:(?!KV cache)(?:[\w-]+ ){0,4}?(?:backend|kernel|for )|(?:\[[^\]\n]*\])? *\| )"
)

# Each of these lines begins the stage of a start that it is listed under.
STAGES = {
    "starting the engine": line("Initializing a V{} LLM engine", r"\d"),
    "loading the model": any_of(
        line("Starting to load model", before="0.34"), line("Loading model from scratch")
    ),
    "profiling or compiling": line("Model loading took"),
    "compiling": any_of(
        line("Using cache directory: "),
        line("Dynamo bytecode transform time"),
        line("Compiling a graph {} takes", ".*?"),
    ),
    "profiling memory": any_of(
        line("torch.compile {} ", "(?:took|takes)"), line("Estimated CUDA graph memory", before="0.34")
    ),
    "making the KV cache": any_of(line("Available KV cache memory"), line("KV cache size: ")),
    "warming up": line("Graph capturing finished"),
    "starting the API server": line("init engine (profile"),
}
START_MOVES_ON = any_of(
    "startup complete",
    *map(line, ("Loading weights took", "KV cache size", "init engine", "Graph capturing fin")),
)
READY = any_of(
    line("Starting vLLM {}server", "(?:API )?"), "Application startup complete", "Uvicorn running on"
)

PROMPT_THROUGHPUT = line("prompt throughput: {}", r"([\d.]+)")
GENERATION_THROUGHPUT = line("generation throughput: {}", r"([\d.]+)")
RUNNING_REQUESTS = line("Running: {}", r"(\d+)")
GOT_A_REQUEST = any_of(line("Added request"), line("Received request"), line("Avg prompt throughput"))

# These tell whether the consumer of a prefill/decode pair got its KV cache from the producer.
KV_READ_FROM_FOLDER = line("Inject KV cache of")
KV_RECEIVED = old_line("[rank0]: Successfully received all KVs")
KV_NEVER_CAME = line("kv_cache is None", before="0.24")
