"""Stand-in GPU hosts, seen through the real `pynvml` binding or a stand-in `amdsmi`.

    host = GpuHost("4xA30", tmp_path / "host")
    host.activate(monkeypatch)  # this process and its children; or pass `host.env` to one child

A host is a folder. `nvidia` or `amd` has one line for each device. `<uuid>/<pid>` says how much
memory a process has on it, which counts while that process lives; pid 0 is memory with no owner.
`xids-<line>` lists the Xid events of the device on that line.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, replace
from pathlib import Path

import pynvml
import pytest

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Card:
    name: str
    capability: str
    mib: int  # 0: shared with the CPU
    state: str = "ok"  # or lost, denied, mig, mismatch
    parent: int = -1  # of a MIG slice


A30 = Card("NVIDIA A30", "8.0", 24576)
H100 = Card("NVIDIA H100 80GB HBM3", "9.0", 81559)
L4 = Card("NVIDIA L4", "8.9", 23034)
SLICE = Card("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "9.0", 40448, parent=0)

HOSTS = {
    "H100": [H100],
    "8xH100": [H100] * 8,
    "4xA30": [A30] * 4,
    "RTX-PRO-6000": [Card("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0", 97887)],
    "GB10": [Card("NVIDIA GB10", "12.1", 0)],
    "mixed": [L4, H100, A30, H100],
    "lost": [H100, replace(H100, state="lost"), H100, H100],
    "denied": [replace(A30, state="denied"), A30],
    "MIG": [replace(H100, state="mig"), SLICE, SLICE],
    "one-slice": [replace(H100, state="mig"), SLICE],
    "MIG-and-2xH100": [replace(H100, state="mig"), H100, H100, SLICE, SLICE, SLICE],
    "driver-mismatch": [replace(H100, state="mismatch")],
    "8xMI300X": [Card("AMD Instinct MI300X", "gfx942", 196592)] * 8,
    "none": [],
}


class GpuHost:
    def __init__(self, name, folder):
        self.folder = Path(folder)
        self.cards = list(HOSTS[name])
        self.amd = any(card.name.startswith("AMD") for card in self.cards)
        self.uuids = [self._uuid(name, at, card) for at, card in enumerate(self.cards)]
        for device in self.uuids:
            (self.folder / device).mkdir(parents=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.locks = self.folder / "locks"
        self.library = _library()
        self._write()

    @property
    def env(self):
        """What to add to a child's environment. It also gives the host a lease folder of its own."""
        return {
            "STANDIN_GPU_HOST": str(self.folder),
            "PYTEST_VLLM_REPRO_LOCKS": str(self.locks),
            "LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", self.library.parent),
            "PYTHONPATH": _prepended("PYTHONPATH", HERE / "amd_path"),
        }

    def activate(self, monkeypatch):
        for name in ("CUDA", "HIP", "ROCR"):
            monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        # The loader read LD_LIBRARY_PATH when this process started.
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(self.library)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr("pytest_vllm_repro.hardware.nvidia._handles", {})
        monkeypatch.setattr("pytest_vllm_repro.hardware.nvidia._xids", {})
        monkeypatch.setattr("pytest_vllm_repro.hardware.amd._handles", {})
        from tests.driver_standins.amd_path import amdsmi

        monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
        return self

    def use(self, index, mib, *, pid=0, kind="compute"):
        """Puts memory on a device: a process's, or with no pid, memory that nobody is listed for."""
        _replace(self.folder / self.uuids[index] / str(pid), f"{mib} {kind}")

    def report_xid(self, index, number):
        with (self.folder / f"xids-{index + 1}").open("a") as events:
            events.write(f"{number}\n")

    def lose(self, index):
        self.cards[index] = replace(self.cards[index], state="lost")
        self._write()

    def _uuid(self, host, at, card):
        prefix = "" if self.amd else "GPU-" if card.parent < 0 else "MIG-"
        return f"{prefix}{uuid.uuid5(uuid.NAMESPACE_OID, f'{host}/{at}')}"

    def _write(self):
        lines = [
            f"{device} {card.capability} {card.mib} {card.parent} {card.state} {card.name}\n"
            for device, card in zip(self.uuids, self.cards, strict=True)
        ]
        if lines:
            _replace(self.folder / ("amd" if self.amd else "nvidia"), "".join(lines))


def _replace(path, text):
    draft = path.with_name(f".{path.name}")
    draft.write_text(text)
    draft.replace(path)


def _prepended(name, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))


def _library():
    """Compiled once for each version of the source."""
    source = HERE / "nvml.c"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"standin-nvml-{os.getuid()}-{digest}", "libnvidia-ml.so.1")
    if not library.exists():
        if not (compiler := shutil.which("cc") or shutil.which("gcc")):
            pytest.skip("needs a C compiler for the stand-in NVML")
        library.parent.mkdir(exist_ok=True)
        draft = library.with_name(str(os.getpid()))
        subprocess.run([compiler, "-shared", "-fPIC", "-O1", "-o", draft, source], check=True)
        draft.replace(library)
    return library
