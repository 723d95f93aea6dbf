"""Tells versions of a test apart, so that results of an earlier one are not pooled with today's."""

import ast
import hashlib
from functools import cache
from pathlib import Path

# Measuring a bug changes its `affects`; that must not outdate the measurements.
_DESCRIPTIVE_KEYWORDS = frozenset({"affects", "title", "url", "reason"})
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def source_digest(path: Path, function: str) -> str:
    """Of the test and all that its module shares, without other tests, comments, docstrings or layout."""
    shared, tests = _split(path)
    return hashlib.sha256(f"{shared}\n{tests.get(function, '')}".encode()).hexdigest()[:12]


@cache
def _split(path: Path) -> tuple[str, dict[str, str]]:
    module = ast.parse(path.read_bytes())
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in (
            "Bug",
            "bug",
            "needs_vllm",
        ):
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _DESCRIPTIVE_KEYWORDS]
        elif isinstance(node, ast.Module | ast.ClassDef | _Function) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    tests: dict[str, str] = {}
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    scopes: list[ast.Module | ast.ClassDef] = [module, *classes]
    for scope in scopes:
        own = [node for node in scope.body if isinstance(node, _Function) and node.name.startswith("test")]
        for test in own:
            tests[test.name] = tests.get(test.name, "") + ast.unparse(test)
        taken = set(own)
        scope.body = [node for node in scope.body if node not in taken]
    return ast.unparse(module), tests
