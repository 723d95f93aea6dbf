"""Instructions that work on one thread's registers alone."""

from __future__ import annotations

from collections.abc import Sequence

from ..triton_to_c import elements
from .operands import Instruction, bits_of, cut, format_of, is_float, joined, parts_of, truth, values_of

# These round to nearest, or only allow a card to be less exact than the host is.
_NEUTRAL = {"rn", "approx", "full", "ftz", "noftz"}
_DIRECTIONS = {"rz": "0", "rm": "-INFINITY", "rp": "INFINITY"}
_CLAMPS = {"sat": "fmin(fmax({}, 0), 1)", "relu": "rectified({})"}
_FOR_ALL = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in zip("add sub and or xor".split(), "+-&|^")},
    "neg": "-{0}",
    "min": "{0} < {1} || {1} != {1} ? {0} : {1}",
    "max": "{0} > {1} || {1} != {1} ? {0} : {1}",
}
_FOR_FLOATS = {
    **_FOR_ALL,
    **{name: f"{name}({{0}})" for name in ("tanh", "sqrt", "rsqrt", "sin", "cos")},
    **dict.fromkeys(("fma", "mad"), "fma({0}, {1}, {2})"),
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "abs": "fabs({0})",
    "rcp": "1 / {0}",
    "ex2": "exp2f({0})",
    "lg2": "log2f({0})",
    "copysign": "copysign({1}, {0})",
    **{
        f"{name}{nan}{sign}": f"{either_is_nan}{form.replace('F', f'f{name}')}"
        for name in ("min", "max")
        for nan, either_is_nan in {"": "", ".NaN": "{0} != {0} || {1} != {1} ? NAN : "}.items()
        for sign, form in {
            "": "F({0}, {1})",
            ".xorsign.abs": "copysign(F(fabs({0}), fabs({1})), {0} * {1})",
        }.items()
    },
}
_FOR_INTEGERS = {
    **_FOR_ALL,
    **{f"mul.{part}": "{0} * {1}" for part in ("lo", "wide")},
    **{f"mad.{part}": "{0} * {1} + {2}" for part in ("lo", "wide")},
    "mul.hi": "(__int128){0} * {1} >> {width}",
    "mad.hi": "((__int128){0} * {1} >> {width}) + {2}",
    "div": "{1} ? (__int128){0} / {1} : -1",
    "rem": "{1} ? (__int128){0} % {1} : {0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "not": "~{0}",
    "cnot": "!{0}",
    "shl": "{1} < 64 ? {0} << {1} : 0",
    "shr": "(__int128){0} >> ({1} < 64 ? {1} : 64)",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) + {width} - 64 : {width}",
    "bfind": "highest_bit({0} < 0 ? ~{0} : {0})",
    "bfind.shiftamt": "{0} > 0 ? {width} - 1 - highest_bit({0}) : -1",
    "brev": "reverse_bits({0}) >> (64 - {width})",
    "bfe": "extract_bits({0}, {1} & 255, {2} & 255, {is_signed})",
    "bfi": "insert_bits({0}, {1}, {2} & 255, {3} & 255)",
    "prmt": "permute_bytes({0}, {1}, {2})",
    "lop3": "look_up_bits({0}, {1}, {2}, {3})",
    "shf.r.wrap": "({1} << 32 | {0}) >> {2} % 32",
    "shf.l.wrap": "({1} << 32 | {0}) << {2} % 32 >> 32",
    "shf.r.clamp": "({1} << 32 | {0}) >> ({2} < 32 ? {2} : 32)",
    "shf.l.clamp": "({1} << 32 | {0}) << ({2} < 32 ? {2} : 32) >> 32",
}
# From this source on, each is a count of bits, whatever the instruction's type.
_FIRST_COUNT = {"shl": 1, "shr": 1, "bfe": 1, "bfi": 2}
_UNORDERED = "({0} != {0} || {1} != {1})"
_TESTS = {
    **{name: f"!{_UNORDERED} && {{0}} {sign} {{1}}" for name, sign in elements.RELATIONS.items()},
    **{f"{name}u": f"{_UNORDERED} || {{0}} {sign} {{1}}" for name, sign in elements.RELATIONS.items()},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}.items()},
    "nan": _UNORDERED,
    "num": f"!{_UNORDERED}",
    "notanumber": "{0} != {0}",
    "number": "{0} == {0}",
    "finite": "!!isfinite({0})",
    "infinite": "!!isinf({0})",
}
_COMBINATIONS = {"and": "&", "or": "|", "xor": "^"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def statement(instruction: Instruction) -> str:
    """Return C for an instruction without its guard. Raise NotImplementedError for one that is not known."""
    if not instruction.types or any("[" in operand for operand in instruction.operands):
        raise instruction.refused()
    name, (target, *sources) = instruction.name, instruction.operands
    modifiers = [word for word in instruction.modifiers if word not in _NEUTRAL]
    if name == "mov":
        return _move(target, sources[0], instruction.types[0])
    if name in ("setp", "testp"):
        return _test(instruction, modifiers)
    if name == "selp":
        bits = f"{truth(sources[2])} ? {bits_of(sources[0])} : {bits_of(sources[1])}"
    elif name == "dp4a":
        factors = (values_of(source, f"{of[0]}8x4") for source, of in zip(sources, instruction.types))
        bits = " + ".join([*map(" * ".join, zip(*factors)), bits_of(sources[2])])
    else:
        bits = (_converted if name == "cvt" else _computed)(instruction, modifiers)
    return f"{bits_of(target)} = {bits};"


def _computed(instruction: Instruction, modifiers: list[str]) -> str:
    (of, *narrow), sources = instruction.types, instruction.operands[1:]
    finishing = [word for word in modifiers if is_float(of) and word in (*_DIRECTIONS, *_CLAMPS)]
    name = ".".join([instruction.name, *(word for word in modifiers if word not in finishing)])
    form, width = (_FOR_FLOATS if is_float(of) else _FOR_INTEGERS).get(name, ""), format_of(of)[1]
    if f"{{{len(sources) - 1}}}" not in form or (narrow and of != "f32"):
        raise instruction.refused()
    result = f"{of[0]}{2 * width}" if "wide" in modifiers else of
    types = [of, of, result, of][: _FIRST_COUNT.get(name, 4)] + ["u32"] * 2
    if narrow:  # Of mixed precision, only the last source is as wide as the result.
        types = [narrow[0]] * (len(sources) - 1) + [of]
    exact = "(double)" if _DIRECTIONS.keys() & finishing else ""
    lanes = zip(*([exact + value for value in values_of(*source)] for source in zip(sources, types)))
    values = [form.format(*lane, width=width, is_signed=int(of[0] == "s")) for lane in lanes]
    return _finished(instruction, values, result, finishing)


def _finished(instruction: Instruction, values: Sequence[str], of: str, modifiers: Sequence[str]) -> str:
    for word in modifiers:
        if word in _CLAMPS:
            form = _CLAMPS[word]
        elif word in _DIRECTIONS and of.startswith("f32"):
            form = f"rounded_towards({{}}, {_DIRECTIONS[word]})"
        elif word in ("rp", "rz") and of.startswith("ue8m0"):
            form = f"power_of_two_beside({{}}, {int(word == 'rp')})"
        elif word == "rna" and of == "tf32":
            form = "decode_f32(encode_f32({}) + 0x1000 & ~0x1fff)"
        elif word == "satfinite" and format_of(of)[1] <= 8:
            form = "{}"  # The narrow formats always saturate here.
        else:
            raise instruction.refused()
        values = [form.format(value) for value in values]
    return joined(values, of)


def _converted(instruction: Instruction, modifiers: list[str]) -> str:
    if len(instruction.types) != 2:
        raise instruction.refused()
    to, of = instruction.types
    if to == "tf32" and "rna" not in modifiers:
        raise instruction.refused()
    # Of two sources, the first goes to the upper half.
    values = [value for source in reversed(instruction.operands[1:]) for value in values_of(source, of)]
    if whole := next((word for word in modifiers if word in _TO_WHOLE), None):
        values, modifiers = (
            [f"{_TO_WHOLE[whole]}({values[0]})"],
            [word for word in modifiers if word != whole],
        )
    if not is_float(to) and (is_float(of) or modifiers == ["sat"]):
        return joined([f"to_{'un' * (to[0] != 's')}signed({values[0]}, {format_of(to)[1]})"], to)
    return _finished(instruction, values, to, modifiers)


def _test(instruction: Instruction, modifiers: list[str]) -> str:
    """A second target gets the opposite answer, or that for the upper half of a pair."""
    (targets, *sources), (test, *combination) = instruction.operands, modifiers
    if test not in _TESTS or not _COMBINATIONS.keys() >= set(combination):
        raise instruction.refused()
    further = f" {_COMBINATIONS[combination[0]]} {truth(sources.pop())}" if combination else ""
    lanes = zip(*(values_of(source, instruction.types[0]) for source in sources))
    answers = [f"({_TESTS[test].format(*lane)})" for lane in lanes]
    answers = [f"{answer}{further}" for answer in (*answers, f"!{answers[0]}")]
    assigned = (f"{bits_of(target)} = answers[{place}];" for place, target in enumerate(targets.split("|")))
    return f"{{ const int answers[] = {{{answers[0]}, {answers[1]}}}; {' '.join(assigned)} }}"


def _move(target: str, source: str, of: str) -> str:
    targets, sources, width = parts_of(target), parts_of(source), format_of(of)[1] * format_of(of)[2]
    part = width // len(sources)
    whole = " | ".join(f"{cut(bits_of(name), part)} << {place * part}" for place, name in enumerate(sources))
    part = width // len(targets)
    parts = (
        f"{bits_of(name)} = {cut(f'whole >> {place * part}', part)};" for place, name in enumerate(targets)
    )
    return f"{{ uint64_t whole = {whole}; {' '.join(parts)} }}"
