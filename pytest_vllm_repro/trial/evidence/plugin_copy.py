"""Packs the part of the plugin that `repro.sh` runs, so that it judges with the same code and no install."""

import importlib.util
import io
import re
import sys
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from pytest_vllm_repro.support.paths import PACKAGE_DIR

PLUGIN_COPY = "replay/plugin.zip"

_PACKAGE = PACKAGE_DIR.name
_ENTRY = f"{_PACKAGE}.trial.replay.start"
# Only a test's own code needs this one, and it takes httpx from the build.
_IMPORTED_LATER = f"{_PACKAGE}.guest.replay.body"
_FROM_THE_BUILD = ("httpx",)
# A failure before the replay has begun must not exit with 1 either.
_MAIN = f"""import sys, traceback
try:
    from {_ENTRY} import start
except Exception:
    traceback.print_exc()
    sys.exit(2)
start()
"""
# Parsing fifty modules would cost each pytest run more than all else that the evidence takes.
_TOP_LEVEL_IMPORT = re.compile(r"(?m)^(?:import ([\w.]+)|from ([\w.]+) import (\([^)]*|.*))")


@cache
def plugin_copy() -> bytes:
    """Return a zip archive of plain source files, which Python can run."""
    files = {"__main__.py": _MAIN.encode(), f"{_PACKAGE}/__init__.py": b""}
    for table in PACKAGE_DIR.glob("verdict/remedies/*.toml"):
        files[str(table.relative_to(PACKAGE_DIR.parent))] = table.read_bytes()
    modules = dict.fromkeys([_PACKAGE])
    waiting = [_ENTRY, _IMPORTED_LATER]
    while waiting:
        if (module := waiting.pop()) not in modules and (found := _source_of(module)):
            modules[module], (name, source) = None, found
            files[name] = source
            if "/" in name:  # A folder in an archive is a package only with this file.
                files.setdefault(str(Path(name).with_name("__init__.py")), b"")
            waiting += _imports(str(Path(name).parent).replace("/", "."), source.decode())
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _source_of(module: str) -> tuple[str, bytes] | None:
    """Return the module's path in the archive and its text, or None if Python or the build has it."""
    top, path = module.partition(".")[0], module.replace(".", "/")
    if not top or top in sys.stdlib_module_names or top in _FROM_THE_BUILD:
        return None
    spec = importlib.util.find_spec(top)
    assert spec
    assert spec.origin
    root = Path(spec.origin).parents[spec.submodule_search_locations is not None]
    names = (name for name in (f"{path}.py", f"{path}/__init__.py") if (root / name).is_file())
    return next(((name, (root / name).read_bytes()) for name in names), None)


def _imports(package: str, source: str) -> Iterator[str]:
    """Yield every name that may be a module which this source needs as it is loaded."""
    yield from (package, package.rpartition(".")[0])
    for plain, origin, names in _TOP_LEVEL_IMPORT.findall(source):
        module = plain or importlib.util.resolve_name(origin, package)
        yield module
        yield from (f"{module}.{name}" for name in re.findall(r"\b[a-z_]\w*", names))
