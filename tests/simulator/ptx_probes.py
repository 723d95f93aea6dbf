"""Kernels that reach the card as PTX through the driver, with no library that the simulator knows."""

import ctypes

import torch
import triton
import triton.language as tl
from launch_probes import CLUSTER, Config, driver, kernel
from probes import close, main, random

HEAD = """
.version 8.0
.target sm_90
.address_size 64
.const .align 4 .b32 table[3] = {7, -2, 0x30};
.visible .entry probe(.param .u64 given) {
    .reg .b64 %out, %own, %rd<4>;
    .reg .b32 %thread, %block, %r<8>;
    .reg .b16 %h<2>;
    .reg .pred %p<2>;
    .shared .align 8 .b8 room[256];
    ld.param.u64 %out, [given];
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %r0, %block, 32, %thread;
    mad.wide.u32 %own, %r0, 4, %out;
"""


def launch(code, name, tensors, blocks=1, threads=32, shared=0, cluster=0):
    module = ctypes.c_void_p()
    assert not driver.cuModuleLoadData(ctypes.byref(module), code)
    addresses = [ctypes.c_void_p(address) for address in (*(tensor.data_ptr() for tensor in tensors), 0, 0)]
    attributes = (ctypes.c_uint * 18)(CLUSTER, 0, cluster, 1, 1)
    stream = torch.cuda.current_stream().cuda_stream
    config = Config(
        (blocks, 1, 1, threads, 1, 1, shared), stream, ctypes.addressof(attributes), bool(cluster)
    )
    parameters = (ctypes.c_void_p * len(addresses))(*map(ctypes.addressof, addresses))
    driver.cuLaunchKernelEx(ctypes.byref(config), kernel(module, name), parameters, None)


def run(body, blocks=1, out=None, **options):
    """Each thread stores what `body` leaves in %r1."""
    out = torch.zeros(blocks, 32, dtype=torch.int32, device="cuda") if out is None else out
    launch(f"{HEAD}{body} st.global.u32 [%own], %r1; ret;\n}}".encode(), "probe", [out], blocks, **options)
    return out


@triton.jit
def softmax_of_product(left, right, out):
    rows, depth = tl.arange(0, 32), tl.arange(0, 16)
    sums = tl.zeros((32, 32), tl.float32)
    for first in range(0, 64, 16):
        a = tl.load(left + rows[:, None] * 64 + first + depth[None, :])
        sums += tl.dot(a, tl.load(right + (first + depth[:, None]) * 32 + rows[None, :]))
    weights = tl.exp(sums / 8 - tl.max(sums / 8, 1)[:, None])
    tl.store(out + rows[:, None] * 32 + rows[None, :], weights / tl.sum(weights, 1)[:, None])


def probe_tensor_cores_and_shuffles():
    """A compiler chose the layouts of its matrix loads, products and reductions."""
    answers = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        left, right, out = (
            random(32, 64, dtype=dtype),
            random(64, 32, dtype=dtype).flip(0),
            torch.zeros(32, 32),
        )
        tensors = [tensor.cuda() for tensor in (left, right, out)]
        compiled = softmax_of_product.warmup(*tensors, grid=(1,))
        launch(compiled.asm["cubin"], compiled.name, tensors, threads=128, shared=compiled.metadata.shared)
        answers.append(close(tensors[2], (left.float() @ right.float() / 8).softmax(1), 2e-3))
    return answers


def probe_arithmetic():
    bodies = {
        "signed field": "bfe.s32 %r1, 0x0f80, 4, 8;",
        "high half": "mul.hi.s32 %r1, -3, 0x40000000;",
        "signed shift": "shr.s32 %r1, -16, 40;",
        "saturated": "cvt.rni.s32.f32 %r1, 0f5f000000;",
        "rounded down": "add.rm.f32 %r2, 0f4b000000, 0f3f400000; cvt.rzi.s32.f32 %r1, %r2;",
        "pair of FP8": "cvt.rn.satfinite.e4m3x2.f32 %h0, 0f447a0000, 0f3f800000; cvt.u32.u16 %r1, %h0;",
        "hidden register": "mov.u32 %r1, 1; { .reg .b32 %r<2>; mov.u32 %r1, 2; }",
        "wide constant": "add.f64 %rd1, 0d3ff0000000000000, 1.5; cvt.rpi.s32.f64 %r1, %rd1;",
        "constant": "ld.const.s32 %r1, [table+4];",
        "ballot": "setp.lt.u32 %p0, %thread, 3; vote.sync.ballot.b32 %r1, %p0, -1;",
        "sum of lanes": "redux.sync.add.u32 %r1, %thread, -1;",
        "past the last lane": "shfl.sync.down.b32 %r1, %thread, 1, 31, -1;",
    }
    return {name: int(run(body)[0, 31]) for name, body in bodies.items()}


def probe_blocks_wait_for_each_other():
    body = """
        atom.global.add.u32 %r2, [%out+384], 1;
    again:
        ld.acquire.gpu.global.u32 %r1, [%out+384];
        setp.lt.u32 %p0, %r1, 96;
        @%p0 bra again;
    """
    return run(body, 3, torch.zeros(4, 32, dtype=torch.int32, device="cuda"))[:, 0].tolist()


def probe_a_cluster_shares_its_memory():
    body = """
        mov.u32 %r2, room;
        st.shared.u32 [%r2], %block;
        barrier.cluster.arrive; barrier.cluster.wait;
        mov.u32 %r3, %cluster_ctarank;
        xor.b32 %r3, %r3, 1;
        mapa.shared::cluster.u32 %r4, %r2, %r3;
        ld.shared::cluster.u32 %r1, [%r4];
        barrier.cluster.arrive; barrier.cluster.wait;
    """
    return run(body, 4, cluster=2)[:, 0].tolist()


def probe_a_bulk_copy_completes_its_barrier():
    body = """
        mov.u32 %r2, room;
        setp.eq.u32 %p0, %thread, 31;
        @%p0 mbarrier.init.shared.b64 [%r2+128], 1;
        bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r2+128], 16;
        @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
            [%r2], [%out+128], 16, [%r2+128];
        { again: mbarrier.try_wait.parity.shared.b64 %p1, [%r2+128], 0; @!%p1 bra again; }
        ld.shared.u32 %r1, [%r2+12];
    """
    return int(run(body, out=torch.arange(64, dtype=torch.int32, device="cuda"))[0])


def probe_a_replay_runs_it():
    out, graph = torch.zeros(32, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run("ld.global.u32 %r1, [%own]; add.u32 %r1, %r1, 5;", out=out)
    graph.replay()
    graph.replay()
    return int(out[0])


def probe_lanes_move_in_step():
    body = """
        mov.u32 %r2, room;
        mad.lo.u32 %r2, %thread, 4, %r2;
        st.volatile.shared.u32 [%r2], 0;
        bar.sync 0;
        ld.volatile.shared.u32 %r1, [%r2];
        add.u32 %r1, %r1, 1;
        st.volatile.shared.u32 [%r2+4], %r1;
    """
    return run(body).unique().tolist()


def probe_a_stray_load():
    run("ld.volatile.global.u32 %r1, [%own+2000000000];")


def probe_an_instruction_that_is_not_translated():
    run("fns.b32 %r1, %thread, 0, 1;")


if __name__ == "__main__":
    main(dict(globals()))
