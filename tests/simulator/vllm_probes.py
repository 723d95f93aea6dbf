"""Probes of vLLM's compiled operators and of several cards. They are run like those in `probes.py`."""

import os
import tempfile

import probes
import torch
import vllm
import vllm._custom_ops as operators
from probes import close, random
from vllm.vllm_flash_attn import flash_attn_varlen_func

HEADS, KV_HEADS, WIDTH, BLOCK = 4, 2, 64, 16
SLOTS = torch.tensor([*range(48, 64), *range(16, 20)])  # in blocks 3 and 1


def cached(keys, values, slots):
    caches = torch.zeros(2, 4, BLOCK, KV_HEADS, WIDTH, dtype=keys.dtype, device="cuda")
    one = torch.ones(1, device="cuda")
    operators.reshape_and_cache_flash(keys.cuda(), values.cuda(), *caches, slots.cuda(), "auto", one, one)
    return caches


def twenty_tokens():
    """The queries of the last three, and all keys and values."""
    keys = random(20, KV_HEADS, WIDTH).half()
    return random(3, HEADS, WIDTH).half(), keys, keys.flip(0)


def plain_attention():
    by_head = [each.float().transpose(0, 1) for each in twenty_tokens()]
    seen = torch.ones(3, 20).tril(17).bool()
    return torch.nn.functional.scaled_dot_product_attention(*by_head, seen, enable_gqa=True).transpose(0, 1)


def flash_attention(table, **options):
    queries, keys, values = twenty_tokens()
    bounds, lengths, table = (torch.tensor(each).int().cuda() for each in ([0, 3], [20], [table]))
    paged = {"seqused_k": lengths, "block_table": table, "causal": True, "fa_version": 2, **options}
    out = flash_attn_varlen_func(queries.cuda(), *cached(keys, values, SLOTS), 3, bounds, 20, **paged)
    return close(out, plain_attention(), 1e-2)


def probe_paged_attention():
    return flash_attention([3, 1])


def probe_attention_past_the_cache():
    flash_attention([3, 4])


def probe_attention_with_an_unknown_option():
    flash_attention([3, 1], alibi_slopes=torch.ones(HEADS, device="cuda"))


def probe_write_past_the_cache():
    keys = random(1, KV_HEADS, WIDTH).half()
    cached(keys, keys, torch.tensor([4 * BLOCK]))


def probe_padding_is_not_written():
    keys = random(1, KV_HEADS, WIDTH).half()
    return int(cached(keys, keys, torch.tensor([-1])).count_nonzero())


def gathered_past_the_table(release):
    """One block of 16 is asked for 20 tokens."""
    vllm.__version_tuple__ = release
    cache, out = torch.ones(2, BLOCK, 576).half().cuda(), torch.zeros(20, 576).half().cuda()
    table, bounds, rows = (torch.tensor(each).int().cuda() for each in ([[1]], [0, 20], [0] * 20))
    operators.gather_and_maybe_dequant_cache(
        cache, out, table, bounds, rows, 20, "auto", torch.ones(1).cuda()
    )
    return int(out[:, 0].sum())


def probe_gather_past_the_table_without_a_guard():
    return gathered_past_the_table((0, 26, 0))


def probe_gather_past_the_table_with_a_guard():
    return gathered_past_the_table((0, 27, 0))


def probe_launcher_checks():
    operators.gptq_marlin_repack(torch.zeros(16, 60).int().cuda(), torch.empty(0).int().cuda(), 128, 60, 4)


def probe_fault_after_untrue_indices():
    operators.gptq_shuffle(torch.zeros(16, 64).int().cuda(), torch.empty(0).int().cuda(), 2)
    probes.probe_stray_store()


def probe_flashinfer_sampling():
    from flashinfer import sampling

    probabilities = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 400, device="cuda")
    drawn = [
        sampling.top_k_sampling_from_probs(probabilities, 2),
        sampling.top_p_sampling_from_probs(probabilities, 0.8),
        sampling.top_k_top_p_sampling_from_logits(probabilities.log(), 2, 0.5),
    ]
    return [each.unique().tolist() for each in drawn]


def probe_flashinfer_attention():
    import flashinfer

    queries, keys, values = twenty_tokens()
    caches = cached(keys, values, SLOTS)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(torch.empty(2**20, dtype=torch.uint8).cuda())
    pages = [torch.tensor(each).int().cuda() for each in ([0, 3], [0, 2], [3, 1], [4])]
    wrapper.plan(*pages, HEADS, KV_HEADS, WIDTH, BLOCK, causal=True)
    return close(wrapper.run(queries.cuda(), tuple(caches)), plain_attention(), 1e-2)


def probe_a_stand_in_under_torch_compile():
    from flashinfer import norm

    try:
        torch.compile(lambda x: norm.gemma_rmsnorm(x, x[0]), fullgraph=True)(torch.ones(2, 8).half().cuda())
    except torch._dynamo.exc.Unsupported:
        return "not traced"


def probe_operators_in_a_graph():
    keys = random(1, KV_HEADS, WIDTH).half().cuda()
    slots, graph = torch.tensor([0], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        caches = cached(keys, keys, slots)
    slots.fill_(2 * BLOCK + 5)
    graph.replay()
    return caches[0].abs().sum((2, 3)).nonzero().tolist()


def probe_nvfp4():
    """Whether the product is near the exact one, with swizzled scales and with plain ones."""
    if torch.cuda.get_device_capability() < (10, 0):
        return None
    left, right, scale = random(5, 256).half(), random(128, 256).half(), torch.tensor([64.0]).cuda()
    exact, (codes, scales) = left.float() @ right.float().T, operators.scaled_fp4_quant(left.cuda(), scale)
    layouts = (operators.scaled_fp4_quant(right.cuda(), scale, is_swizzled) for is_swizzled in (True, False))
    products = (
        operators.cutlass_scaled_fp4_mm(codes, weights, scales, table, scale**-2, torch.half).cpu()
        for weights, table in layouts
    )
    return [bool((product - exact).norm() < 0.16 * exact.norm()) for product in products]


def probe_nvml_memory():
    import pynvml

    pynvml.nvmlInit()
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total >> 20
    except pynvml.NVMLError_NotSupported:
        return "not supported"


def probe_collectives():
    distributed, meeting = torch.distributed, f"file://{tempfile.mkdtemp()}/ranks"
    rank = 0 if os.fork() else 1
    torch.cuda.set_device(rank)
    distributed.init_process_group("nccl", meeting, rank=rank, world_size=2)
    own = torch.tensor([1.0, 2.0], dtype=torch.bfloat16, device="cuda") * 10**rank
    total, gathered, part, theirs = own.clone(), own.new_empty(4), own.new_empty(1), own.new_empty(2)
    distributed.all_reduce(total)
    distributed.all_gather_into_tensor(gathered, own)
    distributed.reduce_scatter_tensor(part, own)
    swap = [(distributed.irecv, theirs), (distributed.isend, own)]
    for work in distributed.batch_isend_irecv([distributed.P2POp(*each, 1 - rank) for each in swap]):
        work.wait()
    distributed.broadcast(own, 1)
    replayed, graph = own.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        distributed.all_reduce(replayed)
    graph.replay()
    graph.replay()
    if rank:
        os._exit(0)
    return [each.tolist() for each in (total, gathered, part, theirs, own, replayed)]


if __name__ == "__main__":
    probes.main(dict(globals()))
