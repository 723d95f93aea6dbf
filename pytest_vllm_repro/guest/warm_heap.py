"""Keeps the garbage collector away from what a fork server has imported.

`gc.freeze` alone does not last: vLLM thaws everything after it captures graphs. Each later collection would
then copy all the shared pages, which took two fifths of a warm start on vLLM 0.36.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# In these Pythons, the collector's two links lie just before each object.
_HAS_KNOWN_LAYOUT = sys.implementation.name == "cpython" and sys.version_info < (3, 14) and not sys.abiflags
_FLAGS = 3  # The link to the previous object keeps them in its lowest bits.


class _Links(ctypes.Structure):
    _fields_ = (("next", ctypes.c_size_t), ("previous", ctypes.c_size_t))


@contextlib.contextmanager
def never_collected() -> Iterator[None]:
    """Objects made in the block stay frozen for good. Later ones freeze and thaw as usual."""
    gc.disable()  # Collections would take a fifth of the imports' time.
    before = _frozen_marker()
    try:
        yield
    finally:
        after = _frozen_marker()
        if _HAS_KNOWN_LAYOUT:
            _unlink_between(*(id(marker) - ctypes.sizeof(_Links) for marker in (before, after)))
        gc.enable()


def _frozen_marker() -> list[None]:
    """Return an object that comes after all those there are, in the collector's list of frozen ones."""
    gc.freeze()
    marker: list[None] = []
    gc.freeze()
    return marker


def _unlink_between(before: int, after: int) -> None:
    """The objects between the two become a ring of their own, which no collection reaches."""
    first, last = _Links.from_address(before).next, _Links.from_address(after).previous & ~_FLAGS
    if first == after:
        return
    links = [
        (_Links.from_address(one), _Links.from_address(other))
        for one, other in ((before, after), (last, first))
    ]
    for one, other in links:
        one.next = ctypes.addressof(other)
        other.previous = ctypes.addressof(one) | other.previous & _FLAGS
