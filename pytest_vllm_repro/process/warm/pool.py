"""The folder in which a run's fork servers are found."""

import contextlib
import os
import secrets
import shutil
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.guest import procfs
from pytest_vllm_repro.guest.fork_server import LOG, RETIRE

_TICK_SECONDS = 0.01
_LEAVING_SECONDS = 5


@dataclass(frozen=True)
class ForkServerPool:
    """A private folder with a folder for each fork server. They end with the owner, however that ends."""

    folder: Path
    owner: tuple[int, int] | None
    """A pid and its start time. Without one, a server ends when it has been idle for a while."""

    @classmethod
    def create(cls) -> "ForkServerPool":
        """Return a pool that this process owns. Its folder is made with the first fork server."""
        me = procfs.stat(os.getpid())
        assert me
        # Not under TMPDIR: a socket's path must be short.
        return cls(Path("/tmp", f"vr-warm-{secrets.token_hex(6)}"), (os.getpid(), me.start))

    @classmethod
    def parse(cls, text: str) -> "ForkServerPool":
        pid, start, folder = text.split(":", 2)
        return cls(Path(folder), (int(pid), int(start)))

    def __str__(self) -> str:
        assert self.owner
        return f"{self.owner[0]}:{self.owner[1]}:{self.folder}"

    @property
    def is_private(self) -> bool:
        """Return whether the folder is ours alone.

        Its name is public, and requests hold the caller's keys.
        """
        try:
            status = self.folder.lstat()
        except OSError:
            return False
        return status.st_uid == os.geteuid() and status.st_mode == stat.S_IFDIR | 0o700

    def make_private(self) -> bool:
        """Make the folder if it is not there, and return whether it is ours alone."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700)
        return self.is_private

    def servers(self) -> list[Path]:
        """Return the fork servers, the most recently used first."""
        used = {}
        for server in self.folder.glob("*"):
            with contextlib.suppress(OSError):
                if not (server / RETIRE).exists():
                    used[server] = (server / LOG).stat().st_mtime_ns
        return sorted(used, key=used.__getitem__, reverse=True)

    def retire(self, servers: Sequence[Path]) -> None:
        """End fork servers. The engines that were forked from them run on."""
        for server in servers:
            with contextlib.suppress(OSError):
                (server / RETIRE).touch()

    def close(self) -> None:
        if not self.is_private:
            return
        self.retire(self.servers())
        deadline = time.monotonic() + _LEAVING_SECONDS
        while any(self.folder.glob("*")) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        shutil.rmtree(self.folder, ignore_errors=True)
