"""Inline PTX as C: arithmetic, bit operations and conversions on registers. Anything else is refused."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from . import elements
from .parse import Operation
from .program import CProgram, Value, loop

_FLOATS = {"f32": "f32", "f16": "f16", "bf16": "bf16", "e4m3": "f8E4M3FN", "e5m2": "f8E5M2", "e2m1": "f4E2M1"}
_TYPE = re.compile(rf"({'|'.join(_FLOATS)}|[bsu]\d+|pred)(x2)?")
# These round to nearest, or only allow a card to be less exact than the host is.
_NEUTRAL = {"rn", "approx", "full", "ftz", "lo"}
_FORMS = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in zip("add sub mul div and or xor".split(), "+-*/&|^")},
    **{name: f"{name}f({{0}})" for name in ("tanh", "sqrt", "rsqrt", "sin", "cos")},
    "not": "~{0}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "rcp": "1 / {0}",
    "ex2": "exp2f({0})",
    "lg2": "log2f({0})",
    "fma": "fmaf({0}, {1}, {2})",
    "shl": "{1} < 64 ? {0} << {1} : 0",
    "shr": "{0} >> ({1} < 63 ? {1} : 63)",
    "min": "{0} < {1} || {1} != {1} ? {0} : {1}",
    "max": "{0} > {1} || {1} != {1} ? {0} : {1}",
    **{
        f"{name}.NaN.xorsign.abs": "{0} != {0} || {1} != {1} ? NAN : "
        f"copysignf(f{name}f(fabsf({{0}}), fabsf({{1}})), {{0}} * {{1}})"
        for name in ("min", "max")
    },
    "prmt": "permute_bytes({0}, {1}, {2})",
    "lop3": "look_up_bits({0}, {1}, {2}, {3})",
    "shf.r.wrap": "({1} << 32 | {0}) >> {2} % 32",
    "shf.l.wrap": "({1} << 32 | {0}) << {2} % 32 >> 32",
}
_TESTS = {
    **{f"setp.{name}": f"{{0}} {sign} {{1}}" for name, sign in elements.RELATIONS.items()},
    "testp.notanumber": "{0} != {0}",
}
_ROUNDINGS = {"cvt.rni": "rintf", "cvt.rzi": "truncf", "cvt.rmi": "floorf", "cvt.rpi": "ceilf"}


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
            register = _name(f"${next(numbers)}")
            for lane in range(together):
                cell, shift = value.at(f"(n * {pack} + {first + lane}) % {size}"), lane * width
                if any(value is result for result in results):
                    stored = f"({elements.stored_type(element)})({register} >> {shift})"
                    after.append(f"{cell} = {elements.decoded(stored, element)};")
                else:
                    before.append(f"{register} |= (uint64_t){elements.encoded(cell, element)} << {shift};")
    body = " ".join([*before, *statements, *after])
    registers = ", ".join(f"{name} = 0" for name in sorted(set(re.findall(r"\breg_\w+", body))))
    program.emit(f"{loop('n', -(-size // pack))} {{ uint64_t {registers}; {body} }}")
    return results


def _instructions(text: str) -> Iterator[str]:
    for statement in re.sub(r"//.*", "", text).split(";"):
        statement = statement.lstrip("{} \t\n").strip()
        if statement and not re.match(r"\.reg\b|(@\S+\s+)?(prefetch|griddepcontrol)\.", statement):
            yield statement


def _statement(instruction: str) -> str:
    if guarded := re.fullmatch(r"@(!?)(\S+)\s+(.*)", instruction, re.DOTALL):
        return f"if ({guarded[1]}{_name(guarded[2])}) {{ {_statement(guarded[3])} }}"
    opcode, rest = [*instruction.split(None, 1), ""][:2]
    types = [word for word in opcode.split(".") if _TYPE.fullmatch(word)]
    name = ".".join(word for word in opcode.split(".") if word not in types and word not in _NEUTRAL)
    if not types or "[" in rest:
        raise NotImplementedError(f"inline assembly with {opcode}")
    target, *sources = re.findall(r"\{[^}]*\}|[^,\s]+", rest)
    if name == "mov":
        return _move(target, sources[0], elements.bits(types[0]) if types[0] != "pred" else 1)
    if name == "selp":
        bits = "{2} ? {0} : {1}".format(*map(_name, sources))
    elif name in _TESTS:
        bits = _TESTS[name].format(*(_lanes(source, types[0])[0] for source in sources))
    elif name in _FORMS:
        lanes = zip(*(_lanes(source, types[0]) for source in sources))
        bits = _joined([_FORMS[name].format(*lane) for lane in lanes], types[0])
    elif name in _ROUNDINGS and types[0] in ("s32", "f32"):
        whole = f"{_ROUNDINGS[name]}({_lanes(sources[0], types[1])[0]})"
        bits = _joined([whole if types[0] == "f32" else f"to_signed({whole}, 32)"], types[0])
    elif name == "cvt" or (name == "cvt.satfinite" and types[0][0] == "e"):
        # Of two sources, the first goes to the upper half.
        bits = _joined([lane for source in reversed(sources) for lane in _lanes(source, types[1])], types[0])
    else:
        raise NotImplementedError(f"inline assembly with {opcode}")
    return f"{_name(target)} = {bits};"


def _move(target: str, source: str, width: int) -> str:
    """Either side may be a vector in braces, whose first part is the lowest."""
    targets, sources = (re.findall(r"[^{},\s]+", side) for side in (target, source))
    part = width // len(sources)
    whole = " | ".join(f"{_cut(_name(name), part)} << {place * part}" for place, name in enumerate(sources))
    part = width // len(targets)
    parts = (
        f"{_name(name)} = {_cut(f'whole >> {place * part}', part)};" for place, name in enumerate(targets)
    )
    return f"{{ uint64_t whole = {whole}; {' '.join(parts)} }}"


def _cut(bits: str, width: int) -> str:
    return f"((uint64_t)({bits}) & {2**width - 1}ull)"


def _name(operand: str) -> str:
    """Return C for a register's bits, or for a constant's."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", operand):
        return f"0x{operand[2:]}ull"
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?", operand):
        return f"((uint64_t){operand.rstrip('U')}ull)"
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", operand):
        return f"encode_f32({operand})"
    if not re.fullmatch(r"[$%]?\w+", operand) or re.fullmatch(
        r"%(laneid|warpid|smid|clock.*|globaltimer)", operand
    ):
        raise NotImplementedError(f"inline assembly that reads {operand}")
    return "reg_" + operand.replace("$", "argument").replace("%", "")


def _format(of: str) -> tuple[str, int, int]:
    """Return a PTX type's element as Triton names it, its width, and how many a register holds."""
    kind, _, count = of.partition("x")
    element = _FLOATS.get(kind) or ("i1" if kind == "pred" else f"i{kind[1:]}")
    return element, elements.bits(element), int(count or 1)


def _lanes(operand: str, of: str) -> list[str]:
    element, width, count = _format(of)
    lanes = [_cut(f"{_name(operand)} >> {lane * width}", width) for lane in range(count)]
    if of[0] == "s":
        return [f"((int64_t){elements.signed(lane, element)})" for lane in lanes]
    return [elements.decoded(lane, element) for lane in lanes]


def _joined(lanes: Sequence[str], of: str) -> str:
    element, width, _ = _format(of)
    cut = (_cut(elements.encoded(lane, element), width) for lane in lanes)
    return " | ".join(f"{bits} << {place * width}" for place, bits in enumerate(cut))
