"""A spec once nothing about it can move: exactly what to install."""

from dataclasses import dataclass, field

from packaging.version import Version

from pytest_vllm_repro.builds.host import Platform


@dataclass(frozen=True)
class Source:
    identity: str  # equal sources share one cached environment
    requirement: str = field(repr=False)  # for uv; it may hold credentials
    pythons: tuple[str, ...]  # best first
    version: Version | None = None  # what must be found after installing
    release: Version | None = None
    platform: Platform | None = None
    # Dependencies are resolved as of the first of these at which they can be. None, or none: today.
    dates: tuple[str | None, ...] = ()
    published: str | None = None
    commit: str | None = None
    committed: str | None = None
    releases_before: tuple[Version, ...] = ()
    torch_variant: str | None = None  # a folder of PyTorch's index, where the pin on torch names none
    find_links: tuple[str, ...] = ()
    refresh: bool = False  # the file behind its address may have changed since uv cached it
    notes: tuple[str, ...] = ()
