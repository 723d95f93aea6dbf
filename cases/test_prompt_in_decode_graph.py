"""With speculation, a hybrid model answers with garbage if the prompt has one token more than a draft.

Such a prompt has the shape of a step that checks a draft, and the model runner looks only at the shape. It
replays that step's CUDA graph, which finds no place for the request's recurrent state, so the
linear-attention layers forget the prompt. Qwen3.5 and Qwen3-Next are hit, and nothing is logged.

The V2 runner was repaired in 0.28 and serves these models from 0.29. The V1 runner never was, and 0.34
removed it.
"""

import json
import math
import random

import pytest

from pytest_vllm_repro import Bug, WrongAnswer, models

BUG = Bug(
    id="prompt-replayed-as-decode",
    title="A hybrid model forgets a prompt that is one token longer than its draft",
    url="https://github.com/vllm-project/vllm/issues/49918",
    symptom=WrongAnswer(match="the reply does not follow from its prompt"),
    affects=">=0.17,<0.34",
)
MODEL = models.qwen3_next(
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    head_dim=128,
    # With fewer of either, older releases misread the gates in a prefill, which gives the same symptom.
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    num_experts=2,
)
DRAFTS = 2
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [DRAFTS + 1]}

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0")


def weight_shapes():
    norm, square = [256], [256, 256]
    linear = {"in_proj_qkvz": [1536, 256], "in_proj_ba": [8, 256], "conv1d": [1024, 1, 4], "norm": [128]}
    full = {"q_proj": [1024, 256], "k_proj": square, "v_proj": square, "q_norm": [128], "k_norm": [128]}
    expert = {"gate_proj": [128, 256], "up_proj": [128, 256], "down_proj": [256, 128]}
    modules = {
        "": {"model.embed_tokens": [512, 256], "model.norm": norm, "lm_head": [512, 256]},
        "mtp.": {"fc": [256, 512], "norm": norm, "pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm},
        "model.layers.0.linear_attn.": {**linear, "out_proj": [256, 512]},
        "model.layers.1.self_attn.": {**full, "o_proj": [256, 512]},
        "mtp.layers.0.self_attn.": {**full, "o_proj": [256, 512]},
    }
    for layer in ("model.layers.0.", "model.layers.1.", "mtp.layers.0."):
        modules[layer] = {"input_layernorm": norm, "post_attention_layernorm": norm}
        modules[f"{layer}mlp."] = {"gate": [2, 256], "shared_expert_gate": [1, 256]}
        modules |= {f"{layer}mlp.{name}.": expert for name in ("experts.0", "experts.1", "shared_expert")}
    shapes = {f"{start}{name}.weight": part[name] for start, part in modules.items() for name in part}
    return shapes | {f"model.layers.0.linear_attn.{name}": [4] for name in ("A_log", "dt_bias")}


@pytest.fixture
def serve(vllm_serve, tmp_path):
    """Save weights of about 0.25 and either sign. With vLLM's dummy ones, rounding hides a lost state."""
    index, end = {}, 0
    for name, shape in weight_shapes().items():
        start, end = end, end + 2 * math.prod(shape)
        index[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    values = bytearray(random.Random(0).randbytes(end))
    values[1::2] = values[1::2].translate(b"\x3e\xbe" * 128)
    header = json.dumps(index).encode()
    MODEL.write(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values)

    def start(**env):
        return vllm_serve(
            tmp_path,
            speculative_config={"method": "mtp", "num_speculative_tokens": DRAFTS},
            compilation_config=GRAPHS,
            max_model_len=128,
            max_num_batched_tokens=128,
            max_num_seqs=1,
            kv_cache_memory_bytes=2**27,
            enable_prefix_caching=False,
            attention_backend="TRITON_ATTN",
            moe_backend="triton",
            additional_config={"gdn_prefill_backend": "triton"},
            env=env,
        )

    return start


def assert_reply_follows(engine, length):
    """Each token of a greedy reply must be among the likeliest when all before it is sent as a prompt."""
    assert "Graph capturing finished" in engine.log
    prompt, greedy = list(range(100, 100 + length)), {"temperature": 0, "return_tokens_as_token_ids": True}
    reply = engine.complete(prompt, max_tokens=4, ignore_eos=True, return_token_ids=True, **greedy)
    tokens = reply.json()["choices"][0]["token_ids"]
    assert engine.metric("vllm:spec_decode_num_drafts_total") > 0
    for place in range(1, 4):
        again = engine.complete(prompt + tokens[:place], max_tokens=1, logprobs=3, **greedy)
        likeliest = again.json()["choices"][0]["logprobs"]["top_logprobs"][0]
        assert f"token_id:{tokens[place]}" in likeliest, "the reply does not follow from its prompt"


@pytest.mark.bug(BUG, affects=">=0.17,<0.29")
def test_default_runner(serve):
    assert_reply_follows(serve(), DRAFTS + 1)


@pytest.mark.needs_vllm(">=0.29,<0.34", reason="the V1 model runner as a choice")
@pytest.mark.bug(BUG)
def test_v1_runner(serve):
    assert_reply_follows(serve(VLLM_USE_V2_MODEL_RUNNER="0"), DRAFTS + 1)


@pytest.mark.control(BUG)
def test_prompt_one_token_longer(serve):
    assert_reply_follows(serve(), DRAFTS + 2)
