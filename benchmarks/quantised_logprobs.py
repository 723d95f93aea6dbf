"""Does a real model, quantised, lose as much on a simulated card as its quantisation does in plain torch?

    vllm-repro exec --vllm=0.24.0 --vllm-simulate=h100 -- python benchmarks/quantised_logprobs.py [fp8] [int4]

It rounds the model's linear layers and saves the checkpoint that vLLM then loads. The reference is the model
of transformers on the CPU, in 32 bits, with the same roundings. A distance is the mean absolute difference
between the logprobs of one text's tokens. The run fails if vLLM is a quarter further away than the reference.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry leaves the harbour at seven, and reaches the island two hours later if the sea is calm. Most "
    "passengers are farmers who bring cheese and wool to the market on the mainland, but in summer there are "
    "also tourists with bicycles. The captain has made this crossing for thirty years. She says that fog is "
    "more dangerous than wind, because a storm can be seen from far away. Last winter the engine failed near "
    "the lighthouse, and a fishing boat had to tow the ship home. Nobody was hurt, although the school was "
    "closed for a day, since both of its teachers were on board. The council has now ordered a new ferry, "
    "which will run on batteries and should arrive in the spring of next year."
)
FP8, GROUP = torch.float8_e4m3fn, 64


def in_fp8(rows):
    scales = rows.abs().amax(-1, keepdim=True) / 448
    return (rows / scales).to(FP8), scales


def round_to_fp8(layer):
    """Each row of the weights has a scale, and so has each token of the input."""
    codes, scales = in_fp8(layer.weight)
    layer.weight.copy_(codes.float() * scales)
    layer.register_forward_pre_hook(lambda _, inputs: torch.mul(*map(torch.Tensor.float, in_fp8(inputs[0]))))
    return {"weight": codes, "weight_scale": scales}


def round_to_int4(layer):
    groups = layer.weight.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).half()
    codes = (groups / scales).round()
    layer.weight.copy_((codes * scales).flatten(1))
    words = ((codes.long() + 8).view(len(codes), -1, 8) << 4 * torch.arange(8)).sum(-1).int()
    return {
        "qweight": words.T.contiguous(),
        "scales": scales[..., 0].T.contiguous(),
        "qzeros": torch.full((groups.shape[1], len(codes) // 8), 0x77777777, dtype=torch.int32),
        "g_idx": torch.arange(layer.in_features, dtype=torch.int32) // GROUP,
    }


FLOATS = {"num_bits": 8, "type": "float", "symmetric": True}
FP8_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {**FLOATS, "strategy": "channel", "dynamic": False},
            "input_activations": {**FLOATS, "strategy": "token", "dynamic": True},
        }
    },
}
INT4_CONFIG = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}
SCHEMES = {"fp8": (round_to_fp8, FP8_CONFIG), "int4": (round_to_int4, INT4_CONFIG)}


def in_torch(model, ids):
    return model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]


def quantise(model, scheme, source, folder):
    """Round the model in place, and save its checkpoint."""
    rounding, config = SCHEMES[scheme]
    tensors = {name: tensor.half() for name, tensor in model.named_parameters() if "_proj" not in name}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            tensors |= {f"{name}.{part}": tensor for part, tensor in rounding(layer).items()}
    save_file(tensors, folder / "model.safetensors")
    for file in source.glob("*.json"):
        shutil.copy(file, folder)
    whole = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**whole, "quantization_config": config}))


def in_vllm(folder, ids):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM, SamplingParams

    small = {
        "max_model_len": 192,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 192,
        "kv_cache_memory_bytes": 16 << 20,
        "enforce_eager": True,
    }
    engine = LLM(str(folder), dtype="float16", gpu_memory_utilization=0.1, **small)
    options = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0)
    found = engine.generate({"prompt_token_ids": ids}, options)[0].prompt_logprobs
    return torch.tensor([place[token].logprob for place, token in zip(found[1:], ids[1:], strict=True)])


@torch.no_grad()
def main(schemes):
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    ids, rows = AutoTokenizer.from_pretrained(source)(TEXT).input_ids, {}
    for scheme in schemes:
        model = AutoModelForCausalLM.from_pretrained(source).float()
        exact = in_torch(model, ids)
        with tempfile.TemporaryDirectory() as folder:
            quantise(model, scheme, source, Path(folder))
            reference, found = in_torch(model, ids), in_vllm(folder, ids)
        pairs = ((reference, exact), (found, exact), (found, reference))
        rows[scheme] = [float((first - second).abs().mean()) for first, second in pairs]
    print(f"{len(ids) - 1} tokens  reference to unquantised  vLLM to unquantised  vLLM to reference")
    for scheme, distances in rows.items():
        print(f"{scheme:10}", *(f"{distance:22.4f}" for distance in distances))
    return any(not found < 1.25 * reference for reference, found, _ in rows.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SCHEMES))
