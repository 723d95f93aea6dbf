"""Compiles the libraries that stand where a slim build has left one out. Using one blocks the trial."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_repro.support.compiler import c_compiler, run_tool

_PRELUDE = r"""
#include <stdio.h>
__attribute__((weak)) int unsimulated_call(const char *name);
static int left_out(const char *name) {
    if (unsimulated_call) return unsimulated_call(name);
    fprintf(stderr, "vllm-repro: this build is for simulated cards only, and lacks %s\n", name);
    return 801; /* CUDA's "not supported" */
}
"""
# torch and FlashInfer ask for these in order to choose kernels.
_CUDNN_ANSWERS = {
    "cudnnGetVersion": "size_t NAME(void) { return CUDNN_VERSION; }",
    "cudnnGetMaxDeviceVersion": "size_t NAME(void) { return CUDNN_MAX_DEVICE_VERSION; }",
    "cudnnGetProperty": "int NAME(int part, int *value) "
    "{ *value = (int[]){CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL}[part]; return 0; }",
}
_NAMES_AN_ERROR = re.compile(r"Get(Error|Status)(Name|String)$")


def write_api_stub(library: Path, headers: Sequence[Path]) -> None:
    """Export the functions that the headers declare for this library, such as `cufft...` for libcufft."""
    prefix = re.escape(library.name.removeprefix("lib").partition(".")[0])
    declared = re.compile(rf"\b({prefix}[A-Z]\w+)\s*\(")
    names = {name for header in headers for name in declared.findall(header.read_text("latin-1"))}
    versions = [f'#include "{header}"' for header in headers if header.name == "cudnn_version.h"]
    _compile(library, [*versions, *map(_definition, sorted(names))])


def write_unloadable_stub(library: Path) -> None:
    name = re.sub(r"[^\w.-]", "_", library.name)
    _compile(
        library, [f'__attribute__((constructor)) static void load(void) {{ left_out("dlopen({name})"); }}']
    )


def _definition(name: str) -> str:
    if name in _CUDNN_ANSWERS:
        return _CUDNN_ANSWERS[name].replace("NAME", name)
    if _NAMES_AN_ERROR.search(name):
        return f'const char *{name}(void) {{ return "not simulated"; }}'
    return f'int {name}(void) {{ return left_out("{name}"); }}'


def _compile(library: Path, definitions: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="vllm-stub-") as folder:
        source = Path(folder, "stub.c")
        source.write_text("\n".join([_PRELUDE, *definitions, ""]))
        # NVIDIA's symbols carry their library's name as their version.
        linking = f"-Wl,-soname,{library.name},--default-symver"
        run_tool(c_compiler(), "-shared", "-fPIC", "-w", linking, source, "-o", library)
