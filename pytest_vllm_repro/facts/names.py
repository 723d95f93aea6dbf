"""The names that vLLM gives its processes, metrics, functions, modules and variables."""

from pytest_vllm_repro.facts.fact import OLDEST_CHECKED, names

# Before 0.10.1 no process has a title.
VITAL_TITLES = (
    *names("process title", "EngineCore Worker APIServer DPCoordinator"),
    *names("process title", "VllmWorker", since="0.10.1", before=OLDEST_CHECKED),
)
RAY_ACTORS = ("RayWorker", "EngineCoreActor")  # Ray titles a worker with the name of its class.
TITLE_PREFIX = "VLLM::"

TOKEN_COUNTERS = names("metric", "vllm:generation_tokens_total vllm:prompt_tokens_total")
CACHE_USAGE = (
    *names("metric", "vllm:kv_cache_usage_perc"),
    *names("metric", "vllm:gpu_cache_usage_perc", since="0", before=OLDEST_CHECKED),
)
[PREEMPTIONS] = names("metric", "vllm:num_preemptions_total")
[NIXL_TRANSFERS] = names("metric", "vllm:nixl_bytes_transferred_count")
[TOKENS_FROM_PRODUCER] = names("metric", "vllm:external_prefix_cache_hits_total")

# A traceback's functions show what vLLM was doing.
CONFIG_CHECKS = names("function", "create_engine_config validate_parsed_serve_args from_cli_args")
[SERVER_CHECK] = names("function", "validate_api_server_args")
[CORE_MAIN] = names("function", "run_engine_core")
[MODEL_STEP] = names("function", "execute_model")
STARTING = names(
    "function",
    """load_model init_device init_worker determine_available_memory initialize_from_config profile_run
    compile_or_warm_up_model capture_model _initialize_kv_caches _init_executor create_engine_config
    from_vllm_config from_engine_args build_async_engine_client""",
)
_OLD_LOOPS = names("function", "run_engine_loop engine_step", since="0", before=OLDEST_CHECKED)
SERVING = (*names("function", "run_busy_loop output_handler"), *_OLD_LOOPS)
INSIDE_ENGINE = (
    CORE_MAIN,
    MODEL_STEP,
    *names("function", "run_busy_loop worker_busy_loop worker_main"),
    *names("function", "execute_method", before="0.33"),
    *names("function", "run_mp_engine _run_worker_process", since="0", before=OLDEST_CHECKED),
    *_OLD_LOOPS,
)
REQUEST_HANDLERS = names(
    "function", "create_completion create_chat_completion create_embedding create_responses"
)
[CLEAN_UP] = names("function", "cleanup_dist_env_and_memory")
PACKS_WEIGHTS, LOADS, PROFILES, MAKES_KV_CACHE, CAPTURES, WARMS_UP = names(
    "function",
    """process_weights_after_loading load_model determine_available_memory initialize_kv_cache capture_model
    compile_or_warm_up_model""",
)

# And so do its files.
MODEL_FOLDERS = (
    *names("file", "vllm/model_executor/models/ vllm/model_executor/layers/"),
    *names("file", "vllm/models/", since="0.22"),
)
[WORKER_LOOP] = names("file", "vllm/v1/executor/multiproc_executor.py")
ARCHITECTURES_TABLE, MODEL_TYPES_TABLE = names(
    "file", "vllm/model_executor/models/registry.py vllm/transformers_utils/config.py"
)

[COMMAND] = names("module", "vllm.entrypoints.cli.main")
[OLD_SERVER] = names("module", "vllm.entrypoints.openai.api_server")

# The code spells these out where it sets or reads them. `tests/facts` fails for one that is not listed.
names(
    "variable",
    """VLLM_ALLREDUCE_USE_FLASHINFER VLLM_ALLREDUCE_USE_SYMM_MEM VLLM_API_KEY VLLM_ASSETS_CACHE
    VLLM_CACHE_ROOT VLLM_CONFIGURE_LOGGING VLLM_CPU_KVCACHE_SPACE VLLM_CPU_OMP_THREADS_BIND
    VLLM_CUDA_COMPATIBILITY_PATH VLLM_CUDART_SO_PATH VLLM_DISABLE_REQUEST_ID_RANDOMIZATION
    VLLM_ENABLE_CUDA_COMPATIBILITY VLLM_ENGINE_READY_TIMEOUT_S VLLM_HAS_FLASHINFER_CUBIN VLLM_HOST_IP
    VLLM_LOGGING_CONFIG_PATH VLLM_LOGGING_LEVEL VLLM_MAIN_CUDA_VERSION VLLM_NCCL_SO_PATH
    VLLM_NIXL_SIDE_CHANNEL_HOST VLLM_NIXL_SIDE_CHANNEL_PORT VLLM_NO_USAGE_STATS VLLM_PLUGINS
    VLLM_RAY_BUNDLE_INDICES VLLM_USE_MODELSCOPE""",
)
names("variable", "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE", before="0.33")
names("variable", "VLLM_ATTENTION_BACKEND VLLM_USE_V1", since="0", before=OLDEST_CHECKED)

# Code that runs inside a build cannot import this file. It imports or patches these, and fails without them.
names(
    "attribute",
    """vllm.config.vllm:VllmConfig
    vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator._all_group_ranks_share_shm_group_name
    vllm.distributed.device_communicators.cpu_communicator:_CPUSHMDistributed
    vllm.engine.arg_utils:AsyncEngineArgs
    vllm.engine.arg_utils:FlexibleArgumentParser
    vllm.entrypoints.cli.serve:cmd_init
    vllm.model_executor.model_loader.base_loader:BaseModelLoader.load_model
    vllm.model_executor.model_loader.dummy_loader:DummyModelLoader.load_weights
    vllm.platforms.cpu:CpuPlatform.check_and_update_config
    vllm.platforms.interface:Platform.ray_device_key
    vllm.usage.usage_lib:UsageContext.OPENAI_API_SERVER
    vllm.utils.mem_utils:psutil
    vllm.v1.engine.core:EngineCoreActor
    vllm.v1.engine.output_processor:OutputProcessor.abort_requests
    vllm.v1.engine.output_processor:OutputProcessor.add_request
    vllm.v1.engine.output_processor:OutputProcessor.has_unfinished_requests
    vllm.v1.engine.output_processor:OutputProcessor.process_outputs
    vllm.v1.worker.cpu_worker:CPUWorker.init_device""",
)
names("attribute", "vllm.v1.executor.ray_utils:RayWorkerWrapper", before="0.33")
names("attribute", "vllm.v1.executor.ray_executor_v2:RayWorkerProc", since="0.20")
names("module", "vllm.entrypoints.common.cli_args", since="0.33")
names("module", "vllm.entrypoints.cli vllm.v1.engine.llm_engine vllm.model_executor.models.registry")
