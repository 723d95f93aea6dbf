"""C for one element: its type, its arithmetic and its conversions.

Integers and pointers are held unsigned, so that they wrap. Narrow floats are held as `float`, and are rounded
after every operation.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from .parse import Operation

# `{0}` is an operand as it is held, and `{s0}` the same with its sign.
_EXPRESSIONS = {
    **{name: f"(uint64_t){{0}} {sign} {{1}}" for name, sign in zip(("addi", "subi", "muli"), "+-*")},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in zip(("andi", "ori", "xori"), "&|^")},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in zip(("addf", "subf", "mulf", "divf"), "+-*/")},
    **dict.fromkeys(("extui", "trunci", "extf", "truncf", "uitofp", "int_to_ptr", "ptr_to_int"), "{0}"),
    **dict.fromkeys(("extsi", "sitofp", "index_cast"), "{s0}"),
    "fp_to_fp": "{0}",
    "fptosi": "to_signed({0}, {result_bits})",
    "fptoui": "to_unsigned({0}, {result_bits})",
    "divsi": "divide_signed({s0}, {s1})",
    "remsi": "remainder_signed({s0}, {s1})",
    "divui": "{1} ? {0} / {1} : ~0ull",
    "remui": "{1} ? {0} % {1} : {0}",
    "shli": "{1} < {bits} ? (uint64_t){0} << {1} : 0",
    "shrui": "{1} < {bits} ? {0} >> {1} : 0",
    "shrsi": "{s0} >> ({1} < {bits} ? {1} : {bits} - 1)",
    "mulhiui": "({double_width}){0} * {1} >> {bits}",
    "absi": "{s0} < 0 ? -{0} : {0}",
    "minsi": "{s0} < {s1} ? {0} : {1}",
    "maxsi": "{s0} > {s1} ? {0} : {1}",
    "minui": "{0} < {1} ? {0} : {1}",
    "maxui": "{0} > {1} ? {0} : {1}",
    "minnumf": "{0} < {1} || {1} != {1} ? {0} : {1}",
    "maxnumf": "{0} > {1} || {1} != {1} ? {0} : {1}",
    "minimumf": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "maximumf": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "negf": "-{0}",
    "remf": "fmod({0}, {1})",
    "absf": "fabs({0})",
    "clampf": "fmin(fmax({0}, {1}), {2})",
    "precise_divf": "{0} / {1}",
    "precise_sqrt": "sqrt({0})",
    "select": "{0} ? {1} : {2}",
}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# libdevice's names are the C library's after `__nv_` or `__nv_fast_`, but for these.
_LIBDEVICE = {
    "isnanf": "{0} != {0}",
    "isnand": "{0} != {0}",
    "isinff": "!!isinf({0})",
    "isinfd": "!!isinf({0})",
    "finitef": "!!isfinite({0})",
    "isfinited": "!!isfinite({0})",
    "signbitf": "!!signbit({0})",
    "signbitd": "!!signbit({0})",
    "fdividef": "{0} / {1}",
    "fdiv_rn": "{0} / {1}",
    "powif": "powf({0}, {s1})",
    "popc": "__builtin_popcount({0})",
    "clz": "{0} ? __builtin_clz({0}) : 32",
    "ffs": "__builtin_ffs({0})",
}
_C_LIBRARY = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|r?sqrt|cbrt|erfc?|[lt]gamma|pow|hypot|fma|fmod|fabs"
    r"|fmin|fmax|copysign|floor|ceil|trunc|l{0,2}r(ou|i)n[dt]|nearbyint)f?"
)


def bits(element: str) -> int:
    return 64 if element[0] == "*" else int(re.findall(r"\d+", element)[0])


def is_float(element: str) -> bool:
    return element[0] in "fb"


def stored_type(element: str) -> str:
    return f"uint{max(bits(element), 8)}_t"


def held_type(element: str) -> str:
    return ("double" if element == "f64" else "float") if is_float(element) else stored_type(element)


def decoded(stored: str, element: str) -> str:
    return f"decode_{element}({stored})" if is_float(element) else stored


def encoded(held: str, element: str) -> str:
    return f"encode_{element}({held})" if is_float(element) else held


def narrowed(expression: str, element: str) -> str:
    if element == "i1":
        return f"(({expression}) & 1)"
    if is_float(element) and bits(element) < 32:
        return decoded(encoded(expression, element), element)
    return f"({held_type(element)})({expression})"


def signed(held: str, element: str) -> str:
    return f"(-(int8_t){held})" if element == "i1" else f"(int{bits(element)}_t){held}"


def literal(text: str, element: str) -> str:
    if is_float(element):
        return decoded(text, element) if text.startswith("0x") else narrowed(text, element)
    return narrowed({"true": "1", "false": "0"}.get(text, f"{text}ull"), element)


def expression(operation: Operation, operands: Sequence[str], elements: Sequence[str], result: str) -> str:
    """One element of an elementwise operation's result. `elements` are the operands' types."""
    dialect, _, name = operation.name.partition(".")
    if name == "bitcast":
        return decoded(encoded(operands[0], elements[0]), result)
    if name == "addptr":
        return (
            f"{operands[0]} + (int64_t){signed(operands[1], elements[1])} * {max(bits(result[1:]) // 8, 1)}"
        )
    if name in ("cmpi", "cmpf"):
        form = _comparison(operation.keyword, is_float(elements[0]))
    elif name in _EXPRESSIONS and "rtz" not in operation.text:
        form = _EXPRESSIONS[name]
    elif dialect == "math":
        form = _call(name if result == "f64" else f"{name}f", len(operands))
    elif name == "extern_elementwise":
        form = _call(re.sub(r"^__nv_(fast_)?", "", operation.strings[-1]), len(operands))
    else:
        raise NotImplementedError(f"{operation.name} {' '.join(operation.strings)}")
    facts = {f"s{place}": signed(*operand) for place, operand in enumerate(zip(operands, elements))}
    width = bits(elements[0])
    double_width = "uint64_t" if width < 64 else "unsigned __int128"
    text = form.format(*operands, **facts, bits=width, result_bits=bits(result), double_width=double_width)
    return narrowed(text, result)


def _call(function: str, arity: int) -> str:
    if _C_LIBRARY.fullmatch(function):
        return f"{function}({', '.join(f'{{{place}}}' for place in range(arity))})"
    if function not in _LIBDEVICE:
        raise NotImplementedError(f"libdevice's {function}")
    return _LIBDEVICE[function]


def _comparison(predicate: str, of_floats: bool) -> str:
    if not of_floats:
        operands = ("{s0}", "{s1}") if predicate[0] == "s" else ("{0}", "{1}")
        return f" {RELATIONS[predicate[-2:]]} ".join(operands)
    unordered = "({0} != {0} | {1} != {1})"
    if predicate in ("uno", "ord"):
        return unordered if predicate == "uno" else f"!{unordered}"
    relation = f"({{0}} {RELATIONS[predicate[1:]]} {{1}})"
    return f"{unordered} | {relation}" if predicate[0] == "u" else f"!{unordered} & {relation}"
