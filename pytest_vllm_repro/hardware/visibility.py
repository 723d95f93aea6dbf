"""The caller's choice of devices, read as the GPU runtimes read it."""

import re
from collections.abc import Sequence


def select(value: str | None, uuids: Sequence[str]) -> list[int]:
    """Return positions in `uuids` that a `*_VISIBLE_DEVICES` value shows, in its order.

    Entries are indices or unique UUID prefixes. The first invalid entry ends the list, and a
    repeated one makes all of it invalid.
    """
    if value is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in value.split(","):
        position = _position(entry.strip(), uuids)
        if position is None:
            break
        if position in chosen:
            return []
        chosen.append(position)
    return chosen


def _position(entry: str, uuids: Sequence[str]) -> int | None:
    if re.fullmatch(r"\+?[0-9]{1,9}", entry):
        return int(entry) if int(entry) < len(uuids) else None
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    matches = [at for at, uuid in enumerate(uuids) if uuid.lower().startswith(entry.lower())]
    return matches[0] if len(matches) == 1 else None
