"""Operations that move elements within tiles, or between tiles and memory."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

from . import elements
from .parse import Operation, Type
from .program import CProgram, Value, loop

_NARROW_FORMATS = {"e2m1": "f4E2M1", "e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}
_ATOMICS = {
    "and": "{old} & {new}",
    "or": "{old} | {new}",
    "xor": "{old} ^ {new}",
    "add": "{old} + {new}",
    "fadd": "{old} + {new}",
    "max": "{signed_old} > {signed_new} ? {old} : {new}",
    "min": "{signed_old} < {signed_new} ? {old} : {new}",
    "umax": "{old} > {new} ? {old} : {new}",
    "umin": "{old} < {new} ? {old} : {new}",
    "exch": "{new}",
}


def constant(program: CProgram, operation: Operation) -> list[Value]:
    of = operation.types[-1] if operation.types else Type("i1")
    written = "0" if operation.name == "ub.poison" else re.sub(r"dense<(.*)>", r"\1", operation.keyword)
    text = elements.literal(written, of.element)
    return [Value(of, lambda index: text)]


def make_range(program: CProgram, operation: Operation) -> list[Value]:
    start = operation.number("start")
    return [Value(operation.types[-1], lambda index: f"(uint32_t)({start} + {index})")]


def reshape(program: CProgram, operation: Operation, source: Value) -> list[Value]:
    return [Value(Type(source.type.element, operation.types[-1].shape), source.at)]


def splat(program: CProgram, operation: Operation, source: Value) -> list[Value]:
    return [Value(operation.types[-1], lambda index: source.scalar)]


def unsplat(program: CProgram, operation: Operation, source: Value) -> list[Value]:
    return [Value(Type(source.type.element), lambda index: source.scalar)]


def broadcast(program: CProgram, operation: Operation, source: Value) -> list[Value]:
    shape = source.type.shape
    strides = [stride * (extent > 1) for stride, extent in zip(_strides(shape), shape)]
    return [_strided(source, operation.types[-1], strides)]


def transpose(program: CProgram, operation: Operation, source: Value) -> list[Value]:
    program.close_loop()
    order = re.findall(r"array<i32: ([\d, ]+)>", operation.text)[0].split(",")
    strides = _strides(source.type.shape)
    return [_strided(source, operation.types[-1], [strides[int(axis)] for axis in order])]


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _strided(source: Value, of: Type, strides: Sequence[int]) -> Value:
    axes = [axis for axis in zip(_strides(of.shape), of.shape, strides) if axis[2]]

    def at(index: str) -> str:
        terms = [f"({index}) / {inner} % {extent} * {stride}" for inner, extent, stride in axes]
        return source.at(" + ".join(terms) or "0")

    return Value(of, at)


def join(program: CProgram, operation: Operation, even: Value, odd: Value) -> list[Value]:
    of = Type(even.type.element, (*even.type.shape, 2))
    return [program.computed(of, f"i % 2 ? {odd.at('i / 2')} : {even.at('i / 2')}")]


def split(program: CProgram, operation: Operation, pairs: Value) -> list[Value]:
    program.close_loop()
    of = Type(pairs.type.element, pairs.type.shape[:-1])
    return [program.computed(of, pairs.at(f"2 * i + {place}")) for place in (0, 1)]


def concatenate(program: CProgram, operation: Operation, first: Value, second: Value) -> list[Value]:
    size = first.type.size
    return [
        program.computed(operation.types[-1], f"i < {size} ? {first.at('i')} : {second.at(f'i - {size}')}")
    ]


def gather(program: CProgram, operation: Operation, source: Value, indices: Value) -> list[Value]:
    program.close_loop()
    axis = operation.number("axis")
    inner, extent, gathered = (
        _strides(source.type.shape)[axis],
        source.type.shape[axis],
        indices.type.shape[axis],
    )
    place = f"(i / {inner * gathered} * {extent} + {indices.at('i')} % {extent}) * {inner} + i % {inner}"
    return [program.computed(operation.types[-1], source.at(place))]


def histogram(
    program: CProgram, operation: Operation, source: Value, mask: Value | None = None
) -> list[Value]:
    counts, bin_ = program.computed(operation.types[-1], "0"), source.at("i")
    counted = f"{mask.at('i') if mask else 1} && {bin_} < {counts.type.size}"
    program.emit(f"{loop('i', source.type.size)} if ({counted}) {counts.at(bin_)}++;")
    return [counts]


def dot(program: CProgram, operation: Operation, left: Value, right: Value, addend: Value) -> list[Value]:
    *_, rows, depth = left.type.shape
    columns, element = right.type.shape[-1], addend.type.element
    wide = element if element in ("f64", "i32") else "f32"
    left, right, total = (
        program.computed(Type(wide, tile.type.shape), _widened(tile)) for tile in (left, right, addend)
    )
    cell, first = total.at(f"m * {columns} + n"), left.at(f"m * {depth} + k")
    factor = right.at(f"(m / {rows} * {depth} + k) * {columns} + n")
    all_rows = total.type.size // columns
    if not rows % 4 and not columns % 16:
        blocks = f"for (int m = 0, k = 0; m < {all_rows}; m += 4) for (int n = 0; n < {columns}; n += 16)"
        program.emit(f"{blocks} ADD_4_BY_16(&{cell}, &{first}, &{factor}, {depth}, {columns});")
    else:
        program.emit(
            f"{loop('m', all_rows)} {loop('k', depth)} {loop('n', columns)} {cell} += {first} * {factor};"
        )
    return [program.computed(addend.type, elements.narrowed(total.at("i"), element))]


def scaled_dot(program: CProgram, operation: Operation, *operands: Value) -> list[Value]:
    """A product of narrow floats, in which each block of a row or a column may have a scale."""
    if "k_pack = false" in operation.text or len(operands[-1].type.shape) != 2:
        raise NotImplementedError("a scaled product of this layout")
    program.close_loop()
    given, factors = iter(operands), []
    for is_right, (side, text) in enumerate(zip(("lhs", "rhs"), operation.text.split(","))):
        values, scales = next(given), next(given) if " scale " in text else None
        narrow = _NARROW_FORMATS.get(re.findall(rf"{side} = (\w+)", operation.text)[0], "")
        pack = 2 if narrow == "f4E2M1" else 1
        stored, lines = values.type.shape[:: 1 if is_right else -1]
        depth = stored * pack
        line, k = (f"i % {lines}", f"(i / {lines})") if is_right else (f"i / {depth}", f"(i % {depth})")
        element = values.at(f"{k} / {pack} * {lines} + {line}" if is_right else f"i / {pack}")
        if not elements.is_float(values.type.element):
            element = f"decode_{narrow}({element}{f' >> {k} % 2 * 4 & 15' * (pack - 1)})"
        if scales:
            blocks = scales.type.shape[1]
            scale = scales.at(f"{line} * {blocks} + {k} / {depth // blocks}")
            element += (
                f" * {scale}" if elements.is_float(scales.type.element) else f" * decode_f8E8M0({scale})"
            )
        factors.append(program.computed(Type("f32", (depth, lines) if is_right else (lines, depth)), element))
    left, right = factors
    return dot(program, operation, left, right, next(given))


def _widened(value: Value) -> str:
    element = value.type.element
    return value.at("i") if elements.is_float(element) else elements.signed(value.at("i"), element)


def _cell(program: CProgram, pointer: Value) -> tuple[str, str, str]:
    """The type that the pointer's element `i` points to, the cell itself, and the check of its address."""
    element, address = pointer.type.element[1:], pointer.at("i")
    check = program.check(address, max(elements.bits(element) // 8, 1))
    return element, f"*({elements.stored_type(element)} *){address}", check


def load(
    program: CProgram,
    operation: Operation,
    pointer: Value,
    mask: Value | None = None,
    other: Value | None = None,
) -> list[Value]:
    element, cell, check = _cell(program, pointer)
    wanted = mask.at("i") if mask else "1"
    # A loop that may end at a check is not vectorised, so it does nothing but fetch the bits.
    bits = program.variable(Type(f"i{max(elements.bits(element), 8)}", pointer.type.shape))
    program.emit(f"{loop('i', pointer.type.size)} if ({wanted}) {{ {check} {bits.at('i')} = {cell}; }}")
    loaded = program.computed(Type(element, pointer.type.shape), elements.decoded(bits.at("i"), element))
    if mask:
        loaded = program.computed(
            loaded.type, f"{wanted} ? {loaded.at('i')} : {other.at('i') if other else 0}"
        )
    return [loaded]


def store(
    program: CProgram, operation: Operation, pointer: Value, value: Value, mask: Value | None = None
) -> list[Value]:
    element, cell, check = _cell(program, pointer)
    stored = f"{check} STORE({cell}, ({elements.encoded(value.at('i'), element)}));"
    program.emit(f"{loop('i', pointer.type.size)} if ({mask.at('i') if mask else 1}) {{ {stored} }}")
    return []


def check_access(program: CProgram, pointer: Value, mask: Value | None = None) -> None:
    """Check the addresses of a load or a store, and touch none of them."""
    size, check = pointer.type.size, _cell(program, pointer)[2]
    program.emit(f"{loop('i', size)} if ({mask.at('i') if mask else 1}) {{ {check} }}")
    program.emit(f"if ((budget -= {size}) < 0) return BUDGET_SPENT;")


def atomic_update(
    program: CProgram, operation: Operation, pointer: Value, value: Value, mask: Value | None = None
) -> list[Value]:
    def updated(old: str) -> str:
        new, element = value.at("i"), value.type.element
        signs = {"signed_old": elements.signed(old, element), "signed_new": elements.signed(new, element)}
        return _ATOMICS[operation.keyword].format(old=old, new=new, **signs)

    return _exchange(program, pointer, mask, updated)


def compare_and_swap(
    program: CProgram, operation: Operation, pointer: Value, expected: Value, value: Value
) -> list[Value]:
    return _exchange(
        program, pointer, None, lambda old: f"{old} == {expected.at('i')} ? {value.at('i')} : {old}"
    )


def _exchange(
    program: CProgram, pointer: Value, mask: Value | None, updated: Callable[[str], str]
) -> list[Value]:
    """Programs run one after the other, so every update is atomic."""
    element, cell, check = _cell(program, pointer)
    old = program.computed(Type(element, pointer.type.shape), "0")
    with program.block(f"{loop('i', pointer.type.size)} if ({mask.at('i') if mask else 1})"):
        program.emit(f"{check} {old.at('i')} = {elements.decoded(cell, element)};")
        program.emit(f"{cell} = {elements.encoded(updated(old.at('i')), element)};")
    return [old]


def assertion(program: CProgram, operation: Operation, condition: Value) -> list[Value]:
    message = "".join(letter for letter in operation.strings[0] if letter not in '\\"')
    failure = f'fputs("Assertion `{message}` failed.\\n", stderr); return ASSERTION_FAILED;'
    program.emit(f"{loop('i', condition.type.size)} if (!{condition.at('i')}) {{ {failure} }}")
    return []


OPERATIONS: dict[str, Callable[..., list[Value]]] = {
    "arith.constant": constant,
    "ub.poison": constant,
    "tt.make_range": make_range,
    "tt.reshape": reshape,
    "tt.expand_dims": reshape,
    # Triton leaves this behind for a descriptor's load that drops leading axes of size one.
    "builtin.unrealized_conversion_cast": reshape,
    "tt.splat": splat,
    "tt.unsplat": unsplat,
    "tt.broadcast": broadcast,
    "tt.trans": transpose,
    "tt.join": join,
    "tt.split": split,
    "tt.cat": concatenate,
    "tt.gather": gather,
    "tt.histogram": histogram,
    "tt.dot": dot,
    "tt.dot_scaled": scaled_dot,
    "tt.load": load,
    "tt.store": store,
    "tt.atomic_rmw": atomic_update,
    "tt.atomic_cas": compare_and_swap,
    "tt.assert": assertion,
}
