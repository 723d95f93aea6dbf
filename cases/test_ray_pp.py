"""The Ray executor sorts its workers by node after creating them, and `adjust_rank` updates `rpc_rank` but
not `global_rank`. The KV cache config is picked by `global_rank`, so a worker that changed stage gets another
stage's layer names. Ray's placement varies, hence "at random"; one node never fails.

From 0.21 a new executor is the default. Until 0.33, VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0 brings the bug back.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="ray-pp-layer-keyerror",
    title="Pipeline stages on Ray get another stage's KV cache layout",
    url="https://github.com/vllm-project/vllm/issues/41287",
    symptom=Crash("KeyError", match=r"model\.layers\.\d+\.self_attn\.attn", frame="initialize_from_config"),
    affects=">=0.11.1,<0.21",
)
MODEL = models.llama(num_hidden_layers=4)
OUT_OF_ORDER = {"VLLM_RAY_BUNDLE_INDICES": "1,0"}

pytestmark = pytest.mark.gpu(count=2, cpu=True)


# With cluster=, vllm_serve refuses an engine whose workers Ray did not run, so a missed path is never clean.
@pytest.mark.bug(BUG)
def test_workers_placed_out_of_order(vllm_serve, vllm_cluster):
    engine = vllm_serve(MODEL, pipeline_parallel_size=2, cluster=vllm_cluster(nodes=2), env=OUT_OF_ORDER)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.control(BUG)
def test_workers_placed_in_order(vllm_serve, vllm_cluster):
    in_order = {"VLLM_RAY_BUNDLE_INDICES": "0,1"}
    engine = vllm_serve(MODEL, pipeline_parallel_size=2, cluster=vllm_cluster(nodes=2), env=in_order)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.workaround(BUG, "On 0.20.x, set VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1.")
@pytest.mark.needs_vllm("==0.20.*", reason="only there is the new executor optional and off")
def test_new_ray_executor(vllm_serve, vllm_cluster):
    env = {**OUT_OF_ORDER, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "1"}
    engine = vllm_serve(MODEL, pipeline_parallel_size=2, cluster=vllm_cluster(nodes=2), env=env)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.workaround(BUG, "Span the nodes without Ray: --distributed-executor-backend mp with --nnodes.")
@pytest.mark.needs_vllm(">=0.11.1", reason="--nnodes")
def test_mp_executor_across_nodes(vllm_serve, vllm_build):
    if vllm_build.platform == "cpu" and vllm_build.release and vllm_build.release.release < (0, 20):
        pytest.skip("CPU builds before 0.20 cannot pass tensors between pipeline stages on different nodes")
    flags = {"pipeline_parallel_size": 2, "distributed_executor_backend": "mp", "nnodes": 2}
    vllm_serve(MODEL, node_rank=1, headless=True, **flags)
    engine = vllm_serve(MODEL, node_rank=0, **flags)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
@pytest.mark.gpu(count=4, cpu=True)
def test_four_nodes_out_of_order(vllm_serve, vllm_cluster):
    engine = vllm_serve(
        models.llama(num_hidden_layers=32),
        max_num_batched_tokens=512,  # The warm-up runs a whole batch through every layer.
        max_num_seqs=4,
        pipeline_parallel_size=4,
        cluster=vllm_cluster(nodes=4),
        env={"VLLM_RAY_BUNDLE_INDICES": "1,0,2,3"},
    )
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG, flaky=True)
@pytest.mark.gpu(count=4, cpu=True)
def test_four_nodes_as_reported(vllm_serve, vllm_cluster):
    """No order is forced, so it takes chance: repeat it with --vllm-trials."""
    model, batch = models.llama(num_hidden_layers=32), {"max_num_batched_tokens": 512, "max_num_seqs": 4}
    engine = vllm_serve(model, pipeline_parallel_size=4, cluster=vllm_cluster(nodes=4), **batch)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
@pytest.mark.gpu(count=16, vendor="nvidia", capability="==8.0")
def test_at_full_size(vllm_serve, vllm_cluster):
    """The report's Llama-2-7b and flags on four nodes of four A30s, with the first two nodes swapped."""
    llama_2_7b = models.full_size(
        MODEL.config,
        torch_dtype="float16",
        num_hidden_layers=32,
        hidden_size=4096,
        intermediate_size=11008,
        num_attention_heads=32,
        num_key_value_heads=32,
        head_dim=128,
        vocab_size=32000,
        max_position_embeddings=4096,
    )
    order = [*range(4, 8), *range(4), *range(8, 16)]
    engine = vllm_serve(
        llama_2_7b,
        tensor_parallel_size=4,
        pipeline_parallel_size=4,
        enforce_eager=True,
        attention_backend="FLASH_ATTN",
        cluster=vllm_cluster(nodes=4),
        env={"VLLM_RAY_BUNDLE_INDICES": ",".join(map(str, order))},
    )
    assert engine.complete("Hello", max_tokens=4).status_code == 200
