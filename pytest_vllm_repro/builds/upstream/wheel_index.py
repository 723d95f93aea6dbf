"""vLLM's own wheel index.

Since December 2025 a commit, release or `nightly` has a folder per variant. Before, it had one page,
which lists wheels whether they were built or not.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import urljoin

from packaging.version import Version

from pytest_vllm_repro.builds.host import CUDA_12, DEFAULT_CUDA, platform_of_variant
from pytest_vllm_repro.builds.upstream import web
from pytest_vllm_repro.builds.upstream.wheel import Wheel, best_wheel, wheel_at
from pytest_vllm_repro.builds.versions import variant_of

SETTING = "PYTEST_VLLM_REPRO_WHEEL_INDEX"
_UPSTREAM = "https://wheels.vllm.ai"
# A renamed copy of each old wheel, which no installer accepts.
_PLACEHOLDER = Version("1.0.0.dev")
# Main's default wheel moved to CUDA 13 while its versions read 0.19.x.
_SURELY_CUDA_12 = Version("0.19")


def find_wheel(ref: str, variant: str) -> Wheel | None:
    """The wheel for this host of `nightly`, a full hash or a release. Raises Unreachable."""
    for folder, is_default in _folders(ref, variant):
        listed = [wheel for wheel in _listed(f"{folder}vllm/") if _suits(wheel, variant, is_default)]
        while wheel := best_wheel(listed):
            if reply := web.fetch(wheel.url, SETTING, headers_only=True):
                return replace(wheel, uploaded=web.last_modified(reply), folder=folder)
            listed.remove(wheel)
    return None


def companion_pages(wheel: Wheel) -> tuple[str, ...]:
    """The other packages beside a ROCm wheel: the torch, Triton and kernels that it was built against."""
    return tuple(page for page in _subfolders(wheel.folder) if web.last_segment(page) != "vllm")


def _root() -> str:
    root = os.environ.get(SETTING) or _UPSTREAM
    return root.rstrip("/") if "://" in root else Path(root).absolute().as_uri()


def _folders(ref: str, variant: str) -> list[tuple[str, bool]]:
    """Where to look, best first, each with whether it is the ref's default folder."""
    default = f"{_root()}/{ref}/"
    if variant == "rocm":
        pages = _subfolders(f"{_root()}/rocm/{ref}/")
        # The index lists every variant that was ever published, and a retired one keeps its last wheel.
        found = {page: _rocm_version(page) for page in pages if web.last_segment(page).startswith("rocm")}
        return [(page, False) for page in sorted(found, key=found.__getitem__, reverse=True)]
    if variant.startswith("rocm"):
        return [(f"{_root()}/rocm/{ref}/{variant}/", False)]
    if variant == DEFAULT_CUDA:
        return [(default, True)]
    return [(f"{default}{'cu129' if variant == CUDA_12 else variant}/", False), (default, True)]


def _rocm_version(page: str) -> tuple[int, str]:
    """Return the major version and the other digits: rocm721 is 7.2.1, and rocm101 is 10.1."""
    digits = re.sub(r"\D", "", web.last_segment(page)) or "0"
    width = 2 if digits[0] in "1234" else 1
    return int(digits[:width]), digits[width:]


def _subfolders(page: str) -> list[str]:
    reply = web.fetch(page, SETTING)
    found = [file["url"] for file in web.listed_files(reply, page)] if reply else []
    return [url for url in found if url.endswith("/") and url.count("/") > page.count("/")]


def _listed(page: str) -> list[Wheel]:
    if reply := web.fetch(page, SETTING):
        urls = [file["url"] for file in web.listed_files(reply, page)]
    elif reply := web.fetch(f"{page}metadata.json", SETTING):
        try:
            urls = [urljoin(page, entry.get("url") or entry["path"]) for entry in reply.json()]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise web.Unreachable(f"The wheel index's metadata.json is malformed. Check {SETTING}.") from None
    else:
        urls = []
    return [wheel for wheel in map(wheel_at, urls) if wheel and wheel.version != _PLACEHOLDER]


def _suits(wheel: Wheel, variant: str, is_default: bool) -> bool:
    named = variant_of(wheel.version)
    if named and platform_of_variant(named) != platform_of_variant(variant):
        return False
    if not is_default or variant == DEFAULT_CUDA:
        return True
    if variant == CUDA_12:
        return named.startswith("cu12") if named else wheel.version < _SURELY_CUDA_12
    return named == variant
