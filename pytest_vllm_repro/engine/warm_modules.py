"""What a warm parent imports. A build may lack any of these."""

_EVERYWHERE = (
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.entrypoints.cli.serve",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.executor.multiproc_executor",
)
# On a GPU, workers and models import kernels that ask the device what it is.
_ON_CPU = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
)


def modules_for(platform: str) -> tuple[str, ...]:
    return _EVERYWHERE + _ON_CPU if platform == "cpu" else _EVERYWHERE
