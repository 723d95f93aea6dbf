"""Looks each fact up in a build's source. Nothing of vLLM is imported or run."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pytest_vllm_repro.facts import failures, lines, names, preloaded  # noqa: F401  These declare the facts.
from pytest_vllm_repro.facts.fact import DECLARED, GAP, Fact
from pytest_vllm_repro.facts.fact import is_newer_than_checked as is_newer_than_checked

FACTS = tuple(dict.fromkeys(DECLARED))

_BETWEEN_LITERALS = re.compile(r'" *(?:#.*)?\n\s*f?"')
# Prometheus adds these endings to a counter and a histogram.
_SAMPLE_ENDING = re.compile(r"_(?:total|count)$")


def broken_facts(package: Path, release: str) -> list[str]:
    """Name each fact that should hold for `release`, and that the `vllm` folder `package` contradicts."""
    source = BuildSource(package)
    return [
        f"{fact.kind} {fact.name!r}" for fact in FACTS if fact.holds_for(release) and not source.has(fact)
    ]


class BuildSource:
    def __init__(self, package: Path) -> None:
        self._package = package
        self._texts = {
            file: _BETWEEN_LITERALS.sub("", file.read_text(encoding="utf-8", errors="replace"))
            for file in package.rglob("*.py")
        }
        self._strings: dict[Path, list[str]] = {}

    def has(self, fact: Fact) -> bool:
        name = fact.name
        if fact.kind == "log line":
            pattern = ".*".join(map(re.escape, filter(None, name.split(GAP))))
            return self._has_string(pattern, clue=pattern)
        if fact.kind == "process title":
            return self._has_string(rf"^{name}(?:$|_)", clue="set_process_title")
        if fact.kind == "metric":
            family = _SAMPLE_ENDING.sub("", name)
            return self._has_string(f"^{family}(?:_total)?$", clue=f'name="{family}')
        if fact.kind == "function":
            return any(f"def {name}(" in text for text in self._texts.values())
        if fact.kind == "variable":
            return f'"{name}"' in self._texts.get(self._package / "envs.py", "")
        if fact.kind == "file":
            return (self._package.parent / name).exists()
        module, _, attribute = name.partition(":")
        path = self._package.parent.joinpath(*module.split("."))
        file = next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.exists()), None)
        return file is not None and (not attribute or attribute in _defined_names(_parse(file)))

    def _has_string(self, pattern: str, clue: str) -> bool:
        """Return whether a string matches, in a file whose text matches `clue`. No docstring counts."""
        has_clue = re.compile(clue).search
        for file in (file for file, text in self._texts.items() if has_clue(text)):
            if file not in self._strings:
                self._strings[file] = list(_strings(_parse(file)))
            if any(re.search(pattern, string, re.DOTALL) for string in self._strings[file]):
                return True
        return False


def _parse(file: Path) -> ast.AST:
    with suppress(SyntaxError):  # The build's Python may be newer than ours.
        return ast.parse(file.read_bytes())
    return ast.Module([], [])


def _strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant):
        yield str(node.value)
    elif isinstance(node, ast.JoinedStr):
        yield "".join(str(part.value) if isinstance(part, ast.Constant) else GAP for part in node.values)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from _strings(child)


def _defined_names(scope: ast.AST) -> Iterator[str]:
    """Yield the names that a module defines or imports, and those of its classes as `Class.name`."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{name}" for name in _defined_names(node))
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _defined_names(node)
