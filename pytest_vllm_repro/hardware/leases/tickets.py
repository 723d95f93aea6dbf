"""Who waits for what and who holds what: one folder for each lease, readable by everyone.

A ticket's folder is locked by pytest, the lease guard and the supervisors, so the kernel knows whether
any of them lives. It holds `ticket.json` and one journal for each process tree.
"""

import contextlib
import fcntl
import os
import pwd
import secrets
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import msgspec
from filelock import lock_descriptor

from pytest_vllm_repro.guest.journal import write_json
from pytest_vllm_repro.hardware.leases.locks import lock_folder, make_lock_folder

_FILE = "ticket.json"
_LITTER_SECONDS = 60


@dataclass
class Claim:
    holder: str
    pid: int
    since: float  # of the wait, then of the lease
    count: int
    groups: list[list[str]] = field(default_factory=list)
    overtaken: int = 0
    insists: bool = False
    held: dict[str, int] = field(default_factory=dict)  # lock name -> bytes in use when it was taken
    ended: float | None = None


@dataclass
class Ticket:
    folder: Path
    claim: Claim
    uid: int
    touched: float = 0.0
    alive: bool = True

    def save(self) -> None:
        write_json(str(self.folder / _FILE), asdict(self.claim))

    def touch(self) -> None:
        os.utime(self.folder)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def journals(self) -> list[Path]:
        return sorted(self.folder.glob("tree-*.json"))

    def who(self) -> str:
        try:
            user = pwd.getpwuid(self.uid).pw_name
        except KeyError:
            user = f"uid {self.uid}"
        holder = "".join(letter if letter.isprintable() else "?" for letter in self.claim.holder[:200])
        return f"{holder} ({user}, pid {self.claim.pid})"


def open_ticket(holder: str, count: int) -> tuple[Ticket, int]:
    """Return a new ticket, not yet saved, and the descriptor that keeps it alive."""
    folder = make_lock_folder() / f"lease-{secrets.token_hex(8)}"
    folder.mkdir(0o755)
    folder.chmod(0o755)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    lock_descriptor(descriptor, poll_interval=0.002)
    return Ticket(folder, Claim(holder, os.getpid(), time.time(), count), os.geteuid()), descriptor


def read_tickets() -> list[Ticket]:
    """Return all tickets, oldest first."""
    tickets = filter(None, map(read_ticket, lock_folder().glob("lease-*")))
    return sorted(tickets, key=lambda ticket: (ticket.claim.since, ticket.folder.name))


@contextlib.contextmanager
def adopted(ticket: Ticket) -> Iterator[bool]:
    """Yield whether this process is now the only one that tidies up after a dead ticket."""
    try:
        descriptor = os.open(ticket.folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        yield False
        return
    try:
        yield lock_descriptor(descriptor, blocking=False) and ticket.folder.exists()
    finally:
        os.close(descriptor)


def read_ticket(folder: Path) -> Ticket | None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        # Asked before reading: a ticket that is dead then cannot change any more.
        alive = _is_locked(descriptor)
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    try:
        claim = msgspec.json.decode((folder / _FILE).read_bytes(), type=Claim)
        return Ticket(folder, claim, status.st_uid, status.st_mtime, alive)
    except (OSError, msgspec.DecodeError):
        # Half made, half removed or damaged. The device locks still hold, and litter is swept later.
        is_litter = not alive and time.time() - status.st_mtime > _LITTER_SECONDS
        unknown = Claim("an unknown run", 0, status.st_mtime, 0)
        return Ticket(folder, unknown, status.st_uid, status.st_mtime, False) if is_litter else None


def _is_locked(descriptor: int) -> bool:
    try:
        # Shared, so that onlookers do not take each other for the owner.
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False
