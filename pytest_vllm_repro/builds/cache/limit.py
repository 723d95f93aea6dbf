"""Keeps the cache within its size limit, and refuses an install that the disk cannot hold."""

import os
from collections.abc import Callable, Sequence

from pytest_vllm_repro.builds.cache import installed as cache
from pytest_vllm_repro.builds.cache.entry import MORE_SPACE, Manifest, free_bytes
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.paths import cache_dir

SETTING = "PYTEST_VLLM_REPRO_CACHE_GB"
_DEFAULT_GB = 50
# With this many bytes to spare, any build fits, and no sizes need be looked up.
_LARGEST_BUILD = 12e9


def limit_bytes() -> float:
    text = os.environ.get(SETTING) or str(_DEFAULT_GB)
    if not text.replace(".", "", 1).isdecimal():
        raise BadInput(f"{SETTING} is {text!r}. Set it to a number of gigabytes, such as {_DEFAULT_GB}.")
    return float(text) * 1e9


def make_room(
    label: str, needed_beside: Callable[[Sequence[Manifest]], int], progress: Callable[[str], None]
) -> None:
    """Remove the least recently used builds until a new one fits, or raise Blocked and remove none.

    `needed_beside` gives the bytes that the new build adds to these, with which it shares files.
    """
    meter = cache.DiskMeter()
    builds = cache.installed_builds(meter)
    used, limit = cache.freed_by({build.entry for build in builds if not build.is_kept}, meter), limit_bytes()
    if min(free_bytes(), limit - used) >= _LARGEST_BUILD:
        return
    if free_bytes() < needed_beside([build.manifest for build in builds if build.manifest]):
        cache.sweep_downloads()  # What an interrupted install has downloaded would count twice.
    free = free_bytes()
    spare = [build for build in builds if not build.in_use and not build.is_kept]
    for count in range(len(spare) + 1):
        going = spare[:count]
        freed = cache.freed_by({build.entry for build in going}, meter)
        needed = needed_beside([build.manifest for build in builds if build.manifest and build not in going])
        if needed <= free + freed and used - freed + needed <= limit:
            break
    if needed > free + freed:
        raise Blocked(
            f"Cannot install {label}. It needs about {needed / 1e9:.1f} GB more, and the disk of "
            f"{cache_dir()} has {(free + freed) / 1e9:.1f} GB for it. {MORE_SPACE}"
        )
    for build in going:
        if cache.remove(build.entry):
            progress(f"removed {build.label}, last used on {build.last_used[:10]}, to make room")
    if going:
        cache.sweep_downloads()
