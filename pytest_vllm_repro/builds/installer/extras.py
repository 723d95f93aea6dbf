"""Further packages for a build, in a folder of their own."""

import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.builds.cache.entry import CacheEntry, writing_to_cache
from pytest_vllm_repro.builds.cache.restored import note_checksums
from pytest_vllm_repro.builds.installer.uv import NoSolution, as_of, run_uv
from pytest_vllm_repro.builds.spec import learn_credentials, without_credentials
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import cache_dir


def ensure_extras(build: Build, requirements: Sequence[str], progress: Callable[[str], None]) -> Path:
    """A folder for PYTHONPATH with these packages and whatever they need that the build lacks."""
    wanted = sorted({str(_parse(text)) for text in requirements})
    label = without_credentials(", ".join(wanted))
    entry = CacheEntry(cache_dir() / "extras" / f"{build.id}-{digest(wanted)}")
    site = entry.folder / "site"
    with writing_to_cache(label):
        entry.hold()
        if not site.exists():
            with entry.changing(on_wait=lambda: progress(f"waiting for another install of {label}")):
                if not site.exists():
                    progress(f"{build.spec.label}: adding {label}")
                    _install(build, wanted, site, f"add {label} to {build.spec.label}")
    return site


def target_options(build: Build) -> list[str]:
    """How uv learns what the packages must suit. It cannot ask an interpreter inside an image."""
    if build.image is None:
        return [f"--python={build.python}"]
    return [f"--python={sys.executable}", *image_target(build)]


def image_target(build: Build) -> list[str]:
    # Ubuntu 20.04, the oldest base of vLLM's images, has glibc 2.31.
    return [
        f"--python-version={build.python_version}",
        f"--python-platform={platform.machine()}-manylinux_2_31",
    ]


def _parse(text: str) -> Requirement:
    learn_credentials(text)
    try:
        return Requirement(text)
    except InvalidRequirement:
        shown = without_credentials(text)
        raise BadInput(f"{shown!r} is not a requirement. Write one such as 'nixl>=0.7'.") from None


def _install(build: Build, wanted: list[str], site: Path, doing: str) -> None:
    draft = site.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    compiled = [] if build.image else ["--compile-bytecode"]
    if missing := _missing(build, wanted, doing):
        run_uv(
            ["pip", "install", *target_options(build), "--target", draft, "--no-deps", *compiled],
            requirements=missing,
            doing=doing,
        )
    note_checksums(draft, draft)
    draft.rename(site)


def _missing(build: Build, wanted: list[str], doing: str) -> list[str]:
    """Resolves against the build's own versions, and as of its date where that is possible."""
    if not wanted:
        return []
    kept = dict(build.packages)
    for requirement in map(Requirement, wanted):
        name = canonicalize_name(requirement.name)
        if name in kept and (
            requirement.url or not requirement.specifier.contains(kept[name], prereleases=True)
        ):
            del kept[name]  # the folder comes first on the path, so its copy wins
    # No index has these, or their own requirements are settled already.
    settled = {
        "vllm",
        build.distribution,
        "torch",
        *build.urls,
        *(name for name in kept if "+" in kept[name]),
    }
    with tempfile.TemporaryDirectory(prefix="vllm-extras-") as folder:
        pins, excluded, output = Path(folder, "pins"), Path(folder, "excluded"), Path(folder, "output.txt")
        pins.write_text("".join(f"{name}=={kept[name]}\n" for name in kept.keys() - settled))
        excluded.write_text("\n".join(settled & {"vllm", *kept}))
        command: list[str | Path] = ["pip", "compile", "-", *target_options(build), "-o", output]
        command += ["--constraints", pins, "--excludes", excluded, "--no-header", "--no-annotate"]
        try:
            run_uv([*command, *as_of(build.dependencies_as_of)], requirements=wanted, doing=doing)
        except NoSolution:
            run_uv(command, requirements=wanted, doing=doing)
        lines = output.read_text().splitlines()
    return [line for line in lines if line and canonicalize_name(Requirement(line).name) not in kept]
