"""Takes the layout of people's machines out of results that will be published."""

import re
from functools import lru_cache

from pytest_vllm_repro.records.store import Stored

# Any absolute path but the routes that `vllm serve` answers, and the devices and kernel files of every Linux.
# A progress bar does not end its line, so a path may come right after its rate.
_PATH = re.compile(
    r"(?:(?<![\w./<)\]}~*…-])|(?<=://)|(?<=/s\])|(?<=/it\]))/(?!(?:v\d|dev|proc|sys)/)((?:[\w.@+~%-]+/)+)"
)
_PACKAGES = re.compile(r"(?:^|/)(?:site|dist)-packages/(.*)")


def hide_paths(text: str) -> str:
    """Keep each path's last part, and all that follows `site-packages`."""
    return _PATH.sub(lambda found: _shorten(found[1]), text)


@lru_cache(maxsize=1024)
def _shorten(folders: str) -> str:
    inside = _PACKAGES.search(folders)
    return "…/" + (inside[1] if inside else "")


def without_paths(stored: Stored) -> Stored:
    record = stored.record
    record["build"]["spec"] = hide_paths(record["build"]["spec"])
    record["reason"] = record["reason"] and hide_paths(record["reason"])
    record["command"] = hide_paths(record.get("command") or "")
    record["notes"] = [hide_paths(note) for note in record.get("notes") or ()]
    if excerpt := record.get("excerpt"):
        record["excerpt"] = hide_paths(excerpt)
    if cause := record["cause"]:
        cause["message"] = hide_paths(cause["message"])
        cause["frames"] = [hide_paths(frame) for frame in cause.get("frames") or ()]
    return stored
