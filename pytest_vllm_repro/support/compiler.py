"""Runs the C compiler and binutils, with which simulated cards and their builds are made."""

import os
import shutil
import subprocess
from pathlib import Path

from pytest_vllm_repro.support.errors import BadInput, Blocked


def c_compiler() -> str:
    wanted = os.environ.get("CC")
    found = next(filter(None, map(shutil.which, [wanted] if wanted else ["gcc", "clang", "cc"])), None)
    if found is None:
        problem = f"CC names {wanted!r}, which is not a program" if wanted else "there is none on PATH"
        raise BadInput(
            f"a simulated card needs a C compiler, and {problem}. "
            "Install one, as with `apt-get install gcc libc6-dev`, or set CC to its path."
        )
    return found


def run_tool(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", None) or str(error)
        raise Blocked(
            f"the simulated card could not be compiled: {detail.strip()[-1500:]}\n"
            "It needs a C compiler, binutils and the C library's headers: `apt-get install gcc libc6-dev`."
        ) from None
