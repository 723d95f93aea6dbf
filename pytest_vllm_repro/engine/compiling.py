"""Notices that an engine is waiting for a kernel to compile, which is neither a hang nor a slow start."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from pytest_vllm_repro.guest import procfs

LIMIT_SECONDS = 3600.0

_COMPILERS = frozenset({"ninja", "nvcc", "cicc", "ptxas", "cc1plus"})
_SAMPLE_SECONDS = 0.5


class CompileWatch:
    def __init__(self, trees: Callable[[], Iterable[Any]], kernel_cache: str | None) -> None:
        self._trees = trees
        self._kernel_cache = kernel_cache
        self._sampled_at = time.monotonic()
        self.is_compiling = False
        self.seconds = 0.0
        """How long it has compiled in all."""

    def sample(self) -> None:
        now = time.monotonic()
        if now - self._sampled_at < _SAMPLE_SECONDS:
            return
        self.is_compiling = self._finds_compiler()
        if self.is_compiling:
            self.seconds += now - self._sampled_at
        self._sampled_at = now

    def _finds_compiler(self) -> bool:
        states = ((pid, procfs.stat(pid)) for pid in procfs.pids())
        compilers = {pid for pid, now in states if now and now.comm in _COMPILERS and not now.ended}
        if not compilers:
            return False
        own = {process.pid for tree in self._trees() for process in tree.processes()}
        return bool(compilers & own) or any(map(self._fills_kernel_cache, compilers))

    def _fills_kernel_cache(self, pid: int) -> bool:
        """Engines of one build share a cache, and one waits on a lock while another compiles into it."""
        cache = self._kernel_cache
        return cache is not None and f"{cache}/".encode() in procfs.read(f"/proc/{pid}/cmdline")
