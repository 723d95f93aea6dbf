"""Launches that the driver must refuse or accept. Each answer is CUDA's name for the result."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch
from probes import main
from triton.backends.nvidia.compiler import get_ptxas

PTX = """
.version 8.7
.target sm_75
.address_size 64
.visible .entry plain() { ret; }
.visible .entry bounded() .maxntid 128, 1, 1 { ret; }
.visible .entry with_40_kib() {
    .shared .align 4 .b8 own[40960];
    .reg .b32 place;
    mov.u32 place, own;
    st.volatile.shared.u32 [place], place;
    ret;
}
"""
COOPERATIVE, CLUSTER, MOST_DYNAMIC_BYTES = 2, 4, 8
driver = ctypes.CDLL("libcuda.so.1")


class Config(ctypes.Structure):
    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


def named(code):
    names = {
        0: "ok",
        1: "invalid value",
        200: "invalid image",
        500: "not found",
        720: "too large",
        912: "cluster",
    }
    return names.get(code, code)


def load():
    torch.ones(1, device="cuda")
    architecture = int("{}{}".format(*torch.cuda.get_device_capability()))
    module = ctypes.c_void_p()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.ptx").write_text(PTX)
        command = [get_ptxas(architecture).path, f"-arch=sm_{architecture}", "a.ptx", "-o", "a.cubin"]
        subprocess.run(command, cwd=folder, check=True)
        assert not driver.cuModuleLoad(ctypes.byref(module), f"{folder}/a.cubin".encode())
    return module


def kernel(module, name):
    function = ctypes.c_void_p()
    assert not driver.cuModuleGetFunction(ctypes.byref(function), module, name.encode())
    return function


def launch(function, blocks=1, threads=32, shared=0, attribute=()):
    kind, *values = attribute or (0,)
    attributes = (ctypes.c_uint * 18)(kind, 0, *values)
    config = Config(
        (blocks, 1, 1, threads, 1, 1, shared), None, ctypes.addressof(attributes), bool(attribute)
    )
    return named(driver.cuLaunchKernelEx(ctypes.byref(config), function, None, None))


def probe_launch_bounds():
    bounded = kernel(load(), "bounded")
    return [launch(bounded, threads=count) for count in (128, 1024)]


def probe_static_and_dynamic_shared_memory():
    function = kernel(load(), "with_40_kib")
    most = torch.cuda.get_device_properties(0).shared_memory_per_block_optin - 40960
    answers = [launch(function, shared=size) for size in (8192, 8193)]
    answers += [
        named(driver.cuFuncSetAttribute(function, MOST_DYNAMIC_BYTES, size)) for size in (most + 1, most)
    ]
    return [*answers, launch(function, shared=most)]


def probe_clusters():
    plain = kernel(load(), "plain")
    return [
        launch(plain, blocks, attribute=(CLUSTER, size, 1, 1)) for blocks, size in ((4, 2), (3, 2), (32, 32))
    ]


def probe_cooperative_launches():
    plain = kernel(load(), "plain")
    return [launch(plain, blocks, attribute=(COOPERATIVE, 1)) for blocks in (8, 10**6)]


def probe_what_is_no_kernel():
    module, other = load(), ctypes.c_void_p()
    missing = driver.cuModuleGetFunction(ctypes.byref(other), module, b"missing")
    return [named(missing), named(driver.cuModuleLoadData(ctypes.byref(other), b"no code at all"))]


def probe_tensor_maps():
    base, room = torch.ones(2**16, device="cuda"), torch.empty(128, dtype=torch.uint8)

    def encode(offset=0, stride=256, box=64, swizzle=0):
        pointers = map(ctypes.c_void_p, (room.data_ptr(), base.data_ptr() + offset))
        wide, narrow = ctypes.c_uint64 * 2, ctypes.c_uint * 2
        sizes = wide(256, 64), wide(stride), narrow(box, 8), narrow(1, 1)
        return named(
            driver.cuTensorMapEncodeTiled(next(pointers), 0, 2, next(pointers), *sizes, 0, swizzle, 0, 0)
        )

    return [
        encode(),
        encode(offset=8),
        encode(stride=14),
        encode(box=999),
        encode(swizzle=1),
        encode(swizzle=2),
    ]


if __name__ == "__main__":
    main(dict(globals()))
