"""Inline PTX as C: arithmetic, bit operations and conversions on registers. Anything else is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..ptx_to_c import arithmetic
from ..ptx_to_c.operands import REGISTER, Instruction, variable
from . import elements
from .parse import Operation
from .program import CProgram, Value, loop

_PLACE_OR_TIME = re.compile(r"%(\w+\.[xyz]|lane\w+|warpid|smid|cluster\w+|clock\w*|globaltimer)")


def inline(program: CProgram, operation: Operation, *operands: Value) -> list[Value]:
    """Each run takes `packed_element` neighbours, with as many in one register as fit in 32 bits."""
    pack, size = operation.number("packed_element"), operation.types[-1].size
    results = [
        program.variable(of) for of in operation.types[len(operation.types) - len(operation.results) :]
    ]
    text = re.sub(r"\\([0-9A-F]{2})", lambda escape: chr(int(escape[1], 16)), operation.strings[0])
    statements = [_statement(line) for line in _instructions(text)]
    numbers, before, after = iter(range(1000)), [], []
    for value in (*results, *operands):
        element = value.type.element
        width = max(elements.bits(element), 8)
        together = min(max(32 // width, 1), pack)
        for first in range(0, pack, together):
            register = variable(f"${next(numbers)}")
            for lane in range(together):
                cell, shift = value.at(f"(n * {pack} + {first + lane}) % {size}"), lane * width
                if any(value is result for result in results):
                    stored = f"({elements.stored_type(element)})({register} >> {shift})"
                    after.append(f"{cell} = {elements.decoded(stored, element)};")
                else:
                    before.append(f"{register} |= (uint64_t){elements.encoded(cell, element)} << {shift};")
    body = " ".join([*before, *statements, *after])
    registers = ", ".join(f"{name} = 0" for name in sorted(set(REGISTER.findall(body))))
    program.emit(f"{loop('n', -(-size // pack))} {{ uint64_t {registers}; {body} }}")
    return results


def _instructions(text: str) -> Iterator[str]:
    for statement in re.sub(r"//.*", "", text).split(";"):
        statement = statement.lstrip("{} \t\n").strip()
        if statement and not re.match(r"\.reg\b|(@\S+\s+)?(prefetch|griddepcontrol)\.", statement):
            yield statement


def _statement(text: str) -> str:
    instruction = Instruction.parse(text)
    if special := _PLACE_OR_TIME.search(text):
        raise NotImplementedError(f"inline assembly that reads {special[0]}")
    return f"if ({instruction.guard or 1}) {{ {arithmetic.statement(instruction)} }}"
