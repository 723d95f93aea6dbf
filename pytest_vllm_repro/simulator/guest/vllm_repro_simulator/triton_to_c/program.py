"""The C function under construction. A tile is an array in row-major order, or a view of one."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .elements import held_type
from .parse import Type


@dataclass(frozen=True)
class Value:
    type: Type
    at: Callable[[str], str]
    """C for the element at a flat index."""

    @property
    def scalar(self) -> str:
        return self.at("0")


# What stands for a value that is left out, where a kernel runs only for its checks.
ABSENT = Value(Type("i1"), lambda index: "absent")


class CProgram:
    def __init__(self, earlier_checks: int, *, tiles_on_stack: bool) -> None:
        self._storage = "" if tiles_on_stack else "static "  # Tiles are too large for a thread's stack.
        self.declarations: list[str] = []
        self.address_checks = earlier_checks
        self.owners: Sequence[int] = ()
        """The parameters that the pointer of the current access comes from, if they are known."""
        self._statements: list[str] = []
        self._loop: list[str] = []
        self._loop_size = 0
        self._numbers = itertools.count()

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def variable(self, of: Type) -> Value:
        name = self.name("v")
        if of.size == 1:
            self.declarations.append(f"{held_type(of.element)} {name};")
            return Value(of, lambda index: name)
        self.declarations.append(f"{self._storage}{held_type(of.element)} {name}[{of.size}];")
        return Value(of, lambda index: f"{name}[{index}]")

    def computed(self, of: Type, element: str, before: str = "") -> Value:
        """A new value whose element `i` is `element`. Neighbours of one size share a loop."""
        value = self.variable(of)
        statement = f"{before}{value.at('i')} = {element};"
        if of.size == 1:
            # It cannot depend on the open loop, so it goes ahead of it.
            self._statements.append(f"{{ const uint32_t i = 0; {statement} }}")
        else:
            if of.size != self._loop_size:
                self.close_loop()
            self._loop_size = of.size
            self._loop.append(statement)
        return value

    def close_loop(self) -> None:
        if self._loop:
            self._statements += [loop("i", self._loop_size) + " {", *self._loop, "}"]
            self._loop = []

    def emit(self, statement: str) -> None:
        self.close_loop()
        self._statements.append(statement)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.emit(f"{head} {{")
        yield
        self.emit("}")

    def copy(self, value: Value) -> Value:
        return value if value is ABSENT else self.computed(value.type, value.at("i"))

    def assign(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """All at once: a source may be a view of another target."""
        changed = [
            (target, self.copy(source))
            for target, source in zip(targets, sources)
            if target is not source and target is not ABSENT and source is not ABSENT
        ]
        for target, source in changed:
            self.emit(f"{loop('i', target.type.size)} {target.at('i')} = {source.at('i')};")

    def check(self, address: str, size: int) -> str:
        self.address_checks += 1
        known = f"known[{self.address_checks - 1}]"
        owned = " || ".join(f"is_within({address}, &{known}, {place})" for place in self.owners)
        return f"CHECK({address}, {size}, {known}, {owned or 1});"

    def body(self) -> str:
        self.close_loop()
        return "\n".join([*self.declarations, *self._statements])


def loop(index: str, count: int) -> str:
    return f"for (uint32_t {index} = 0; {index} < {count}; {index}++)"
