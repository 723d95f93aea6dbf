"""Which of the caller's variables an engine sees, and which it always gets."""

import os

# With these, vLLM loads a newer libcuda than the driver's own.
CUDA_COMPATIBILITY = ("VLLM_ENABLE_CUDA_COMPATIBILITY", "VLLM_CUDA_COMPATIBILITY_PATH")
# These say where things are on this host; they do not change what vLLM does.
_LOCATIONS = frozenset(
    {
        "VLLM_ASSETS_CACHE",
        "VLLM_CACHE_ROOT",
        "VLLM_CUDART_SO_PATH",
        *CUDA_COMPATIBILITY,
        "VLLM_NCCL_SO_PATH",
        "VLLM_USE_MODELSCOPE",
    }
)
_BEHAVIOUR_PREFIXES = ("VLLM_", "RAY_")
# These would reach from pytest's own Python into the build's.
_INTERPRETER_PREFIXES = ("PYTHON", "PYTEST_", "VIRTUAL_ENV", "COV_CORE_", "COVERAGE_")

RAY_CREDENTIALS = ("RAY_AUTH_", "RAY_USE_TLS", "RAY_TLS_")
SEARCH_PATHS = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "LIBRARY_PATH", "CPLUS_INCLUDE_PATH")
ALWAYS = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "NO_COLOR": "1",
    # A segfault or an abort then leaves a trace, which tells it from a kill from outside.
    "PYTHONFAULTHANDLER": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ON_SIMULATED_CARDS = {
    # A downloaded kernel could not run here, so nothing is fetched.
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "http://127.0.0.1:9/",
    # vLLM's own limit on a start is made for a real card's speed.
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",
}


def ignored_variables(*, joins_ray: bool = False) -> list[str]:
    """Return the caller's settings for vLLM and Ray, which engines do not get."""
    ours = (name for name in os.environ if name.startswith(_BEHAVIOUR_PREFIXES) and name not in _LOCATIONS)
    return sorted(name for name in ours if not (joins_ray and name.startswith(RAY_CREDENTIALS)))


def inherited_environment() -> dict[str, str]:
    ignored = set(ignored_variables())
    return {
        name: value
        for name, value in os.environ.items()
        if name not in ignored and not name.startswith(_INTERPRETER_PREFIXES)
    }


def left_out_for_engines() -> dict[str, str]:
    inherited = inherited_environment()
    return {name: value for name, value in os.environ.items() if name not in inherited}


def merge(*layers: dict[str, str]) -> dict[str, str]:
    """Merge variables. Later layers win, except that search paths are put in front of one another."""
    merged: dict[str, str] = {}
    for layer in layers:
        for name, value in layer.items():
            joins = name in SEARCH_PATHS and merged.get(name)
            merged[name] = f"{value}{os.pathsep}{merged[name]}" if joins else value
    return merged
