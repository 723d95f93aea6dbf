"""What a fork server imports. A build may lack any of these.

To see what an engine still imports after the fork, give it `env={"PYTHONPROFILEIMPORTTIME": "1"}`.
"""

from collections.abc import Mapping

_EVERYWHERE = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.llm",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.core.sched.scheduler",
    "vllm.entrypoints.serve.cache.api_router",
    "vllm.entrypoints.serve.profile.api_router",
    "vllm.entrypoints.serve.render.api_router",
    "vllm.entrypoints.serve.tokenize.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
)
# On a GPU, workers and models import kernels that ask the device what it is.
_ON_CPU = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
)
# A simulated card can be asked without harm.
_ON_SIMULATED_CARDS = (
    "vllm.v1.worker.gpu_worker",
    "vllm.v1.worker.gpu_model_runner",
    "vllm.v1.attention.backends.flash_attn",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm_repro_simulator.preload",
)
_IN_WORKERS = ("vllm.config", "vllm.v1.executor.multiproc_executor")
_IN_RAY_DRIVERS = ("ray.dag", "vllm.v1.executor.ray_executor", "vllm.v1.executor.ray_executor_v2")


def modules_for(platform: str, env: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """As a fork server's orders name them."""
    own = _ON_SIMULATED_CARDS if "SIMULATED_CARD" in env else _ON_CPU if platform == "cpu" else ()
    if "RAY_ADDRESS" in env:
        return {"for_workers": _IN_WORKERS + own, "optional": _EVERYWHERE + _IN_RAY_DRIVERS}
    return {"for_workers": (), "optional": _EVERYWHERE + own}
