"""Chooses the builds that `vllm-repro builds prune` removes, and removes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pytest_vllm_repro.builds.cache import installed as cache
from pytest_vllm_repro.builds.cache.entry import entries
from pytest_vllm_repro.builds.cache.installed import DiskMeter, InstalledBuild
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.errors import BadInput


@dataclass(frozen=True)
class Pruned:
    removed: list[InstalledBuild]
    in_use: list[InstalledBuild]  # chosen, but left in place
    freed: int  # bytes


def prune(names: Sequence[str], unused_days: float, *, dry_run: bool) -> Pruned:
    """Removes the named builds; with no names, those that are broken or have not been used for so long."""
    meter = DiskMeter()
    installed = cache.installed_builds(meter)
    if names:
        named = {build.entry for name in names for build in _named(name, installed)}
        chosen = [build for build in installed if build.entry in named]
    else:
        chosen = [
            cached
            for cached in installed
            if cached.state not in ("ready", "not checked") or _days(cached.last_used) >= unused_days
        ]
    if dry_run:
        removed = [build for build in chosen if not build.in_use]
        freed = cache.freed_by({build.entry for build in removed}, meter)
    else:
        before = cache.cache_size(meter)
        removed = [build for build in chosen if cache.remove(build.entry)]
        for entry in [] if names else [*entries("extras"), *entries("models")]:
            if _days(cache.last_used(entry)) >= unused_days:
                cache.remove(entry)
        cache.sweep_downloads()
        freed = max(before - cache.cache_size(), 0)
    return Pruned(removed, [build for build in chosen if build not in removed], freed)


def _named(name: str, installed: Sequence[InstalledBuild]) -> list[InstalledBuild]:
    """By what the list shows, which works even when a wheel's file is gone, or else as a spec."""
    found = [cached for cached in installed if name in (cached.label, cached.manifest and cached.manifest.id)]
    if not found:
        meant = cache.entries_of(parse_spec(name))
        found = [cached for cached in installed if cached.entry in meant]
    if not found:
        raise BadInput(f"{parse_spec(name).label} is not installed. `vllm-repro builds list` shows what is.")
    return found


def _days(since: str) -> float:
    return max((datetime.now(UTC) - datetime.fromisoformat(since)).total_seconds() / 86400, 0)
