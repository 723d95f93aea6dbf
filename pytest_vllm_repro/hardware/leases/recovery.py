"""The end of a lease: it lasts until its processes are gone and its memory is back."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pytest_vllm_repro.guest.journal import Journal
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import MIB
from pytest_vllm_repro.hardware.inventory import inventory, usage
from pytest_vllm_repro.hardware.leases.tickets import Ticket, adopted, read_ticket, read_tickets
from pytest_vllm_repro.support.paths import PACKAGE_DIR

RECOVERY_SECONDS = 120.0
_DRIFT = 256 * MIB
_FINISH = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import finish; finish(sys.argv[2])"
_SUPERVISORS_SECONDS = 3


def unrecovered(ticket: Ticket) -> dict[str, int]:
    """Return the ticket's devices that are not as it found them, with the memory in use when it did."""
    behind = {}
    for key, before in ticket.claim.held.items():
        now = usage(key)
        if now and (now.pids or now.used > before + _DRIFT):
            behind[key] = before
    return behind


def settle(ticket: Ticket, patience: float) -> bool:
    """End what is left of a lease of this user. Return True once nothing is, and the ticket is gone."""
    journals = filter(None, (Journal.load(str(path), trusted=True) for path in ticket.journals()))
    # Processes go before the lease's folders, in which they may still be writing.
    in_order = sorted(journals, key=lambda journal: not journal.processes)
    survivors = [journal for journal in in_order if not journal.sweep(patience)]
    held = ticket.claim.held if survivors else unrecovered(ticket)
    if not held and not survivors:
        ticket.remove()
        return True
    if ticket.claim.ended is None or held != ticket.claim.held:
        ticket.claim.held = held
        ticket.claim.ended = ticket.claim.ended or time.time()
        ticket.save()
    return False


def standing_tickets() -> list[Ticket]:
    """Return the tickets that still count, after tidying up behind those whose owners are dead."""
    return [ticket for ticket in read_tickets() if ticket.alive or not _is_over(ticket)]


def sweep_abandoned() -> list[str]:
    """Clean up after this user's killed runs, and return the holders of the leases that it found."""
    inventory()
    mine = [ticket for ticket in read_tickets() if not ticket.alive and ticket.uid == os.geteuid()]
    for ticket in mine:
        _is_over(ticket, patience=10)
    return [ticket.who() for ticket in mine]


def _is_over(ticket: Ticket, patience: float = 0.5) -> bool:
    if ticket.uid == os.geteuid():
        with adopted(ticket) as mine:
            return mine and settle(ticket, patience)
    # Another user's journal is only read: its processes and files are not ours to touch.
    journals = filter(None, (Journal.load(str(path), trusted=False) for path in ticket.journals()))
    if any(journal.survivors() for journal in journals):
        return False
    if time.time() - ticket.touched > RECOVERY_SECONDS:
        return True  # whatever is on its devices now counts as outside use
    ticket.claim.held = unrecovered(ticket)
    return not ticket.claim.held


def survivor_env() -> dict[str, str]:
    """Return an environment without a GitHub runner's mark, by which a job's processes are killed."""
    return {name: value for name, value in os.environ.items() if name != "RUNNER_TRACKING_ID"}


def start_lease_guard(folder: Path, descriptors: Sequence[int]) -> subprocess.Popen[bytes]:
    """Start a shell that waits on a pipe, and finishes the lease if pytest is killed."""
    finish = [sys.executable, "-P", "-c", _FINISH, str(PACKAGE_DIR.parent), str(folder)]
    return subprocess.Popen(
        ["/bin/sh", "-c", 'read -r _; exec "$@"', "lease-guard", *finish],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env=survivor_env(),
        pass_fds=descriptors,
        start_new_session=True,
    )


def finish(folder: str) -> None:
    if (ticket := read_ticket(Path(folder))) is None:
        return
    began = time.monotonic()
    if not ticket.claim.held.keys() <= set(cpu.slots()):
        inventory()  # so that the GPUs' memory can be watched
    # A supervisor knows its tree better than its journal does, so it goes first.
    while any(journal.with_suffix(".events").exists() for journal in ticket.journals()):
        if time.monotonic() - began > _SUPERVISORS_SECONDS:
            break
        time.sleep(0.02)
    while not settle(ticket, patience=1) and time.monotonic() - began < RECOVERY_SECONDS:
        time.sleep(0.1)
