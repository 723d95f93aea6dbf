"""The root cause of an engine's failure."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass(frozen=True)
class Cause:
    exception: str
    """The class name without its module, or a signal's name such as `SIGSEGV`."""
    message: str
    frames: tuple[Frame, ...] = ()
    """Outermost first."""
    process: str | None = None
    rank: int | None = None
    line: int | None = None
    """Where in the log the exception is named, counted from 1."""

    def __str__(self) -> str:
        return f"{self.exception}: {self.message}" if self.message else self.exception
