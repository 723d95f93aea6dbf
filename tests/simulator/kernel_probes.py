"""Probes of the references' values against sums that share no code with them. Each names what agreed."""

import probes
import torch
import vllm
import vllm._custom_ops as operators
from probes import random
from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4
from vllm.scalar_type import scalar_types

torch.set_num_threads(1)  # A fork would wait for ever for its parent's threads.
DEPTH, WIDTH, GROUP = 256, 128, 128
LEFT, RIGHT = random(5, DEPTH).half(), random(DEPTH, WIDTH).flip(0).half()


def near(found, expected, share=0.01):
    return bool((found.cpu().float() - expected).norm() < share * expected.norm())


def four_bits():
    """GPTQ's words and scales for RIGHT, and the product that they should give."""
    groups = RIGHT.float().view(-1, GROUP, WIDTH)
    scales = (groups.abs().amax(1, keepdim=True) / 7).half()
    codes = (groups / scales).round()
    words = ((codes.long() + 8).view(-1, 8, WIDTH) << 4 * torch.arange(8)[:, None]).sum(1).int()
    return words.cuda(), scales[:, 0].cuda(), LEFT.float() @ (codes * scales).view(DEPTH, WIDTH)


def marlin_product(words, scales, kind=scalar_types.uint4b8, global_scale=None):
    workspace = marlin.marlin_make_workspace_new(words.device)
    unused = dict.fromkeys(("c", "b_bias", "a_scales", "b_zeros", "g_idx", "perm"))
    given = {"b_q_weight": words, "b_scales": scales, "global_scale": global_scale, "workspace": workspace}
    sizes = {"size_m": len(LEFT), "size_n": WIDTH, "size_k": DEPTH}
    return operators.marlin_gemm(LEFT.cuda(), b_q_type=kind, **given, **sizes, **unused)


def repacked(words):
    return operators.gptq_marlin_repack(words, words.new_empty(0), DEPTH, WIDTH, 4)


def probe_marlin():
    words, scales, expected = four_bits()
    permuted = marlin.marlin_permute_scales(scales, DEPTH, WIDTH, GROUP)
    weights, *nvfp4, global_scale = marlin_utils_fp4.rand_marlin_weight_nvfp4_like(
        RIGHT.T.contiguous().cuda(), 16
    )
    in_nvfp4 = marlin_product(*nvfp4, scalar_types.float4_e2m1f, global_scale)
    zeros, broken = repacked(words * 0), nvfp4[1].clone()
    broken.view(torch.uint8)[3, 5] = 255
    products_of_zeros = [
        marlin_product(zeros, scales, scalar_types.float4_e2m1f, global_scale)
        for scales in (nvfp4[1], broken)
    ]
    return {
        "nonzero columns from zeros": [
            int(product.count_nonzero(0).count_nonzero()) for product in products_of_zeros
        ],
        "right": near(marlin_product(repacked(words), permuted), expected),
        "nvfp4": near(in_nvfp4, LEFT.float() @ weights.cpu().float()),
        "scales not permuted": near(marlin_product(repacked(words), scales), expected),
        "weights not repacked": near(marlin_product(words.view(DEPTH // 16, -1), permuted), expected),
    }


def probe_exllama():
    words, scales, expected = four_bits()
    sevens, none = words.new_full((len(scales), WIDTH // 8), 0x77777777), words.new_empty(0)
    plain = operators.gptq_gemm(LEFT.cuda(), words, sevens, scales, none, True, False, 4)
    operators.gptq_shuffle(words, none, 4)
    shuffled = operators.gptq_gemm(LEFT.cuda(), words, sevens, scales, none, True, False, 4)
    return {"right": near(shuffled, expected), "not shuffled": near(plain, expected)}


def probe_marlin_of_an_unknown_release():
    vllm.__version_tuple__ = (9, 0, 0)
    normal = torch.empty_like(LEFT).cuda()
    operators.rms_norm(normal, LEFT.cuda(), torch.ones(DEPTH).half().cuda(), 0.0)
    return [int(repacked(four_bits()[0]).count_nonzero()), round(float(normal.square().mean()), 2)]


def probe_misspelt_argument():
    from vllm_repro_simulator.references.contract import Arguments
    from vllm_repro_simulator.stream import Mode

    try:
        return Arguments({"epsilon": 1}, {}, Mode.VALUES).epsilom
    except AttributeError as error:
        return str(error)


def probe_machete():
    words, scales, expected = four_bits()
    columns, kind = words.T.contiguous().T, scalar_types.uint4b8
    layouts = {
        "right": operators.machete_prepack_B(columns, torch.half, kind, torch.half),
        "not packed": words,
    }
    options = {"b_group_scales": scales, "b_group_size": GROUP}
    return {
        name: near(operators.machete_mm(LEFT.cuda(), weights, kind, **options), expected)
        for name, weights in layouts.items()
    }


def probe_block_fp8():
    left = LEFT[:4].float().view(4, 2, GROUP) * torch.tensor([[1.0], [8]])
    codes, scales = torch.empty(4, DEPTH, dtype=torch.float8_e4m3fn).cuda(), torch.empty(2, 4).cuda().T
    given = left.flatten(1).half().cuda()
    torch.ops._C.per_token_group_fp8_quant(given, codes, scales, GROUP, 1e-10, -448, 448, False, True, False)
    right, ones = RIGHT.T.contiguous().to(torch.float8_e4m3fn).cuda().T, torch.ones(2, 1).cuda()
    expected = left.flatten(1) @ RIGHT.float()
    return {
        name: near(operators.cutlass_scaled_mm(codes, right, table, ones, torch.half), expected, 0.05)
        for name, table in {"right": scales, "scales by row": scales.contiguous()}.items()
    }


def probe_latent_attention():
    from vllm.v1.attention.ops import flashmla

    latents, queries = random(70, 576).bfloat16(), random(16, 576).flip(1).bfloat16()
    cache, slots = torch.zeros(3, 64, 576).bfloat16().cuda(), torch.tensor([*range(128, 192), *range(6)])
    parts = latents.cuda().split([512, 64], 1)
    operators.concat_and_cache_mla(*parts, cache, slots.cuda(), "auto", torch.ones(1).cuda())
    expected = (queries.float() @ latents.float().T / 24).softmax(1) @ latents.float()[:, :512]
    found = {}
    for name, table in {"right": [2, 0], "other blocks": [0, 2]}.items():
        paged = [torch.tensor(values).int().cuda() for values in ([table], [70])]
        plan = flashmla.get_mla_metadata()[0]
        out = flashmla.flash_mla_with_kvcache(
            queries.cuda()[None, None], cache[:, :, None], *paged, 512, plan
        )
        found[name] = near(out[0][0, 0], expected)
    return found


def probe_routing_without_values():
    """Where all experts are equal, the first ones win."""
    from vllm.model_executor.layers.fused_moe.moe_permute_unpermute import moe_permute
    from vllm_repro_simulator.stream import drop_values

    hidden, logits = torch.empty(3, 64).half().cuda(), torch.empty(3, 8).cuda()
    drop_values(hidden)
    drop_values(logits)
    bias = torch.tensor([0.0, 0, 0, 0, 0, 1, 0, 2]).cuda()
    experts = operators.grouped_topk(logits, 2, 1, 2, True, 1.0, bias, 1)[1]
    bounds, places = moe_permute(hidden, None, experts, 8)[2:4]
    return [experts[0].tolist(), bounds.tolist(), places.tolist()]


def probe_selective_scan():
    """With no decay and steps of one, the state is a running sum."""
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_scan_fn

    inputs, state, ones = random(1, 4, 6), torch.zeros(1, 4, 1).cuda(), torch.ones(1, 1, 6).cuda()
    out = selective_scan_fn(
        inputs.cuda(), state, torch.ones(1, 4, 6).cuda(), torch.zeros(4, 1).cuda(), ones, ones
    )
    return near(out, inputs.cumsum(2)) and near(state[..., 0], inputs.sum(2))


if __name__ == "__main__":
    probes.main(dict(globals()))
