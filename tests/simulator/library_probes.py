"""What only a simulated card answers in this way: overruns, and libraries that load kernels at run time."""

import torch
import triton
import triton.language as tl
from probes import close, fetch, fill, main, random


def probe_a_short_overrun():
    fill[(2,)](torch.zeros(6, device="cuda"), 0, 7, 4)


def probe_a_read_of_the_neighbour():
    source, neighbour = torch.zeros(128, device="cuda"), torch.zeros(128, device="cuda")
    fetch[(1,)](source, (neighbour.data_ptr() - source.data_ptr()) // 4, neighbour)


def probe_a_view_may_reach_its_whole_storage():
    whole = torch.zeros(8, device="cuda")
    fill[(2,)](whole[:2], 0, 8, 4)
    return whole.tolist()


@triton.jit
def follow(table, out):
    tl.store(out, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def probe_an_address_from_a_table_may_lead_anywhere():
    target, out = torch.full([1], 7.0, device="cuda"), torch.zeros(1, device="cuda")
    follow[(1,)](torch.tensor([target.data_ptr()], device="cuda"), out)
    return out.item()


def block_fp8(rows, *shape):
    """Return FP8 values with scales that are powers of two, and the floats that they stand for."""
    values = random(*shape).to(torch.float8_e4m3fn)
    scales = random(*shape[:-2], shape[-2] // rows, shape[-1] // 128).round().exp2()
    floats = values.float() * scales.repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return (values.cuda(), scales.cuda()), floats


def double_and_zero(first, second):
    first.mul_(2)
    second.zero_()


def probe_memory_shared_between_processes():
    first, second = torch.arange(3, device="cuda"), torch.ones(2**20, device="cuda")
    other = torch.multiprocessing.get_context("spawn").Process(target=double_and_zero, args=(first, second))
    other.start()
    other.join()
    return [first.tolist(), int(second.sum())]


def probe_deep_gemm():
    from vllm.third_party import deep_gemm

    (left, a), (right, b) = block_fp8(1, 256, 512), block_fp8(128, 2, 384, 512)
    out = torch.zeros(256, 384, dtype=torch.bfloat16, device="cuda")
    arranged = deep_gemm.transform_sf_into_required_layout(right[1], 384, 512, (1, 128, 128), 2, False)
    deep_gemm.fp8_gemm_nt(left, (right[0][1], arranged[1]), out)
    plain = close(out, a @ b[1].T, 1e-2)
    groups = torch.tensor([1] * 128 + [0] * 100 + [-1] * 28, dtype=torch.int32, device="cuda")
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(left, (right[0], arranged), out.zero_(), groups)
    grouped = close(out[:228], torch.cat([a[:128] @ b[1].T, a[128:228] @ b[0].T]), 1e-2)
    try:
        deep_gemm.fp8_gemm_nt(left, (right[0][1], arranged[1]), out[:, :128])
    except RuntimeError as error:
        return [plain, grouped, "n == n_" in str(error)]


def probe_deep_gemm_without_a_reference():
    from vllm.third_party import deep_gemm

    x = torch.ones(128, 128, dtype=torch.bfloat16, device="cuda")
    deep_gemm.bf16_gemm_nt(x, x, torch.empty_like(x))


def probe_cute_dsl():
    from cutlass import Constexpr, cute

    @cute.kernel
    def number_blocks(out: cute.Tensor):
        out[cute.arch.block_idx()[0]] = cute.arch.block_idx()[0]

    @cute.jit
    def launch(out: cute.Tensor, cluster: Constexpr):
        number_blocks(out).launch(grid=(4, 1, 1), block=(32, 1, 1), cluster=(cluster, 1, 1))

    def outcome(cluster):
        try:
            described = cute.runtime.from_dlpack(out, enable_tvm_ffi=True)
            cute.compile(launch, described, cluster, options="--enable-tvm-ffi")(out)
        except RuntimeError as error:
            return "refused" if "cluster" in str(error).lower() else str(error)
        return "launched"

    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    return [outcome(2), outcome(3), out.tolist()]


if __name__ == "__main__":
    main(dict(globals()))
