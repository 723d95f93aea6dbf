"""Loading a Qwen3.5 adapter that has `in_proj_qkv` but no `in_proj_z` gives a 500.

vLLM fuses the two projections into one layer, and splits the adapter's weights to match. It does not expect
one of the two to be absent.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="lora-partial-packed-group-500",
    title="A Qwen3.5 adapter without in_proj_z fails to load",
    url="https://github.com/vllm-project/vllm/issues/47640",
    symptom=HttpError(500, match="NoneType"),
    affects=">=0.21,<0.29",
)
MODEL = models.like(
    {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": models.qwen3_5_moe().config["text_config"]
        | {"model_type": "qwen3_5_text", "num_experts": None},
        "vision_config": models.qwen3_5_moe().config["vision_config"],
    },
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(
        MODEL,
        language_model_only=True,
        enable_lora=True,
        max_num_batched_tokens=512,
        max_num_seqs=4,
        additional_config={"gdn_prefill_backend": "triton"},  # FlashInfer's takes minutes to compile.
        env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
    ),
    pytest.mark.needs_vllm(">=0.17", reason="Qwen3.5"),
]


def load_and_use(engine, name, *modules):
    adapter = {"lora_name": name, "lora_path": str(models.lora(MODEL, *modules))}
    assert engine.post("/v1/load_lora_adapter", json=adapter).status_code == 200
    assert engine.complete("Hello", model=name, max_tokens=2).status_code == 200


@pytest.mark.workaround(BUG, "Train in_proj_z together with in_proj_qkv")
def test_both_projections(vllm_engine):
    load_and_use(vllm_engine, "both", "in_proj_qkv", "in_proj_z")


@pytest.mark.bug(BUG)
def test_one_projection(vllm_engine):
    load_and_use(vllm_engine, "one", "in_proj_qkv")
