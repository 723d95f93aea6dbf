"""Asks an interpreter what vLLM it has, and whether that imports."""

import json
import os
import platform as host
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from pytest_vllm_repro.builds.build import Build, vllm_alias
from pytest_vllm_repro.builds.host import Platform
from pytest_vllm_repro.builds.spec import Spec, without_credentials
from pytest_vllm_repro.builds.versions import commit_of, platform_of_package, release_of
from pytest_vllm_repro.support.commands import capture
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import GUEST_DIR

_TIMEOUT = 900
# vLLM only warns of this, and its engines then die of a missing operator. A GPU's libraries may be absent
# from the host that installs a build for another.
_KERNELS_UNLOADED = re.compile(
    r"Failed to import from vllm\._C\w*\b.*?\bImportError\(.(?:\S*/)?(?!lib(?:cu|nv|amd|hip|roc))"
    r"([\w.+-]+: (?:version \S+ not found|undefined symbol: \w+|cannot open shared object file))"
)
_FIXES = (
    (r"FFmpeg|libtorchcodec|libav(util|codec)", "Install FFmpeg's libraries (apt install ffmpeg)"),
    (r"libcuda\.so", "Run it on a host with an NVIDIA driver"),
    (r"libnuma\.so", "Install libnuma (apt install libnuma1)"),
    (r"lib(GL|xcb|glib-2\.0)\.so", "Install OpenCV's system libraries (apt install libgl1 libglib2.0-0)"),
    (r"(GLIBCXX|CXXABI)_\S+ not found", "Put a newer libstdc++ on LD_LIBRARY_PATH"),
    (r"GLIBC_\S+ not found", "Run it on a newer Linux"),
    (r"SIGILL", "Run it on a CPU that has the instructions it was compiled for"),
    (r"SIGKILL|MemoryError", "Free some memory and try again"),
    (r"cannot open shared object file", "Install the system package that has this library"),
)


class _NoAnswer(Exception):
    """Says why."""


@dataclass(frozen=True)
class Description:
    """See `describe` in guest/probe.py."""

    python: str
    prefix: str
    site: str
    packages: dict[str, str]
    origins: dict[str, dict[str, Any]]
    distribution: str | None
    folder: str | None
    content: str | None
    modified: bool
    entry_modules: list[str]

    @property
    def version(self) -> Version:
        try:
            return Version(self.packages[self.distribution or ""])
        except (KeyError, TypeError, InvalidVersion):
            raise Blocked(
                f"The vLLM in {self.folder} has no package metadata with a valid version. "
                "Install it with pip or uv (-e for a checkout)."
            ) from None

    @property
    def platform(self) -> Platform:
        if named := platform_of_package(self.distribution or "", self.version):
            return named
        torch = self.packages.get("torch", "")
        return "cpu" if "+cpu" in torch else "rocm" if "+rocm" in torch else "cuda"

    @property
    def urls(self) -> dict[str, str]:
        """Where the packages that are not from an index came from, in requirement syntax."""
        return {
            name: without_credentials(
                f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
                if (vcs := origin.get("vcs_info"))
                else origin["url"]
            )
            for name, origin in self.origins.items()
        }

    def as_build(self, build_id: str, spec: Spec, python: Path) -> Build:
        """For an environment that we did not install."""
        origin = self.origins.get(self.distribution or "vllm", {})
        is_changed = self.modified or "vcs_info" in origin or "dir_info" in origin
        edited = "vLLM's files were edited after it was installed, so it does not count as a release."
        return Build(
            id=build_id,
            spec=spec,
            version=str(self.version),
            python=python,
            platform=self.platform,
            release=None if is_changed else release_of(self.version),
            packages=self.packages,
            commit=origin.get("vcs_info", {}).get("commit_id", commit_of(self.version)),
            notes=(edited,) if self.modified else (),
            python_version=self.python,
            distribution=self.distribution or "vllm",
            urls=self.urls,
        )

    def write_alias(self, site: Path) -> None:
        folder, metadata = vllm_alias(str(self.version), self.platform)
        (site / folder).mkdir(parents=True, exist_ok=True)
        (site / folder / "METADATA").write_text(metadata)


def engine_env(prefix: Path, platform: Platform) -> dict[str, str]:
    openmp = prefix / "lib" / "libiomp5.so"
    if platform != "cpu" or host.machine() != "x86_64" or not openmp.exists():
        return {}
    if " " in str(openmp):
        # LD_PRELOAD is split at spaces.
        return {"LD_PRELOAD": openmp.name, "LD_LIBRARY_PATH": str(openmp.parent)}
    return {"LD_PRELOAD": str(openmp)}


def describe(python: Path, *, managed: bool) -> Description:
    try:
        return Description(**_run(python, "describe", {}, managed)[0])
    except _NoAnswer as error:
        raise Blocked(f"{python} does not work as Python 3.9 or later: {error}. Name another.") from None


def check_import(python: Path, label: str, env: Mapping[str, str], *, managed: bool) -> None:
    """Raises Blocked. In a managed build this also writes the bytecode that halves every later start."""
    try:
        answer, output = _run(python, "warm" if managed else "import", env, managed)
    except _NoAnswer as error:
        failure = details = str(error)
    else:
        if (found := import_failure(answer, output)) is None:
            return
        failure, details = found
    fixes = (f"{fix}, or name another build" for sign, fix in _FIXES if re.search(sign, details))
    fix = next(fixes, "Name another build" if managed else "Repair that environment")
    raise Blocked(
        without_credentials(
            f"{label} does not import: {failure}. {fix}. "
            f"To see it: {shlex.quote(str(python))} -c 'import vllm.entrypoints.cli.serve'"
        )
    )


def import_failure(answer: dict[str, Any], output: str) -> tuple[str, str] | None:
    """In one line and in full, from the probe's answer and what it printed."""
    if details := answer["error"]:
        where = answer["file"].rpartition("site-packages/")[2]
        return f"{details.strip().splitlines()[0][:300].rstrip('.: ')} (in {where})", details
    if unloaded := _KERNELS_UNLOADED.search(output):
        return f"its kernels do not load: {unloaded[1]}", unloaded[1]
    return None


def _run(python: Path, action: str, needs: Mapping[str, str], managed: bool) -> tuple[dict[str, Any], str]:
    """The probe's answer, and what it printed."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    if managed:
        for name in ("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONPATH", "PYTHONHOME"):
            env.pop(name, None)
    else:
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    env |= {name: os.pathsep.join(filter(None, (value, env.get(name)))) for name, value in needs.items()}
    env |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    with tempfile.TemporaryDirectory(prefix="vllm-probe-") as folder:
        output = Path(folder, "answer.json")
        try:
            done = capture([python, GUEST_DIR / "probe.py", action, output], _TIMEOUT, env=env, cwd=folder)
        except subprocess.TimeoutExpired:
            raise _NoAnswer(f"it was still running after {_TIMEOUT} s") from None
        except OSError as error:
            raise _NoAnswer(error.strerror) from None
        if output.exists() and output.stat().st_size:
            return json.loads(output.read_text()), done.stdout + done.stderr
    if done.returncode < 0:
        raise _NoAnswer(f"Python was killed by {signal.Signals(-done.returncode).name}")
    lines = done.stderr.strip().splitlines()
    raise _NoAnswer(lines[-1][:300] if lines else f"it exited with status {done.returncode} and no answer")
