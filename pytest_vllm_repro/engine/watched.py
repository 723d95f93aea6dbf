"""What a watch needs to know of an engine. The plugin and `repro.sh` each supply these in their own way.

`repro.sh` runs the watches from a copy, so at run time they import only Python and modules like this one.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from pytest_vllm_repro.logs.cause import Cause

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit


class DeathSigns(Protocol):
    model: str
    """The name by which requests ask for its model."""
    last_words: re.Pattern[bytes]
    """What its log says when it is dying."""

    def is_vital(self, child: Exit) -> bool:
        """Return whether the end of this descendant is the program's death."""


class Processes(Protocol):
    """The part of a `ProcessTree` that is watched."""

    @property
    def supervisor_lost(self) -> bool: ...
    def exits(self) -> Sequence[Exit]: ...
    def processes(self) -> Sequence[Any]: ...
    def frozen(self) -> Sequence[str]: ...
    def stacks(self, *others: Any) -> str: ...
    def stop(self) -> None: ...


class CommandLine(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def args(self) -> Sequence[str]: ...


class Started(Protocol):
    """The part of a launcher's `Running` that is watched."""

    @property
    def command(self) -> CommandLine: ...
    @property
    def tree(self) -> Processes: ...
    @property
    def log(self) -> Path: ...
    @property
    def environment(self) -> Mapping[str, str]: ...
    @property
    def progress(self) -> Callable[[str], None]: ...


class Workers(Protocol):
    """The part of a `Cluster` that is watched."""

    nodes: int

    def trees(self) -> Sequence[Processes]: ...
    def lost_node(self) -> str | None: ...
    def trouble(self) -> str | None: ...
    def lost_worker_since(self, moment: float) -> bool: ...
    def killed_worker(self) -> str | None: ...
    def worker_cause(self) -> Cause | None: ...
