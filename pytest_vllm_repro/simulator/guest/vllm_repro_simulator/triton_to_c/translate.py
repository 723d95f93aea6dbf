"""Walks a kernel's operations, and turns its control flow and its reductions into C."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from . import assembly, elements, grids, tiles
from .flow import Flow
from .parse import ENDS_REGION, NAME, Operation, Type
from .program import ABSENT, CProgram, Value, loop

# With one program at a time, there is nobody to wait for.
_NO_EFFECT = re.compile(r"\w+\.(local_)?barrier|llvm\.intr\.assume|tt\.print")
_STEERS = re.compile(r"s?cf\..*|tt\.(call|return)")
# How many addresses one launch checks at most, where that is all it does. Those that come from a table in
# memory can be wrong anywhere, while those that are computed go wrong at the end.
_BUDGET_WITH_TABLES, _BUDGET = 2**19, 2**15
_HEAD = "static int {}(void **parameters, const uint32_t *id, const uint32_t *grid, Reachable *reachable)"
_SOURCE = """\
#include "host_kernel.h"
static Range known[{checks} + 1];
{functions}
{run_programs}
{run_grid}"""


def translate(functions: Sequence[Operation]) -> str:
    """Return C that defines `run_grid`. Raise NotImplementedError for an operation that is not known."""
    if any(map(_waits, functions)):
        return "static void give_way(void);\n" + _source(functions, _Translator, grids.TAKING_TURNS)
    return _source(functions, _Translator, grids.ONE_BY_ONE)


def translate_checks(functions: Sequence[Operation], without_values: Collection[int]) -> str | None:
    """Return C for a `run_grid` that only checks addresses, or None if that would need the missing values."""
    if (kept := Flow(functions).for_checks(without_values)) is None:
        return None
    needed, checks = kept
    loads = (inner for function in functions for inner in function.walk() if inner.name == "tt.load")
    budget = _BUDGET_WITH_TABLES if any(id(load) in needed for load in loads) else _BUDGET
    translator = functools.partial(_Checker, needed=needed, checks=checks)
    return f"#define BUDGET {budget}\n" + _source(functions, translator, grids.SAMPLED)


def _source(functions: Sequence[Operation], translator: Callable[..., _Translator], run_programs: str) -> str:
    names = {function.symbol: f"f{place}" for place, function in enumerate(functions)}
    parts, checks = [f"{_HEAD.format(name)};" for name in names.values()], 0
    owners = Flow(functions).owners
    for function in functions:
        may_give_way = run_programs is grids.TAKING_TURNS and (
            _waits(function) or _holds(function, "tt.call")
        )
        program = CProgram(checks, tiles_on_stack=may_give_way)
        translator(program, names, owners).function(function)
        parts.append(f"{_HEAD.format(names[function.symbol])} {{\n{program.body()}\n}}")
        checks = program.address_checks
    addresses = "".join(f"slots + {place}, " for place in range(len(functions[0].parameter_types)))
    run_grid = grids.START.format(addresses=addresses)
    return _SOURCE.format(
        functions="\n".join(parts), checks=checks, run_programs=run_programs, run_grid=run_grid
    )


def _holds(operation: Operation, prefix: str) -> bool:
    return any(inner.name.startswith(prefix) for inner in operation.walk())


def _spins(loop: Operation) -> bool:
    """A loop whose condition is an atomic goes on until another program has done something."""
    return loop.name == "scf.while" and any(_holds(inner, "tt.atomic") for inner in loop.regions[0])


def _waits(function: Operation) -> bool:
    return any(map(_spins, function.walk()))


def _passed(place: int, of: Type) -> str:
    return f"*({elements.held_type(of.element)} *)parameters[{place}]"


class _Translator:
    def __init__(self, program: CProgram, names: dict[str, str], owners: dict[int, list[int]]) -> None:
        self.program = program
        self._owners = owners
        self._names = names
        self._parameters = 0
        self._values: dict[str, Value] = {}
        self._block_arguments: dict[str, list[Value]] = {}
        self._control: dict[str, Callable[[Operation], Sequence[Value]]] = {
            "scf.for": self._for,
            "scf.while": self._while,
            "scf.if": self._if,
            "cf.br": self._branch,
            "cf.cond_br": self._branch,
            "tt.call": self._call,
            "tt.return": self._return,
            "tt.reduce": self._fold,
            "tt.scan": self._fold,
            "tt.get_program_id": self._place_in_grid,
            "tt.get_num_programs": self._place_in_grid,
        }

    def function(self, function: Operation) -> None:
        signature = function.signature
        self._parameters = len(signature.operands)
        for place, (name, of) in enumerate(zip(signature.operands, signature.types)):
            if function.keyword == "public":
                stored = f"*({elements.stored_type(of.element)} *)parameters[{place}]"
                self._values[name] = self.program.computed(of, elements.decoded(stored, of.element))
            else:
                self._values[name] = self.program.computed(of, _passed(place, of))
        self._region(function.regions[0])

    def _get(self, names: Sequence[str]) -> list[Value]:
        return [self._values[name] for name in names]

    def _name(self, names: Sequence[str], values: Sequence[Value]) -> None:
        self._values.update(zip(names, values))

    def _region(
        self, operations: Sequence[Operation], arguments: Sequence[Value] | None = None
    ) -> list[Value]:
        """Returns what the region hands back."""
        for operation in operations:
            if operation.name in ENDS_REGION:
                return self._get(operation.operands)
            if not operation.name.startswith("^"):
                self.program.owners = self._owners.get(id(operation), ())
                self._name(operation.results, self._results(operation))
            elif arguments is not None:
                self._name(NAME.findall(operation.text), arguments)
            else:
                self.program.emit(f"{operation.name[1:]}:;")
                self._name(NAME.findall(operation.text), self._block_arguments.get(operation.name, []))
        return []

    def _results(self, operation: Operation) -> Sequence[Value]:
        if operation.name in self._control:
            return self._control[operation.name](operation)
        operands = self._get(operation.operands)
        if operation.name in tiles.OPERATIONS:
            return tiles.OPERATIONS[operation.name](self.program, operation, *operands)
        if operation.name == "tt.elementwise_inline_asm":
            return assembly.inline(self.program, operation, *operands)
        if _NO_EFFECT.fullmatch(operation.name):
            return []
        if not operands:
            raise NotImplementedError(f"{operation.name} {' '.join(operation.strings)}")
        of = operands[0].type if operation.name == "tt.addptr" else operation.types[-1]
        if operation.name.startswith("arith.cmp"):
            of = Type("i1", of.shape)
        held, types = [value.at("i") for value in operands], [value.type.element for value in operands]
        return [self.program.computed(of, elements.expression(operation, held, types, of.element))]

    def _place_in_grid(self, operation: Operation) -> list[Value]:
        array = "id" if operation.name == "tt.get_program_id" else "grid"
        return [self.program.computed(Type("i32"), f"{array}[{'xyz'.index(operation.keyword)}]")]

    def _call(self, operation: Operation) -> list[Value]:
        """Its parameters are the addresses of its arguments and then of its results, all scalars."""
        arguments = [self.program.copy(value) for value in self._get(operation.operands)]
        returned = Operation("", operation.text.rpartition("->")[2], [])
        results = [self.program.variable(of) for of in returned.types]
        if any(value.type.size > 1 for value in (*arguments, *results)):
            raise NotImplementedError("a call that passes a tile")
        addresses = "".join(f"&{value.scalar}, " for value in (*arguments, *results))
        call = f"{self._names[operation.symbol]}((void *[]){{{addresses}0}}, id, grid, reachable)"
        self.program.emit(f"{{ int error = {call}; if (error) return error; }}")
        return results

    def _return(self, operation: Operation) -> list[Value]:
        for place, result in enumerate(self._get(operation.operands), self._parameters):
            if result is not ABSENT:
                self.program.emit(f"{_passed(place, result.type)} = {result.scalar};")
        self.program.emit("return 0;")
        return []

    def _carried(self, names: Sequence[str]) -> list[Value]:
        """From a loop's `(%a = %first_a, %b = %first_b)`."""
        carried = [self.program.copy(value) for value in self._get(names[1::2])]
        self._name(names[::2], carried)
        return carried

    def _for(self, operation: Operation) -> list[Value]:
        name, *rest = operation.operands
        start, end, step = self._get(rest[:3])
        counter = self._values[name] = self.program.copy(start)
        carried = self._carried(rest[3:])
        now, limit = (elements.signed(value.scalar, value.type.element) for value in (counter, end))
        with self.program.block(f"for (; {now} < {limit}; {counter.scalar} += {step.scalar})"):
            self.program.assign(carried, self._region(operation.regions[0]))
        return carried

    def _while(self, operation: Operation) -> list[Value]:
        carried = self._carried(operation.operands)
        with self.program.block("for (;;)"):
            goes_on, *passed = self._region(operation.regions[0])
            passed = [self.program.copy(value) for value in passed]
            self.program.emit(f"if (!{goes_on.scalar}) break;")
            if _spins(operation):
                self.program.emit("give_way();")
            self.program.assign(carried, self._region(operation.regions[1], passed))
        return passed

    def _if(self, operation: Operation) -> list[Value]:
        [condition] = self._get(operation.operands)
        results = [self.program.variable(of) for of in operation.types]
        for head, region in zip((f"if ({condition.scalar})", "else"), operation.regions):
            with self.program.block(head):
                self.program.assign(results, self._region(region))
        return results

    def _branch(self, operation: Operation) -> list[Value]:
        condition, *targets = operation.text.split("^")
        heads = [f"if ({value.scalar})" for value in self._get(NAME.findall(condition))]
        for head, target in zip([*heads, ""], targets):
            label, passed = re.findall(r"\w+", target)[0], self._get(NAME.findall(target))
            fresh = [value if value is ABSENT else self.program.variable(value.type) for value in passed]
            with self.program.block(head):
                self.program.assign(self._block_arguments.setdefault(f"^{label}", fresh), passed)
                self.program.emit(f"goto {label};")
        return []

    def _fold(self, operation: Operation) -> list[Value]:
        """A reduction, or a scan, which keeps every partial result."""
        program, sources, axis = self.program, self._get(operation.operands), operation.number("axis")
        shape, is_scan = sources[0].type.shape, operation.name == "tt.scan"
        extent, inner = shape[axis], math.prod(shape[axis + 1 :])
        kept = shape if is_scan else shape[:axis] + shape[axis + 1 :]
        results = [program.variable(Type(value.type.element, kept)) for value in sources]
        totals = [program.variable(Type(value.type.element)) for value in sources]
        lane, step = program.name("lane"), program.name("step")
        along = f"{extent - 1} - {step}" if "reverse = true" in operation.text else step
        place = f"({lane} / {inner} * {extent} + {along}) * {inner} + {lane} % {inner}"
        with program.block(f"{loop(lane, math.prod(shape) // extent)} {loop(step, extent)}"):
            current = [program.computed(Type(value.type.element), value.at(place)) for value in sources]
            with program.block(f"if ({step})"):
                program.assign(current, self._region(operation.regions[0], [*totals, *current]))
            for result, total, latest in zip(results, totals, current):
                program.emit(f"{result.at(place if is_scan else lane)} = {total.scalar} = {latest.scalar};")
        return results


class _Checker(_Translator):
    """Translates only the operations that addresses need, and turns loads and stores into checks."""

    def __init__(self, *common: Any, needed: set[int], checks: set[int]) -> None:
        super().__init__(*common)
        self._needed = needed
        self._checks = checks

    def _results(self, operation: Operation) -> Sequence[Value]:
        if _STEERS.fullmatch(operation.name):
            return super()._results(operation)
        if id(operation) in self._needed or (id(operation) in self._checks and operation.name == "tt.assert"):
            self._needed |= set(map(id, operation.walk()))
            return super()._results(operation)
        if id(operation) in self._checks:
            tiles.check_access(self.program, *self._get(operation.address_and_mask))
        return [ABSENT] * len(operation.results)
