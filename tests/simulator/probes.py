"""Questions that a real card and its simulation must answer alike. It needs only torch and Triton.

`python probes.py [NAME...]` prints the answers as JSON. Each probe has a process of its own, because a fault
ends a CUDA context.
"""

import json
import multiprocessing
import re
import resource
import sys

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

ERRORS = re.compile(
    "illegal memory access|assert triggered|out of memory|invalid argument|no kernel image|shared memory"
    "|cannot be accessed from Triton|same device|cannot be multiplied|misaligned address|not supported"
    "|not permitted when stream is capturing|previous error during capture|unjoined work"
)


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def close(on_card, on_host, tolerance=1e-4):
    return torch.allclose(on_card.cpu().float(), on_host.float(), rtol=tolerance, atol=tolerance)


def probe_properties():
    card = torch.cuda.get_device_properties(0)
    names = "major minor multi_processor_count max_threads_per_multi_processor shared_memory_per_block_optin"
    names += " shared_memory_per_multiprocessor L2_cache_size"
    # Drivers reserve a little more or less.
    return {name: getattr(card, name) for name in names.split()} | {"gib": round(card.total_memory / 2**30)}


def probe_torch_values():
    x = random(8, 32)
    functions = [
        lambda x: (x @ x.T).softmax(-1),
        lambda x: x.half().softmax(-1, dtype=torch.float32),
        lambda x: x.sort().indices,
        lambda x: x[x > 1].cumsum(0),
        lambda x: torch.cat([x, 2 * x]).T.contiguous(),
        lambda x: x.clone().index_fill_(1, x.argmax(1), 0.5),
        lambda x: torch.add(x, 1, out=x.new_empty(0)),
        lambda x: torch.nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
        lambda x: torch.nn.functional.rms_norm(x, [32]),
    ]
    return [close(function(x.cuda()), function(x)) for function in functions]


def probe_first_draws():
    draws = []
    for draw in (torch.rand, torch.randn):
        torch.manual_seed(0)
        draws.append([round(number, 4) for number in draw(3, device="cuda").tolist()])
    return draws


def probe_large_draw_on_any_number_of_threads():
    draws, before = [], torch.get_num_threads()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        draws.append(torch.rand(2**23 + 5, device="cuda").cpu())
    torch.set_num_threads(before)
    return torch.equal(*draws)


def probe_ties_and_nans_in_argmax():
    x = torch.tensor([[1, 3, 3], [torch.nan, 9, torch.nan]], dtype=torch.bfloat16, device="cuda")
    return [x.argmax(-1).tolist(), x.argmax(0, keepdim=True).tolist(), x[0].argmax().item()]


def probe_scaled_product():
    x, one = random(32, 32, dtype=torch.float8_e4m3fn).cuda(), torch.ones((), device="cuda")
    product = torch._scaled_mm(x, x.T, one * 2, one * 3, out_dtype=torch.float32)
    try:
        torch._scaled_mm(
            x.view(torch.float8_e5m2), x.view(torch.float8_e5m2).T, one, one, out_dtype=torch.float32
        )
    except (RuntimeError, ValueError) as error:
        return [close(product, 6 * x.cpu().float() @ x.cpu().float().T, 1e-2), ERRORS.search(str(error))[0]]


def probe_product_in_a_wider_type():
    x = random(8, 32, dtype=torch.bfloat16)
    product = torch.mm(x.cuda(), x.cuda().T, out_dtype=torch.float32)
    return product.dtype == torch.float32 and close(product, x.float() @ x.float().T, 1e-3)


def probe_seeds():
    first, again, other = (
        torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))
        for seed in (1, 1, 2)
    )
    return [first.equal(again), first.equal(other)]


def probe_mixed_devices():
    torch.ones(2, device="cuda") + torch.ones(2)


def probe_wrong_shapes():
    torch.ones(2, 3, device="cuda") @ torch.ones(2, 3, device="cuda")


def probe_index_out_of_range():
    torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")]


def probe_too_much_memory():
    torch.empty(torch.cuda.mem_get_info()[1] + 2**30, dtype=torch.uint8, device="cuda")


def probe_zeros_cost_no_host_memory():
    free = torch.cuda.mem_get_info()[0]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    cache = torch.zeros(8 * 2**30, dtype=torch.uint8, device="cuda")
    grown_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [int(cache[-1]), round((free - torch.cuda.mem_get_info()[0]) / 2**30), grown_kib < 2**20]


@triton.jit
def fill(out, offset, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offset + places, places, mask=places < count)


@triton.jit
def fetch(source, offset, out):
    tl.store(out, tl.load(source + offset))


def probe_masked_store():
    out = torch.full([6], -1, device="cuda")
    fill[(2,)](out, 0, 5, 4)
    return out.tolist()


def probe_stray_store():
    fill[(1,)](torch.zeros(4, device="cuda"), 2**38, 4, 4)


def probe_stray_load():
    fetch[(1,)](torch.zeros(4, device="cuda"), -(2**38), torch.zeros(4, device="cuda"))


def probe_fault_ends_the_context():
    try:
        probe_stray_store()
        torch.cuda.synchronize()
    except RuntimeError:
        torch.ones(1, device="cuda").item()


def probe_cpu_pointer():
    fill[(1,)](torch.zeros(4), 0, 4, 4)


def probe_bad_grid():
    fill[(1, 65536)](torch.zeros(4, device="cuda"), 0, 4, 4)


@triton.jit
def multiply(a, b, out, depth, SIZE: tl.constexpr, STEP: tl.constexpr):
    rows, steps = tl.arange(0, SIZE), tl.arange(0, STEP)
    total = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, depth, STEP):
        places = rows[:, None] * depth + start + steps[None, :]
        total += tl.dot(tl.load(a + places), tl.trans(tl.load(b + places)))
    tl.store(out + rows[:, None] * SIZE + rows[None, :], total)


def _product(size, step, stages):
    a, b = random(size, 1024, dtype=torch.float16), random(size, 1024).flip(0).half()
    out = torch.empty(size, size, device="cuda")
    multiply[(1,)](a.cuda(), b.cuda(), out, 1024, size, step, num_stages=stages, num_warps=8)
    return close(out, a.float() @ b.float().T, 1e-2)


def probe_matrix_product():
    return _product(32, 32, stages=2)


def probe_tiles_of_128_kib():
    return _product(64, 256, stages=3 if torch.cuda.get_device_capability()[0] != 9 else 2)


@triton.jit
def row_statistics(source, sums, best, counts, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    if row == 1:
        return
    places = row * WIDTH + tl.arange(0, WIDTH)
    values = libdevice.tanh(tl.load(source + places))
    tl.store(sums + places, tl.cumsum(values, 0) / tl.sum(tl.exp(values)))
    tl.store(best + row, tl.argmax(values, 0))
    remaining = row
    while remaining > 0:
        tl.atomic_add(counts + remaining % 2, -7 // remaining)
        remaining -= 1


def probe_reductions_and_control_flow():
    x = random(4, 16)
    sums, best, counts = torch.zeros(4, 16).cuda(), torch.zeros(4).int().cuda(), torch.zeros(2).int().cuda()
    row_statistics[(4,)](x.cuda(), sums, best, counts, 16)
    ran = torch.tensor([1, 0, 1, 1])
    expected = x.tanh().cumsum(1) / x.tanh().exp().sum(1, keepdim=True) * ran[:, None]
    return [close(sums, expected), close(best, x.argmax(1) * ran), counts.tolist()]


@triton.jit(noinline=True)
def total_and_sign(source, offset, scale):
    total = tl.sum(tl.load(source + offset + tl.arange(0, 4))) * scale
    return total, total < 0


@triton.jit
def call_twice(source, offset, out):
    first, is_negative = total_and_sign(source, offset, -0.5)
    second, _ = total_and_sign(source, offset + 4, first)
    tl.store(out + is_negative.to(tl.int32), second)


def probe_calls():
    out = torch.zeros(2, device="cuda")
    call_twice[(1,)](torch.arange(12.0).cuda(), 2, out)
    return out.tolist()


def probe_stray_load_in_a_call():
    call_twice[(1,)](torch.arange(12.0).cuda(), 2**38, torch.zeros(2, device="cuda"))


@triton.jit
def add_next_row(rows, out, arrived):
    program, programs, places = tl.program_id(0), tl.num_programs(0), tl.arange(0, 2)
    own = places + program * 10
    tl.store(rows + program * 2 + places, own)
    tl.debug_barrier()
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < programs:
        pass
    tl.store(out + program * 2 + places, own + tl.load(rows + (program + 1) % programs * 2 + places))


def probe_grid_barrier():
    rows, out, arrived = torch.zeros(3, 6, dtype=torch.int32, device="cuda")
    add_next_row[(3,)](rows, out, arrived)
    return out.tolist()


@triton.jit
def convert(source, narrow, wide, COUNT: tl.constexpr):
    places = tl.arange(0, COUNT)
    tl.store(narrow + places, tl.load(source + places).to(narrow.dtype.element_ty))
    tl.debug_barrier()
    tl.store(wide + places, tl.load(narrow + places).to(tl.float32))


def probe_narrow_floats():
    x = (random(1024) * torch.logspace(-9, 2, 1024)).clamp(-440, 440)
    agree = []
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    for dtype in [torch.float16, torch.bfloat16, *[torch.float8_e4m3fn, torch.float8_e5m2] * has_fp8]:
        narrow, wide = torch.empty(1024, dtype=dtype, device="cuda"), torch.empty(1024, device="cuda")
        convert[(1,)](x.cuda(), narrow, wide, 1024)
        agree += [close(narrow, x.to(dtype), 0), close(wide, x.to(dtype), 0)]
    return all(agree)


@triton.jit
def transpose_corner(source, out):
    tile = tl.make_tensor_descriptor(source, [20, 16], [16, 1], [16, 16]).load([16, 0])
    tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16]).store([0, 0], tile.T)


def probe_tensor_descriptors():
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.uint8, device="cuda"))
    x, out = random(20, 16), torch.ones(16, 16, device="cuda")
    transpose_corner[(1,)](x.cuda(), out)
    return close(out, torch.cat([x[16:], torch.zeros(12, 16)]).T)


@triton.jit
def copy_corner(source, out):
    out.store([0, 0], source.load([16, 0]) + 1)


def probe_tensor_descriptors_as_arguments():
    x, out = random(20, 16), torch.zeros(16, 16, device="cuda")
    copy_corner[(1,)](*(TensorDescriptor.from_tensor(tensor, [16, 16]) for tensor in (x.cuda(), out)))
    return close(out, torch.cat([x[16:], torch.zeros(12, 16)]) + 1)


@triton.jit
def in_assembly(source, halves, words):
    places = tl.arange(0, 256)
    text: tl.constexpr = "{ .reg .f32 t; ex2.approx.f32 t, $1; fma.rn.f32 $0, t, 0f40000000, $1; }"
    values = tl.inline_asm_elementwise(text, "=f,f", [tl.load(source + places)], tl.float32, True, 1)
    pairs: tl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;"
    tl.store(halves + places, tl.inline_asm_elementwise(pairs, "=r,r,r", [values], tl.float16, True, 2))
    swap: tl.constexpr = "prmt.b32 $0, $1, 0x7f, 0x4301; // Bytes 1, 0 and 3, then the constant."
    tl.store(
        words + places, tl.inline_asm_elementwise(swap, "=r,r", [places + 0x11223300], tl.int32, True, 1)
    )


def probe_inline_assembly():
    x, halves, words = random(256), torch.empty(256).half().cuda(), torch.empty(256).int().cuda()
    in_assembly[(1,)](x.cuda(), halves, words)
    return [close(halves, x.exp2() * 2 + x, 2e-3), f"{words[5].item():08x}"]


@triton.jit
def multiply_by_fp4(left, packed, scales, out):
    rows, depth, pairs = tl.arange(0, 128), tl.arange(0, 64), tl.arange(0, 32)
    a = tl.load(left + rows[:, None] * 64 + depth[None, :])
    b = tl.load(packed + rows[None, :] * 32 + pairs[:, None])
    b_scales = tl.load(scales + rows[:, None] * 2 + tl.arange(0, 2)[None, :])
    tl.store(out + rows[:, None] * 128 + rows[None, :], tl.dot_scaled(a, None, "bf16", b, b_scales, "e2m1"))


def probe_block_scaled_product():
    left, out = random(128, 64, dtype=torch.bfloat16), torch.empty(128, 128, device="cuda")
    codes, exponents = (random(128, 64) * 99).long() % 16, random(128, 2).round()
    packed, scales = (codes[:, ::2] | codes[:, 1::2] << 4).byte(), (exponents + 127).byte()
    multiply_by_fp4[(1,)](left.cuda(), packed.cuda(), scales.cuda(), out)
    right = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    return close(out, left.float() @ (right * exponents.exp2().repeat_interleave(32, 1)).T, 1e-3)


@triton.jit
def draw(out):
    tl.store(out + tl.arange(0, 4), tl.randint(0, tl.arange(0, 4)))


def probe_philox():
    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    draw[(1,)](out)
    return f"{out[0].item() % 2**32:08x}"


def _answer(name, pipe):
    try:
        answer = globals()[name]()
        torch.cuda.synchronize()
    except Exception as error:
        known = ERRORS.search(str(error))
        answer = known[0] if known else repr(error)
    pipe.send(answer)


def main(probes):
    answers = {}
    for name in sys.argv[1:] or [name[6:] for name in probes if name.startswith("probe_")]:
        globals()[name] = probes[f"probe_{name}"]
        ours, theirs = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(target=_answer, args=(name, theirs))
        child.start()
        child.join()
        answers[name] = ours.recv() if ours.poll() else f"died with {child.exitcode}"
    print(json.dumps(answers))


if __name__ == "__main__":
    main(dict(globals()))
