"""Reads Triton's IR, which has one operation to a line and nests regions in braces."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

_STRING = r'"(?:[^"\\]|\\.)*"'
_LOCATION = re.compile(rf" loc\((?:{_STRING}|[^()\"]|\((?:{_STRING}|[^()\"]|\([^()]*\))*\))*\)")
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.^]+)"?(.*)')
_TYPE = re.compile(
    r"(?:tensor<((?:\d+x)*))?(?<![%#@])(?:(?<=x)|(?<![\w.]))(!tt\.ptr<\w+|bf16|[if]\d\w*|index)"
)
ENDS_REGION = ("scf.yield", "scf.condition", "tt.reduce.return", "tt.scan.return")
NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")


@dataclass(frozen=True)
class Type:
    element: str
    """`i32`, `bf16`, or `*f32` for a pointer."""
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Operation:
    name: str
    text: str
    """What follows the name on its first line."""
    results: list[str]
    regions: list[list[Operation]] = field(default_factory=list)

    @property
    def operands(self) -> list[str]:
        return NAME.findall(re.sub(_STRING, "", self.text))

    @property
    def types(self) -> list[Type]:
        """Those that the line names, in order. A result's comes last."""
        return [
            Type(
                element.replace("!tt.ptr<", "*").replace("index", "i64"),
                tuple(map(int, shape.split("x")[:-1])),
            )
            for shape, element in _TYPE.findall(re.sub(_STRING, "", self.text))
        ]

    @property
    def keyword(self) -> str:
        """A comparison's predicate, an axis of the grid, or what an atomic does."""
        return self.text.split()[0].rstrip(",")

    @property
    def symbol(self) -> str:
        """The function that it defines or calls."""
        return str(re.findall(rf"@({_STRING}|[^(]+)", self.text)[0])

    @property
    def signature(self) -> Operation:
        """A function's parameters, as the operands and types of an operation."""
        return Operation("", re.sub(r"\{[^{}]*\}", "", self.text.replace(self.symbol, "")), [])

    @property
    def parameter_types(self) -> list[str]:
        """A function's, as far as `i32`, `!tt.ptr` or `!tt.tensordesc`."""
        return re.findall(rf"{NAME.pattern}: (!?[\w.]+)", self.signature.text)

    @property
    def address_and_mask(self) -> list[str]:
        """The operands that say which memory a load or a store touches, or an assertion's condition."""
        mask = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}.get(self.name)
        return self.operands[:1] + (self.operands[mask : mask + 1] if mask else [])

    def walk(self) -> Iterator[Operation]:
        yield self
        for region in self.regions:
            for operation in region:
                yield from operation.walk()

    def number(self, attribute: str) -> int:
        return int(re.findall(rf"\b{attribute} = (-?\d+)", self.text)[0])

    @property
    def strings(self) -> list[str]:
        return [quoted[1:-1] for quoted in re.findall(_STRING, self.text)]


def functions(ir: str) -> list[Operation]:
    """The kernel, and then the functions that were not inlined into it."""
    lines = (_LOCATION.sub("", line).strip() for line in ir.splitlines() if not line.startswith("#"))
    [module], _ = _region(filter(None, lines))
    return sorted(module.regions[0], key=lambda function: not function.text.startswith(" public"))


def _region(lines: Iterator[str]) -> tuple[list[Operation], str]:
    """The operations up to the closing brace, and that brace's line."""
    operations: list[Operation] = []
    for line in lines:
        if line.startswith("}"):
            return operations, line
        [(results, name, text)] = _OPERATION.findall(line)
        operation = Operation(name, text, list(_result_names(results)))
        while line.endswith("{"):
            region, line = _region(lines)
            operation.regions.append(region)
        operations.append(operation)
    return operations, ""


def _result_names(text: str) -> Iterator[str]:
    """`%pair:2` defines `%pair#0` and `%pair#1`."""
    for definition in filter(None, text.split(", ")):
        name, _, count = definition.partition(":")
        yield from (f"{name}#{index}" for index in range(int(count))) if count else [name]
