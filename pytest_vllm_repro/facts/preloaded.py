"""The modules of vLLM that a fork server imports. Where one is missing, a warm start is only slower.

To see what an engine still imports after the fork, give it `env={"PYTHONPROFILEIMPORTTIME": "1"}`.
"""

from pytest_vllm_repro.facts.fact import names

_ROUTES = (
    *names("module", "vllm.entrypoints.serve.cache.api_router", before="0.23"),
    *names("module", "vllm.entrypoints.serve.render.api_router", before="0.25"),
    *names("module", "vllm.entrypoints.generate.generative_scoring.api_router", since="0.23"),
    *names("module", "vllm.entrypoints.generate.structured_decisions.api_router", since="0.32"),
    *names(
        "module",
        """vllm.entrypoints.serve.profile.api_router vllm.entrypoints.serve.tokenize.api_router
        vllm.entrypoints.openai.chat_completion.api_router vllm.entrypoints.openai.completion.api_router
        vllm.entrypoints.openai.responses.api_router vllm.entrypoints.anthropic.api_router""",
    ),
)
EVERYWHERE = (
    *names(
        "module",
        """vllm.entrypoints.cli.benchmark.main vllm.entrypoints.cli.collect_env vllm.entrypoints.cli.launch
        vllm.entrypoints.cli.openai vllm.entrypoints.cli.run_batch vllm.entrypoints.cli.serve
        vllm.entrypoints.llm vllm.v1.engine.async_llm vllm.v1.engine.core vllm.v1.executor.multiproc_executor
        vllm.v1.core.sched.scheduler""",
    ),
    *_ROUTES,
)
# On a GPU, workers and models import kernels that ask the device what it is. A simulated card can be asked.
_MODELS = (
    *names("module", "vllm.model_executor.models.llama"),
    *names("module", "vllm.model_executor.layers.quantization.online.base", since="0.20"),
)
ON_CPU = (*names("module", "vllm.v1.worker.cpu_worker vllm.v1.attention.backends.cpu_attn"), *_MODELS)
ON_SIMULATED_CARDS = (
    *names("module", "vllm.v1.worker.gpu_worker"),
    *names("module", "vllm.v1.worker.gpu_model_runner", before="0.34"),
    *names("module", "vllm.v1.attention.backends.flash_attn vllm.compilation.backends"),
    *names("module", "vllm.v1.attention.backends.flex_attention"),
    *names("module", "vllm.v1.attention.backends.turboquant_attn", since="0.20"),
    *_MODELS,
)
# Every engine of these releases imports it as it warms up. In 0.36 it would initialise CUDA, and change what
# vLLM does.
WARM_UP_RELEASES = ">=0.24,<0.30"
IN_WARM_UP = names("module", "vllm.model_executor.warmup.minimax_m3_msa_warmup", since="0.24")
IN_RAY_WORKERS = names("module", "vllm.config vllm.v1.executor.multiproc_executor")
IN_RAY_DRIVERS = (
    *names("module", "vllm.v1.executor.ray_executor", before="0.33"),
    *names("module", "vllm.v1.executor.ray_executor_v2", since="0.20"),
)
