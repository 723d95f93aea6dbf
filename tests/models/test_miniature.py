import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_vllm_repro import models
from pytest_vllm_repro.support.errors import BadInput

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "num_hidden_layers": 80,
    "vocab_size": 128256,
    "eos_token_id": [128001, 128009],
}


def shrunk(**fields):
    return models.like(DENSE | fields).config


@given(
    st.sampled_from([64, 80, 96, 128, 256]),
    st.integers(1, 8),
    st.sampled_from([1, 2, 4, 8]),
    st.integers(1, 60_000),
    st.integers(1024, 300_000),
)
def test_what_selects_kernels_is_kept(head_size, group, kv_heads, inner, vocabulary):
    heads = group * kv_heads
    small = shrunk(
        hidden_size=heads * head_size,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=inner,
        vocab_size=vocabulary,
        num_hidden_layers=1,
    )
    assert small["hidden_size"] == small["num_attention_heads"] * head_size
    assert small["num_attention_heads"] == small["num_key_value_heads"] * group
    assert small["hidden_size"] % 128 == heads * head_size % 128
    assert all(small["num_attention_heads"] % ranks == 0 for ranks in (2, 4, 8) if heads % ranks == 0)
    assert (small["intermediate_size"] % 1024, small["vocab_size"] % 1024) == (
        inner % 1024,
        vocabulary % 1024,
    )
    assert small["intermediate_size"] < 1536
    assert 1024 <= small["vocab_size"] < 2048


@pytest.mark.parametrize(
    ("fields", "layers", "kept"),
    [
        ({}, 4, {}),
        ({"layer_types": (["a"] * 7 + ["b"]) * 10}, 8, {"layer_types": ["a"] * 7 + ["b"]}),
        ({"hybrid_override_pattern": "MEMEM*EM" * 10}, 6, {"hybrid_override_pattern": "MEMEM*"}),
        ({"first_k_dense_replace": 5}, 6, {"first_k_dense_replace": 5}),
        ({"full_attention_interval": 6}, 6, {"full_attention_interval": 6}),
        ({"attn_layer_indices": [9, 18]}, 10, {"attn_layer_indices": [9]}),
        ({"compress_ratios": [4, 128] * 40 + [0]}, 4, {"compress_ratios": [4, 128, 4, 128, 0]}),
    ],
)
def test_every_kind_of_layer_is_kept(fields, layers, kept):
    assert shrunk(**fields).items() >= {"num_hidden_layers": layers, **kept}.items()


def test_experts_keep_their_routing_and_the_rest_stays():
    kept = {"n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "num_nextn_predict_layers": 1}
    kept |= {"kv_lora_rank": 512, "v_head_dim": 128, "quantization_config": models.mxfp4()}
    small = shrunk(**kept, n_routed_experts=256, auto_map={"AutoConfig": "remote.Code"})
    assert small.items() >= {**kept, "n_routed_experts": 16, "hidden_size": 1024}.items()
    assert "auto_map" not in small


def test_a_vision_model_gets_its_processor_and_follows_the_language_model():
    tower = {"depth": 27, "hidden_size": 1152, "out_hidden_size": 8192, "deepstack_visual_indexes": [8, 16]}
    source = {
        "model_type": "qwen3_vl",
        "text_config": DENSE,
        "vision_config": tower,
        "image_token_id": 151655,
    }
    model = models.like(source, hidden_size=512)
    assert model.config["image_token_id"] == model.token_id("<|image_pad|>")
    small = {"depth": 2, "hidden_size": 1152, "out_hidden_size": 512, "deepstack_visual_indexes": [1]}
    assert model.config["vision_config"].items() >= small.items()
    assert "language_model_only" not in model.flags
    assert models.like(source | {"model_type": "other"}).flags["language_model_only"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_a_file_and_the_data_are_the_same_source(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(DENSE), encoding=encoding)
    assert models.like(tmp_path) == models.like(str(tmp_path / "config.json")) == models.like(DENSE)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        ("<html>", "is not JSON"),
        ("[]", "has no model_type"),
        (json.dumps(DENSE | {"hidden_size": "big"}), "hidden_size is 'big'"),
        (json.dumps(DENSE | {"num_hidden_layers": 0}), "num_hidden_layers is 0"),
        (
            json.dumps(DENSE | {"block_configs": [*range(80)], "hidden_size": 65536}),
            "block_configs is in the way",
        ),
    ],
)
def test_what_cannot_be_shrunk_says_why(tmp_path, content, words):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(BadInput, match=words):
        models.like(tmp_path)
