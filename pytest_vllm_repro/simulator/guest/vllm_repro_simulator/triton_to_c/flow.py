"""Follows values through a kernel: which parameters it reads and writes, and what its addresses depend on."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from .parse import ENDS_REGION, NAME, Operation

_READS = re.compile(r"tt\.(load|atomic_\w+)")
_WRITES = re.compile(r"tt\.(store|atomic_\w+)")
_ADDRESS_CASTS = ("tt.int_to_ptr", "tt.ptr_to_int")
_INDICES = ("i32", "i64")


@dataclass(eq=False)
class _Value:
    operation: Operation | None = None
    sources: list[_Value] = field(default_factory=list)


@dataclass(eq=False)
class _Check:
    """A load, a store or an assertion."""

    operation: Operation
    needs: list[_Value]
    """An access's pointer comes first."""
    parameters: set[int] = field(default_factory=set)


class Flow:
    def __init__(self, functions: Sequence[Operation]) -> None:
        self._named: dict[str, _Value] = {}
        self._blocks: dict[str, list[_Value]] = {}
        self._conditions: list[_Value] = []
        self._checks: dict[int, _Check] = {}
        self._parameters = {
            function.symbol: [_Value() for _ in function.signature.operands] for function in functions
        }
        self._returned = {function.symbol: _Value() for function in functions}
        for function in functions:
            self._function, self._blocks = function.symbol, {}
            self._named.update(zip(function.signature.operands, self._parameters[function.symbol]))
            self._region(function.regions[0])
        kinds = functions[0].parameter_types
        pointers = {
            value: place
            for place, value in enumerate(self._parameters[functions[0].symbol])
            if kinds[place].startswith("!tt.")
        }
        self.owners: dict[int, list[int]] = {}
        """For the id of each access, the parameters in whose tensors it must stay."""
        for key, check in self._checks.items():
            behind = _behind(check.needs[:1], stop=self._is_loaded)
            check.parameters = {pointers[value] for value in behind if value in pointers}
            # An address that was a number on its way may lead anywhere.
            if not any(value.operation and value.operation.name in _ADDRESS_CASTS for value in behind):
                self.owners[key] = sorted(check.parameters)
        self.read, self.written = self._accessed(_READS), self._accessed(_WRITES)

    def _accessed(self, kind: re.Pattern[str]) -> list[int]:
        accesses = (check for check in self._checks.values() if kind.fullmatch(check.operation.name))
        return sorted({place for check in accesses for place in check.parameters})

    def for_checks(self, without_values: Collection[int]) -> tuple[set[int], set[int]] | None:
        """Return the ids of the operations that addresses need, and of the checks that can then be made.

        `without_values` are places of parameters. Return None if the path through the kernel depends on one.
        """

        def is_missing(value: _Value) -> bool:
            if not self._is_loaded(value):
                return False
            load = self._checks[id(value.operation)]
            if load.operation.name != "tt.load":
                return True  # No atomic is carried out.
            if load.parameters:
                return not load.parameters.isdisjoint(without_values)
            return load.operation.types[-1].element[1:] not in _INDICES

        needed, checks = _behind(self._conditions), set()
        if any(map(is_missing, needed)):
            return None
        for key, check in self._checks.items():
            behind = _behind(check.needs)
            if not any(map(is_missing, behind)):
                needed |= behind
                checks.add(key)
        return {id(value.operation) for value in needed}, checks

    def _is_loaded(self, value: _Value) -> bool:
        return id(value.operation) in self._checks

    def _region(
        self, operations: Sequence[Operation], arguments: Sequence[_Value] | None = None
    ) -> list[_Value]:
        """Return what the region hands back."""
        for operation in operations:
            if operation.name in ENDS_REGION:
                return self._get(operation.operands)
            if operation.name.startswith("^"):
                names = NAME.findall(operation.text)
                self._named.update(zip(names, arguments or self._block(operation.name[1:], len(names))))
            else:
                self._named.update(zip(operation.results, self._results(operation)))
        return []

    def _results(self, operation: Operation) -> list[_Value]:
        if operation.name in ("scf.for", "scf.while"):
            return self._loop(operation)
        operands = self._get(operation.operands)
        results = [_Value(operation, list(operands)) for _ in operation.results]
        if operation.name == "scf.if":
            self._conditions += operands
            results = [_Value() for _ in results]
            for region in operation.regions:
                _feed(results, self._region(region))
        elif operation.name in ("cf.br", "cf.cond_br"):
            condition, *targets = operation.text.split("^")
            self._conditions += self._get(NAME.findall(condition))
            for target in targets:
                passed = self._get(NAME.findall(target))
                _feed(self._block(re.findall(r"\w+", target)[0], len(passed)), passed)
        elif operation.name == "tt.call":
            self._conditions += operands
            _feed(self._parameters[operation.symbol], operands)
            return [self._returned[operation.symbol]] * len(results)
        elif operation.name == "tt.return":
            self._returned[self._function].sources += operands
        elif operation.regions:
            # A reduction's region is kept whole, with what it takes from outside.
            used = [name for inner in operation.walk() for name in inner.operands if name in self._named]
            own = {name for inner in operation.walk() if inner is not operation for name in _defined(inner)}
            for result in results:
                result.sources += self._get(name for name in used if name not in own)
        elif (
            _READS.fullmatch(operation.name)
            or _WRITES.fullmatch(operation.name)
            or operation.name == "tt.assert"
        ):
            self._checks[id(operation)] = _Check(operation, self._get(operation.address_and_mask))
        return results

    def _loop(self, operation: Operation) -> list[_Value]:
        names = operation.operands
        if operation.name == "scf.for":
            self._conditions += self._get(names[1:4])
            self._named[names[0]], names = _Value(), names[4:]
        carried = [_Value(None, [first]) for first in self._get(names[1::2])]
        self._named.update(zip(names[::2], carried))
        handed = self._region(operation.regions[0])
        if operation.name == "scf.for":
            _feed(carried, handed)
            return carried
        self._conditions.append(handed[0])
        _feed(carried, self._region(operation.regions[1], handed[1:]))
        return handed[1:]

    def _block(self, label: str, count: int) -> list[_Value]:
        return self._blocks.setdefault(label, [_Value() for _ in range(count)])

    def _get(self, names: Iterable[str]) -> list[_Value]:
        return [self._named[name] for name in names]


def _defined(operation: Operation) -> list[str]:
    return operation.operands if operation.name.startswith("^") else operation.results


def _feed(targets: Sequence[_Value], sources: Sequence[_Value]) -> None:
    for target, source in zip(targets, sources):
        target.sources.append(source)


def _behind(values: Sequence[_Value], stop: Callable[[_Value], bool] = lambda value: False) -> set[_Value]:
    """Return these values and all that they are computed from."""
    found, waiting = set(values), list(values)
    while waiting:
        value = waiting.pop()
        fresh = set() if stop(value) else set(value.sources) - found
        found |= fresh
        waiting += fresh
    return found
