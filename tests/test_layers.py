"""A folder imports only from the folders below it."""

import ast
import subprocess
import sys

import pytest

from pytest_vllm_repro.support.paths import PACKAGE_DIR

LAYERS = "plugin cli search results verdict engine builds hardware logs models support guest".split()


def imports(layer):
    for path in (PACKAGE_DIR / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path.name, [*node.module.split("."), alias.name]) for alias in node.names)


def test_every_folder_has_a_place():
    assert {path.parent.name for path in PACKAGE_DIR.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    allowed = [] if layer == "guest" else LAYERS[LAYERS.index(layer) :]
    for file, (package, *rest) in imports(layer):
        assert package != "pytest_vllm_repro" or rest[0] in allowed, file
        assert package not in ("pytest", "_pytest") or layer == "plugin", file
        assert package not in ("vllm", "ray", "torch") or layer == "guest", file


def test_loading_the_plugin_imports_nothing_heavy():
    code = "import sys, pytest_vllm_repro.plugin; print(*{'httpx', 'psutil', 'jinja2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
