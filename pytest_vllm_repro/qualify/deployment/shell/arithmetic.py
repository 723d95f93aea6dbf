"""Computes the shell's arithmetic on whole numbers that are known."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

_NAME = re.compile(r"\b[A-Za-z_]\w*")
_ASSIGNED = re.compile(
    r"([A-Za-z_]\w*)(?:\[[^]]*\])?\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*(\w+)"
)
_LONGEST = 200


def _divide(left: int, right: int) -> int:
    """Divide as the shell does, rounding towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def assigned_names(expression: str) -> list[str]:
    if len(expression) > _LONGEST:
        return _NAME.findall(expression)
    return [after or before for after, before in _ASSIGNED.findall(expression)]


def compute(expression: str, value_of: Callable[[str], str]) -> int | None:
    """Return the value of `+ - * / %` and single comparisons, or None for anything else."""
    if len(expression) > _LONGEST or assigned_names(expression):
        return None
    text = _NAME.sub(lambda name: f"({value_of(name[0])[:_LONGEST]})", expression)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = _value(ast.parse(" ".join(text.split()), mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError, RecursionError):
        return None
    return result if abs(result) < 1 << 63 else None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=sign, operand=operand):
            return int(_OPERATORS[type(sign)](_value(operand)))
        case ast.BinOp(left=left, op=operation, right=right):
            return int(_OPERATORS[type(operation)](_value(left), _value(right)))
        case ast.Compare(left=left, ops=[comparison], comparators=[right]):
            return int(_OPERATORS[type(comparison)](_value(left), _value(right)))
    raise ValueError("not simple arithmetic")
