"""What a shell knows at one point of a script.

Where a condition cannot be decided, both branches are followed, and whatever differs afterwards is unknown.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from tree_sitter import Node

from pytest_vllm_repro.qualify.deployment.shell.syntax import ShellScript
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, is_wholly_unknown, unknown

Value = str | tuple[str, ...] | None
"""A tuple is an array, and None a variable that the script has unset."""
T = TypeVar("T")


def items_of(value: Value) -> tuple[str, ...]:
    return () if value is None else (value,) if isinstance(value, str) else value


class Variable(NamedTuple):
    value: Value
    is_exported: bool | str = False
    """An unknown value where only some branches export it."""


Variables = Mapping[str, Variable]


@dataclass(frozen=True)
class State:
    variables: Variables
    arguments: tuple[str, ...] | None
    """None for the file that the user gave, whose arguments nobody has stated."""
    workdir: str
    files: Mapping[str, str]
    """What the script has written, by absolute path."""
    functions: Mapping[str, tuple[ShellScript, Node]] = field(default_factory=dict)
    hidden: tuple[Mapping[str, Variable | None], ...] = ()
    """For each running function, the variables that its local ones hide."""
    exports_all: bool = False
    output: str = ""
    """Standard output, for `$(...)`."""
    doubt: str = ""
    """A construct that may have changed any variable. No server can be read after it."""
    assumed_unset: frozenset[str] = frozenset()
    skipped: frozenset[str] = frozenset()
    """The commands that were passed over."""

    def assign(self, name: str, value: Value, *, export: bool | None = None) -> "State":
        """Assign a variable. With `export` None, it stays as exported as it was."""
        was_exported = name in self.variables and self.variables[name].is_exported
        is_exported = (self.exports_all or was_exported) if export is None else export
        return replace(self, variables={**self.variables, name: Variable(value, is_exported)})

    def restore(self, earlier: Mapping[str, Variable | None]) -> "State":
        """Put back what some variables were. None stands for one that did not exist."""
        variables = {**self.variables, **earlier}
        return replace(self, variables={name: kept for name, kept in variables.items() if kept is not None})

    def make_local(self, name: str) -> "State":
        return replace(self, hidden=(*self.hidden[:-1], {name: self.variables.get(name), **self.hidden[-1]}))

    def entering_function(self, arguments: Iterable[str]) -> "State":
        return replace(self, arguments=tuple(arguments), hidden=(*self.hidden, {}))

    def leaving_function(self, caller: "State") -> "State":
        return replace(self.restore(self.hidden[-1]), arguments=caller.arguments, hidden=caller.hidden)

    def after_subshell(self, inner: "State") -> "State":
        return replace(
            self,
            files=inner.files,
            output=inner.output,
            assumed_unset=inner.assumed_unset,
            skipped=inner.skipped,
        )

    def printing(self, text: str) -> "State":
        return self if is_unknown(self.output) else replace(self, output=self.output + text)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that the script gives its commands."""
        return {
            name: value if is_exported is True else is_exported
            for name, (value, is_exported) in self.variables.items()
            if is_exported and isinstance(value, str)
        }


class Ends(NamedTuple):
    """The states in which a statement can succeed and fail. None is an end that it cannot come to."""

    success: State | None = None
    failure: State | None = None


def ending(state: State, succeeds: bool | None) -> Ends:
    return Ends(None if succeeds is False else state, None if succeeds else state)


def merge(one: State, other: State, where: str) -> State:
    """Return what holds after either state. `where` names the condition that parted them."""

    def either(first: T, second: T, what: str) -> T | str:
        if first == second:
            return first
        # An unknown value stays as it is, so that a loop comes to rest.
        marks = (value for value in (first, second) if isinstance(value, str) and is_wholly_unknown(value))
        return next(marks, None) or unknown(f"a condition on {where} sets {what}")

    def variable(first: Variable | None, second: Variable | None, name: str) -> Variable:
        if first is second and first:
            return first
        absent = Variable(unknown(f"a condition on {where} sets {name}"))
        first, second = first or absent, second or absent
        return Variable(
            either(first.value, second.value, name), either(first.is_exported, second.is_exported, name)
        )

    def differing(first: Mapping[str, Variable | None], second: Mapping[str, Variable | None]) -> Variables:
        names = {name for name, _ in first.items() ^ second.items()}
        return {
            name: Variable(why := unknown(f"a condition on {where} makes {name} local"), why)
            for name in names
        }

    frames = zip(one.hidden, other.hidden, strict=True)
    hidden = tuple({**first, **differing(first, second)} for first, second in frames)
    files = {**one.files, **other.files}
    for path in files:
        if one.files.get(path) != other.files.get(path):
            files[path] = unknown(f"a condition on {where} writes it")
    arguments = either(one.arguments, other.arguments, "the arguments")
    is_alike = (one.functions, one.exports_all) == (other.functions, other.exports_all)
    doubt = "" if is_alike else f"a condition on {where} defines a function or changes `set -a`"
    return State(
        {
            name: variable(one.variables.get(name), other.variables.get(name), name)
            for name in {**one.variables, **other.variables}
        },
        (arguments,) if isinstance(arguments, str) else arguments,
        either(one.workdir, other.workdir, "the working directory"),
        files,
        one.functions,
        hidden,
        one.exports_all,
        either(one.output, other.output, "a command's output"),
        one.doubt or other.doubt or doubt,
        one.assumed_unset | other.assumed_unset,
        one.skipped | other.skipped,
    )
