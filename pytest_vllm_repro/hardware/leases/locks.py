"""The folder in which all users of a host meet, and the locks in it."""

import contextlib
import os
import re
from pathlib import Path

from filelock import lock_descriptor

from pytest_vllm_repro.support.errors import Blocked

# Not TMPDIR, which differs between users and jobs.
_DEFAULT = "/tmp/pytest-vllm-repro-locks"


def lock_folder() -> Path:
    return Path(os.environ.get("PYTEST_VLLM_REPRO_LOCKS") or _DEFAULT).expanduser().absolute()


def make_lock_folder() -> Path:
    folder = lock_folder()
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder


def unusable(error: OSError) -> Blocked:
    return Blocked(
        f"cannot use the lease folder {lock_folder()}: {error}. Make it writable by all users (mode 1777), "
        "or point PYTEST_VLLM_REPRO_LOCKS at a folder on a local disk that all runs on this host share."
    )


def try_lock(key: str) -> int | None:
    """Return a descriptor that holds the lock until it and every inherited copy of it are closed."""
    path = lock_folder() / (re.sub(r"[^\w-]", "_", key) + ".lock")
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o644)  # whatever the umask
    except FileExistsError:
        try:
            # Without O_CREAT, which Linux refuses on another user's file in a sticky folder.
            descriptor = os.open(path, flags)
        except PermissionError:
            return None  # Its maker has not reached fchmod.
    if lock_descriptor(descriptor, blocking=False):
        return descriptor
    os.close(descriptor)
    return None


def try_lock_all(keys: list[str]) -> list[int] | None:
    """Take all of the locks or none, without waiting, so that takers cannot deadlock."""
    with contextlib.ExitStack() as undo:
        descriptors = []
        for key in keys:
            if (descriptor := try_lock(key)) is None:
                return None
            undo.callback(os.close, descriptor)
            descriptors.append(descriptor)
        undo.pop_all()
    return descriptors
