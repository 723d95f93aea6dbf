"""Twelve popular set-ups on five simulated cards: does each serve a request, and were all its kernels run?

    python -m benchmarks.setups RELEASE [--card=h100]... [--setup=awq]... [--eager]

Each is a miniature. It is compiled and captured as vLLM does by default, unless `--eager` is given.
"""

import argparse
import contextlib
from pathlib import Path

from pytest_vllm_repro import models
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.scenario.launch import describe_launch
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.runner import run_once
from pytest_vllm_repro.trial.settings import Settings

CARDS = ["a100", "h100", "b200", "rtx-pro-6000", "gb10"]
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
FOUR_BITS = {"bits": 4, "group_size": 128}
SHAPE = {"num_hidden_layers": 2, "hidden_size": 512, "head_dim": 128, "num_key_value_heads": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 768, "norm_topk_prob": True}
QWEN3_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 8, **EXPERTS}
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "q_lora_rank": 256,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "n_group": 4,
    "topk_group": 2,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    **EXPERTS,
}


def llama(quantization=None, **config):
    return models.llama(**SHAPE | config | ({"quantization_config": quantization} if quantization else {}))


SETUPS = {
    "bf16": llama(),
    "fp8": llama({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}),
    "block-fp8": llama(BLOCK_FP8),
    "awq": llama({"quant_method": "awq", "version": "gemm", "zero_point": True, **FOUR_BITS}),
    "gptq": llama({"quant_method": "gptq", "desc_act": False, "sym": True, **FOUR_BITS}),
    "nvfp4": llama(
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
    ),
    "experts": llama(**QWEN3_MOE),
    "block-fp8-experts": llama({**BLOCK_FP8, "modules_to_not_convert": ROUTERS}, **QWEN3_MOE),
    "gpt-oss": models.gpt_oss(),
    "mla": llama(**DEEPSEEK),
    "hybrid": models.qwen3_next(),
    "vision": models.vision(**SHAPE),
}


def cell(resources, release, card, name, eager):
    target = Target(parse_spec(release, simulated=True), parse_simulated(card))
    content = [{"type": "text", "text": "Hello"}, *[models.image_part(64, 48)] * (name == "vision")]

    def body(trial):
        engine = trial.engines.serve(VllmServe(describe_launch(SETUPS[name], enforce_eager=eager)))
        engine.chat([{"role": "user", "content": content}], max_tokens=4, ignore_eos=True).raise_for_status()

    trial = resources.new_trial(Plan(f"setups/{card}/{name}", target, Role(), Requirement(1)), warm=True)
    judgement = run_once(trial, body, evidence_number=1).judgement
    unrun = ", ".join(trial.simulator_report.unrun)
    if judgement.verdict == "clean":
        return f"serves; unrun: {unrun}" if unrun else "serves, with values"
    return f"{judgement.verdict}: {judgement.reason.splitlines()[0]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("--card", action="append")
    parser.add_argument("--setup", action="append", choices=SETUPS)
    parser.add_argument("--eager", action="store_true")
    options = parser.parse_args()
    for card in options.card or CARDS:
        with contextlib.closing(
            SessionResources(Settings(Path("vllm-results", "setups")), lambda _: None)
        ) as shared:
            for name in options.setup or SETUPS:
                outcome = cell(shared, options.release, card, name, options.eager)
                print(f"| {card} | {name} | {outcome} |", flush=True)
