"""A kernel's arguments, and what the kernel requires of them.

A reference follows an operator's schema, so it outlives a release. It gives no values when an option that it
does not read is set, or when an argument that it reads is gone. A schema does not show how a tensor is packed
or permuted, so a reference that undoes such a layout holds only on the releases that it was written for.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..card import IllegalAccess
from ..stream import Mode
from ..tensors import Operand, on_host, operands_in

Release = tuple[int, int]
KNOWN_RELEASES = ((0, 19), (0, 36))
"""The first and the last release whose kernels the references were written for."""


def release() -> Release:
    major, minor = sys.modules["vllm"].__version_tuple__[:2]
    return major, minor


def is_among(releases: tuple[Release, Release]) -> bool:
    return releases[0] <= release() <= releases[1]


class UnknownArgument(AttributeError):
    """The reference asks for an argument that the kernel does not have."""


class NoValues(Exception):
    """The reference does not cover these options, so the kernel counts as not run."""


class _NothingToCompute(Exception):
    pass


class Arguments:
    """A call's arguments by name, as CPU tensors. A name that the kernel does not have is an error.

    Where the outputs will have no values, a reference ends as soon as it takes an argument that has none.
    """

    def __init__(
        self, given: Mapping[str, Any], defaults: Mapping[str, Any], mode: Mode, returned: Any = None
    ) -> None:
        self._given = {**defaults, **given}
        self._unread = {name for name, value in given.items() if _is_set(value, defaults.get(name))}
        self._mode = mode
        self._ends_early = mode is Mode.CHECKS
        self._returned = returned

    def __getattr__(self, name: str) -> Any:
        if name not in self._given:
            raise UnknownArgument(f"no argument named {name}")
        self._unread.discard(name)
        value = self._given[name]
        if self._ends_early and any(operand.lacks_values for operand in operands_in(value)):
            raise _NothingToCompute
        return on_host(value)

    @property
    def returned(self) -> Any:
        """What the launcher allocated."""
        return on_host(self._returned)

    def may_lack(self, names: str) -> None:
        """These arguments belong to only some releases or kernels. Elsewhere they read as None."""
        self._given = {**dict.fromkeys(names.split()), **self._given}

    def shape_of(self, name: str) -> torch.Size:
        return self._given[name].shape

    def has_values(self) -> bool:
        """A reference that asks does not end early, so that it can check its indices before it returns."""
        self._ends_early = False
        return self._mode is Mode.VALUES

    def hand_to(self, reference: Reference) -> None:
        # vLLM changes torch's default while it loads a model, and a kernel's own arithmetic must not follow.
        callers_dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)
        try:
            reference(self)
        except _NothingToCompute:
            pass
        finally:
            torch.set_default_dtype(callers_dtype)
        # An option that the reference never looked at, perhaps a new one, may have changed the values.
        if self._unread and self._mode is Mode.VALUES:
            raise NoValues(", ".join(sorted(self._unread)))

    def ignore(self, names: str) -> None:
        """For hints, which change how a kernel works but not what it computes."""
        self._unread -= set(names.split())

    def ignore_the_rest(self) -> None:
        self._unread.clear()


def _is_set(value: Any, default: Any) -> bool:
    return isinstance(value, (torch.Tensor, Operand)) or (value != default and bool(value or default))


Reference = Callable[[Arguments], None]


class Kernel(NamedTuple):
    """An entry in the table of vLLM's operators."""

    reference: Reference
    writes: str | None = None
    """The arguments that it writes to, if its schema marks too few or too many."""
    releases: tuple[Release, Release] | None = None
    """The first and the last release, if it rests on more than the schema says, as on a packed layout."""
    chooses: bool = False
    """Whether its integer results are indices, which it must give even where its inputs have no values."""
    names: str = ""
    """The names of its arguments, if its schema only numbers them."""


def checked(indices: torch.Tensor, count: int, what: str) -> torch.Tensor:
    """`indices` as int64. A kernel uses them unchecked, so one outside its table is a stray access."""
    indices = indices.long()
    stray = indices[(indices < 0) | (indices >= count)]
    if stray.numel():
        raise IllegalAccess(f"{what} {int(stray[0])} of {count}")
    return indices
