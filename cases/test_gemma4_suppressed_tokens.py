"""Gemma 4 12B does not start with its MTP assistant: a copy from the host breaks a CUDA graph's capture.

That assistant's `generation_config.json` has `suppress_tokens`, and its `compute_logits` masks them by
indexing with a Python list, which is first copied to the card. The V2 model runner captures that call. It is
the default for dense models from 0.25. Gemma 4's other assistants suppress nothing.
"""

import json
import math

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="gemma4-suppressed-tokens-in-capture",
    title="A Gemma 4 assistant with suppress_tokens fails in CUDA graph capture",
    url="https://github.com/vllm-project/vllm/issues/48503",
    symptom=Crash(
        "RuntimeError",
        match="Cannot copy between CPU and CUDA tensors during CUDA graph capture",
        frame="compute_logits",
    ),
    affects=">=0.25,<0.29",
)
WIDTH = 256  # Of the hidden states, of all heads together and of the MLP.
MODEL = models.llama(
    architectures=["Gemma4ForCausalLM"],
    model_type="gemma4_text",
    num_hidden_layers=2,
    layer_types=["sliding_attention", "full_attention"],
    intermediate_size=WIDTH,
    global_head_dim=64,
    hidden_size_per_layer_input=0,
    vocab_size_per_layer_input=0,
    tie_word_embeddings=True,
)
ASSISTANT = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": WIDTH,
    "text_config": {**MODEL.config, "num_kv_shared_layers": 2},
}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]}

pytestmark = [
    pytest.mark.gpu(vendor="nvidia", capability=">=8.0"),
    pytest.mark.needs_vllm(">=0.23", reason="suppress_tokens for Gemma 4's assistants"),
]


def write_weights(path):
    """Save zeros. The fix builds its mask as it loads weights, so dummy ones would pass without a mask."""
    shapes = {
        "model.embed_tokens": [MODEL.config["vocab_size"], WIDTH],
        "model.norm": [WIDTH],
        "pre_projection": [WIDTH, 2 * WIDTH],
        "post_projection": [WIDTH, WIDTH],
    }
    for layer in ("model.layers.0", "model.layers.1"):
        shapes[f"{layer}.self_attn.q_norm"] = [MODEL.config["head_dim"]]
        for name in ("self_attn.q", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            shapes[f"{layer}.{name}_proj"] = [WIDTH, WIDTH]
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            shapes[f"{layer}.{name}_layernorm"] = [WIDTH]
    index, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        index[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(index).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(end))


def assert_drafts(vllm_serve, folder, suppressed, graphs=True):
    (folder / "config.json").write_text(json.dumps(ASSISTANT))
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    write_weights(folder / "model.safetensors")
    engine = vllm_serve(
        MODEL,
        speculative_config={
            "method": "mtp",
            "model": str(folder),
            "num_speculative_tokens": 1,
            "draft_load_config": {"load_format": "safetensors"},
        },
        attention_backend="TRITON_ATTN",
        enforce_eager=not graphs,
        compilation_config=GRAPHS if graphs else None,
    )
    assert ("Graph capturing finished" in engine.log) == graphs
    assert engine.complete("Hello", max_tokens=4, ignore_eos=True).status_code == 200
    assert engine.metric("vllm:spec_decode_num_drafts_total") > 0


@pytest.mark.bug(BUG)
def test_suppressed_tokens(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, [300, 301])


@pytest.mark.control(BUG)
def test_nothing_suppressed(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, [])


@pytest.mark.workaround(BUG, "Use --enforce-eager")
def test_without_graphs(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, [300, 301], graphs=False)
