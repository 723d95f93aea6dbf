"""Tells versions of a test apart, so that results of an earlier one are not pooled with today's."""

import ast
import hashlib
import os
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from pathlib import Path

# Measuring a bug changes its `affects`; that must not outdate the measurements.
_DESCRIPTIVE_KEYWORDS = frozenset({"affects", "title", "url", "reason"})
_DESCRIBED = ("Bug", "bug", "needs_vllm")
_NO_HELPERS = sys.stdlib_module_names | {"pytest", "pytest_vllm_repro", "vllm"}
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def source_digest(path: Path, function: str, fixtures: Collection[str] = ()) -> str:
    """Return a hash of the test, what its module shares, its helper modules and its fixtures' conftests.

    Other tests, comments, docstrings, layout and installed packages are left out.
    """
    shared, tests = _split(path)
    own = tests.get(function, [])
    texts = [_text(shared), "".join(map(_text, own))]
    files = [*_imported(path, [shared, *own]), *_conftests(path, fixtures)]
    if "vllm_script" in fixtures:
        # Without such a function the file is itself the script, and all of it counts.
        others = [] if own else [node for definition in tests.values() for node in definition]
        texts += map(_text, others)
        files += _scripts_named(path, [shared, *own])
    seen = {path}
    for file in files:  # The list grows as the helpers' own imports are found.
        if file not in seen:
            seen.add(file)
            try:
                shared, tests = _split(file)
            except (OSError, SyntaxError, ValueError):
                continue  # The test finds that out for itself, if it ever imports the file.
            # In a helper, a name that begins with "test" is a function like any other.
            others = (
                []
                if file.name.startswith("test_")
                else [node for definition in tests.values() for node in definition]
            )
            texts += filter(None, map(_text, [shared, *others]))
            files += _imported(file, [shared, *others])
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


@cache
def _split(path: Path) -> tuple[ast.Module, dict[str, list[_Function]]]:
    module = ast.parse(path.read_bytes())
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _DESCRIBED:
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _DESCRIPTIVE_KEYWORDS]
        elif isinstance(node, ast.Module | ast.ClassDef | _Function) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    tests: dict[str, list[_Function]] = {}
    classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
    scopes: list[ast.Module | ast.ClassDef] = [module, *classes]
    for scope in scopes:
        own = [node for node in scope.body if isinstance(node, _Function) and node.name.startswith("test")]
        for test in own:
            tests.setdefault(test.name, []).append(test)
        taken = set(own)
        scope.body = [node for node in scope.body if node not in taken]
    return module, tests


@cache
def _text(code: ast.AST) -> str:
    return ast.unparse(code)


def _scripts_named(path: Path, parts: Iterable[ast.AST]) -> list[Path]:
    values = (node.value for part in parts for node in ast.walk(part) if isinstance(node, ast.Constant))
    names = [value for value in values if isinstance(value, str) and value.endswith(".py")]
    return [
        file for name in names for file in (path.parent / name, Path(name).absolute()) if os.path.isfile(file)
    ]


def _conftests(path: Path, fixtures: Collection[str]) -> Iterator[Path]:
    """Return the conftest files that define or import one of the fixtures."""
    for file in filter(os.path.isfile, (folder / "conftest.py" for folder in path.parents)):
        try:
            nodes = ast.walk(_split(file)[0])
        except (OSError, SyntaxError, ValueError):
            continue
        if any(isinstance(node, _Function | ast.alias) and node.name in fixtures for node in nodes):
            yield file


def _imported(path: Path, parts: Iterable[ast.AST]) -> list[Path]:
    return [file for part in parts for file in _imported_by(path, part)]


@cache
def _imported_by(path: Path, code: ast.AST) -> list[Path]:
    """Found without importing anything, so that an import inside a function counts too."""
    installed = ("site-packages", "dist-packages", Path(sysconfig.get_path("stdlib")).name)
    roots = [
        path.parent,
        *(Path(folder).absolute() for folder in sys.path if Path(folder).name not in installed),
    ]
    files: list[Path] = []
    for node in ast.walk(code):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            for alias in node.names:
                names = ".".join(filter(None, (module, alias.name))).split(".")
                if level:
                    for package in path.parents[level - 1 : level]:
                        files += _files_along([package], names) or [package / "__init__.py"]
                elif names[0] not in _NO_HELPERS:
                    files += _files_along(roots, names)
    return files


def _files_along(roots: Iterable[Path], names: list[str]) -> list[Path]:
    """Return the files of `a` and of `a.b` for the module `a.b`, under the first root that has any."""
    for root in roots:
        stems = [root.joinpath(*names[: count + 1]) for count in range(len(names))]
        files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
        if found := list(filter(os.path.isfile, files)):
            return found
    return []
