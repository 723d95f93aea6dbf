"""An instruction's parts, and C for its operands. Every register is held as 64 bits, whatever its type."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..triton_to_c import elements

_FLOATS = {
    **{name: name for name in ("f64", "f32", "f16", "bf16")},
    "tf32": "f32",
    "e4m3": "f8E4M3FN",
    "e5m2": "f8E5M2",
    "e2m1": "f4E2M1",
    "ue8m0": "f8E8M0",
}
_TYPE = re.compile(rf"({'|'.join(_FLOATS)}|[bsu](8|16|32|64)|pred)(x[24])?")
REGISTER = re.compile(r"\breg_\w+")


class Instruction(NamedTuple):
    opcode: str
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]
    guard: str
    """C for the condition under which it runs, or nothing if it always does."""

    @classmethod
    def parse(cls, text: str) -> Instruction:
        guard, opcode, rest = re.findall(r"(?s)^(?:@(\S+)\s+)?([\w.:]+)(.*)", text)[0]
        name, *words = opcode.split(".")
        types = [word for word in words if _TYPE.fullmatch(word)]
        operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", re.sub(r"\s*([|+])\s*", r"\1", rest))
        modifiers = [word for word in words if word not in types]
        return cls(opcode, name, modifiers, types, operands, guard and truth(guard))

    def refused(self) -> NotImplementedError:
        return NotImplementedError(f"the instruction {self.opcode}")


def variable(name: str) -> str:
    """Inline assembly may declare `r1` beside the compiler's `%r1`, so the signs stay apart."""
    return "reg_" + name.translate({ord("%"): "P", ord("$"): "D", ord("."): "_"})


def bits_of(operand: str) -> str:
    """Return C for the bits of a register, a constant or a symbol's address."""
    if re.fullmatch(r"0([fF][0-9a-fA-F]{8}|[dD][0-9a-fA-F]{16})", operand):
        return f"0x{operand[2:]}ull"
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", operand):
        return f"((uint64_t){operand.rstrip('U')}ull)"
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", operand):
        return f"encode_f32({operand})"
    if "+" in operand:
        return f"({' + '.join(map(bits_of, operand.split('+')))})"
    if not re.fullmatch(r"[$%]?[\w$]+(\.[xyz])?", operand):
        raise NotImplementedError(f"the operand {operand}")
    return variable(operand)


def truth(predicate: str) -> str:
    return f"{'!' * predicate.startswith('!')}({bits_of(predicate.lstrip('!'))} & 1)"


def parts_of(vector: str) -> list[str]:
    """A vector in braces has its lowest part first. Any other operand is its own only part."""
    return re.findall(r"[^{},\s]+", vector)


def cut(bits: str, width: int) -> str:
    return f"((uint64_t)({bits}) & {2**width - 1}ull)"


def format_of(of: str) -> tuple[str, int, int]:
    """Return a PTX type's element as Triton names it, its width, and how many a register holds."""
    kind, _, count = of.partition("x")
    element = _FLOATS.get(kind) or ("i1" if kind == "pred" else f"i{kind[1:]}")
    return element, elements.bits(element), int(count or 1)


def is_float(of: str) -> bool:
    return elements.is_float(format_of(of)[0])


def values_in(bits: str, of: str) -> list[str]:
    """Return C for each number that these bits hold."""
    element, width, count = format_of(of)
    lanes = [cut(f"{bits} >> {lane * width}", width) for lane in range(count)]
    if of[0] == "s":
        return [f"((int64_t){elements.signed(lane, element)})" for lane in lanes]
    return [elements.decoded(lane, element) for lane in lanes]


def values_of(operand: str, of: str) -> list[str]:
    # A constant in floating point has a width of its own, whatever the instruction's type.
    if is_float(of) and not REGISTER.search(bits := bits_of(operand)) and "x" not in of:
        if re.match(r"0[dD]", operand):
            return values_in(bits, "f64")
        if "." in operand or re.match(r"0[fF]", operand):
            return [f"({operand})"] if "." in operand else values_in(bits, "f32")
    return values_in(bits_of(operand), of)


def joined(values: Sequence[str], of: str) -> str:
    """Return C for the bits that hold these numbers. A lone signed one fills the register with its sign."""
    element, width, count = format_of(of)
    if of[0] == "s" and count == 1:
        return f"(uint64_t){elements.signed(f'({values[0]})', element)}"
    lanes = (cut(elements.encoded(value, element), width) for value in values)
    return " | ".join(f"{bits} << {place * width}" for place, bits in enumerate(lanes))
