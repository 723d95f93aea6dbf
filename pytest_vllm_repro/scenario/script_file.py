"""What the text of a script tells before it runs."""

import ast
import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.scenario.sizes import DEVICE_SIZES, device_count
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import Limits, read_bytes

_LIMITS = Limits(size=16 << 20)
_GIVES_A_VERDICT = re.compile(r"_?exit|quit|abort|assert\w*|check_\w+")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


@dataclass(frozen=True)
class ScriptFile:
    path: Path
    tree: ast.Module
    helpers: tuple[Path, ...]
    """The modules beside it that it imports, also through one another."""
    words: frozenset[str]
    """Every name, attribute, keyword, import and string, in it and in its helpers."""
    checks_values: bool
    """It or a helper can fail on what vLLM answers."""

    @property
    def devices(self) -> int:
        """The number of devices, as far as literal keywords such as `tensor_parallel_size=2` tell."""
        sizes: dict[str, int] = {}
        for node in ast.walk(self.tree):
            if isinstance(node, ast.keyword) and node.arg in DEVICE_SIZES:
                size = getattr(node.value, "value", None)
                sizes[node.arg] = max(sizes.get(node.arg, 1), size if isinstance(size, int) else 1)
        return device_count(sizes)

    @property
    def why_not_warm(self) -> str | None:
        if not self.words.isdisjoint(("environ", "putenv", "load_dotenv")):
            return "the script may set variables that vLLM reads when it is imported"
        guarded = [inner for node in self.tree.body if isinstance(node, ast.If) for inner in node.body]
        if "vllm" not in _imports([*self.tree.body, *guarded]):
            return "the script does not import vLLM at its top level"
        return None


def is_script(path: Path) -> bool:
    """Return whether it is a Python file with no tests, or one that imports vLLM and calls its own tests."""
    if path.suffix != ".py" or not path.is_file():
        return False
    try:
        tree = _parse(path)
    except BadInput:
        return not path.name.startswith("test_")
    imports, tests = _imports(ast.walk(tree)), _tests(tree)
    if "pytest_vllm_repro" in imports or not tests:
        return "pytest_vllm_repro" not in imports and ("vllm" in imports or not path.name.startswith("test_"))
    uses_fixture = any(isinstance(node, ast.arg) and node.arg.startswith("vllm_") for node in ast.walk(tree))
    is_called = any(isinstance(node, ast.Name) and node.id in tests for node in ast.walk(tree))
    return "vllm" in imports and is_called and not uses_fixture


def read_script(path: str | os.PathLike[str]) -> ScriptFile:
    """Raise BadInput for a file that cannot show anything about vLLM."""
    files, trees = [Path(path)], []
    for file in files:  # The list grows as imports are found.
        trees.append(_parse(file))
        beside = (file.parent / f"{name}.py" for name in sorted(_imports(ast.walk(trees[-1]))))
        files += [helper for helper in beside if helper.is_file() and helper not in files]
    values = (value for tree in trees for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    words = frozenset(value for value in values if isinstance(value, str))
    if not any("vllm" in word.lower() for word in words):
        raise BadInput(
            f"{path} never uses vLLM, so it can show nothing about it. A script imports vllm; "
            "for a client of a server, write a test with the vllm_serve fixture."
        )
    body = trees[0].body[bool(ast.get_docstring(trees[0])) :]
    kinds = {type(node) for node in body} - {ast.Import, ast.ImportFrom}
    if kinds and kinds <= set(_DEFINITIONS):
        raise BadInput(f"{path} only defines things, so nothing would run; add a call at its end")
    can_raise = any(isinstance(node, ast.Assert | ast.Raise) for tree in trees for node in ast.walk(tree))
    checks_values = can_raise or any(map(_GIVES_A_VERDICT.fullmatch, words))
    return ScriptFile(files[0].absolute(), trees[0], tuple(files[1:]), words, checks_values)


def _parse(path: Path) -> ast.Module:
    source = read_bytes(path, _LIMITS)
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, path.name, "exec", dont_inherit=True)  # Some mistakes show only here.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        where = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
        raise BadInput(
            f"{path} does not parse{where}: {getattr(error, 'msg', error)}. "
            "Keep only the Python code, and save it as UTF-8."
        ) from None


def _imports(nodes: Iterable[ast.AST]) -> set[str]:
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return {name.partition(".")[0] for name in names}


def _tests(tree: ast.Module) -> set[str]:
    defined = (node.name for node in tree.body if isinstance(node, _DEFINITIONS))
    return {name for name in defined if name.startswith(("test", "Test"))}
