"""One ticket's wait for its devices."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import GIB, MIB, Usage
from pytest_vllm_repro.hardware.inventory import usage
from pytest_vllm_repro.hardware.leases import recovery
from pytest_vllm_repro.hardware.leases.fairness import QueuedRequest, plan
from pytest_vllm_repro.hardware.leases.locks import try_lock_all
from pytest_vllm_repro.hardware.leases.tickets import Ticket
from pytest_vllm_repro.support.errors import Blocked

_GLANCE_SECONDS = 0.01
_GLANCES_TO_A_LOOK = 25
_FIRST_REPORT_SECONDS = 1
_REPORT_SECONDS = 30
_SILENT_SECONDS = 10  # a waiter this silent is suspended, and loses its turn
_IDLE_BYTES = GIB  # drivers keep some memory on a GPU that nobody uses


@dataclass(frozen=True)
class LeaseRequest:
    what: str  # "2 GPUs"
    count: int
    titles: dict[str, str]  # lock name -> how messages name it, in order of preference
    kinds: dict[str, str]  # lock name -> the same text for identical devices
    ram_gib: float = 0


@dataclass
class _View:
    """The host at one moment."""

    tickets: list[Ticket]
    taken: dict[str, str] = field(default_factory=dict)  # lock name -> why, for each of the three
    outside: dict[str, str] = field(default_factory=dict)
    aside: dict[str, str] = field(default_factory=dict)


class Waiter:
    def __init__(self, ticket: Ticket, request: LeaseRequest, on_wait: Callable[[str], None]) -> None:
        self._ticket = ticket
        self._request = request
        self._on_wait = on_wait
        self._overtakers: set[str] = set()
        self._queued_behind: set[str] = set()
        self.notes: list[str] = []
        self.neighbours = 0  # devices that others held or wanted at the last look

    def wait(self, timeout: float) -> list[int]:
        """Wait for devices, fill the ticket's `held`, and return the descriptors of the locks."""
        began = time.monotonic()
        self._ticket.save()
        folder = self._ticket.folder.parent
        report_at = began + _FIRST_REPORT_SECONDS
        while True:
            stamp = os.stat(folder).st_mtime_ns
            view = self._look()
            self._give_up_if_hopeless(view)
            self._publish(view, impatient=time.monotonic() - began > timeout / 4)
            keys = self._my_share(view)
            if keys and (descriptors := self._take(keys)):
                return descriptors
            if (now := time.monotonic()) - began >= timeout:
                raise Blocked(f"waited {timeout:g} s for {self._request.what}: {self._explain(view)}")
            if now >= report_at:
                left = began + timeout - now
                self._on_wait(f"waiting up to {left:.0f} s for {self._request.what}: {self._explain(view)}")
                report_at = now + _REPORT_SECONDS
            # A ticket that comes or goes changes the folder, which is far cheaper to watch than to read.
            for _ in range(_GLANCES_TO_A_LOOK):
                time.sleep(_GLANCE_SECONDS)
                if keys or os.stat(folder).st_mtime_ns != stamp:
                    break

    def _look(self) -> _View:
        view = _View([t for t in recovery.standing_tickets() if t.folder != self._ticket.folder])
        for ticket in view.tickets:
            ended = ticket.claim.ended
            for key in ticket.claim.held:
                if ended is None:
                    state = "held by" if ticket.alive else "still used by the killed run of"
                    view.taken[key] = f"{state} {ticket.who()} since {_clock(ticket.claim.since)}"
                elif time.time() - ended < recovery.RECOVERY_SECONDS:
                    view.taken[key] = f"recovering from {ticket.who()} since {_clock(ended)}"
                else:
                    view.aside[key] = (
                        f"set aside: it did not recover within {recovery.RECOVERY_SECONDS:g} s "
                        f"of the end of {ticket.who()} at {_clock(ended)}"
                    )
        short_of_ram = self._short_of_ram()
        # RAM that other leases use will come back, so the wait for it keeps its place in the queue.
        lacking_ram = view.taken if view.taken.keys() & self._request.titles.keys() else view.outside
        for key in self._request.titles:
            if key in view.taken or key in view.aside:
                continue
            now = usage(key) or Usage()
            if now.lost:
                view.aside[key] = f"set aside: the driver says {now.lost!r}"
            elif reason := _outside_use(now):
                view.outside[key] = reason
            elif short_of_ram:
                lacking_ram[key] = short_of_ram
        return view

    def _short_of_ram(self) -> str | None:
        needed = self._request.ram_gib
        if needed and (available := cpu.available_ram_gib()) < needed:
            return f"short of RAM ({available:.1f} GiB available, {needed:g} needed)"
        return None

    def _give_up_if_hopeless(self, view: _View) -> None:
        titles = self._request.titles
        messages = [f"{titles[key]} is {why}" for key, why in view.aside.items() if key in titles]
        if len(titles) - len(messages) < self._request.count:
            raise Blocked(f"needs {self._request.what}, but {'; '.join(messages)}")
        self.notes += [message for message in messages if message not in self.notes]

    def _publish(self, view: _View, *, impatient: bool) -> None:
        claim, titles = self._ticket.claim, self._request.titles
        for other in view.tickets:
            name = other.folder.name
            if not other.claim.held and other.claim.since < claim.since:
                self._queued_behind.add(name)
            elif other.claim.since > claim.since and other.claim.held.keys() & titles.keys():
                self._overtakers.add(name)
        overtaken = len(self._overtakers - self._queued_behind)
        insists = impatient or overtaken >= len(titles)
        healthy = [key for key in titles if key not in view.aside]
        groups = [[key for key in group if key not in view.outside] for group in self._alike(healthy)]
        if (groups, overtaken, insists) != (claim.groups, claim.overtaken, claim.insists):
            claim.groups, claim.overtaken, claim.insists = groups, overtaken, insists
            self._ticket.save()
        self._ticket.touch()

    def _alike(self, keys: list[str]) -> list[list[str]]:
        """Return sets of identical devices, or one mixed set if none of those is large enough."""
        kinds = defaultdict(list)
        for key in keys:
            kinds[self._request.kinds[key]].append(key)
        return [group for group in kinds.values() if len(group) >= self._request.count] or [keys]

    def _my_share(self, view: _View) -> list[str] | None:
        queue = sorted([*_waiting(view.tickets), self._ticket], key=lambda t: (t.claim.since, t.folder.name))
        wishes = [QueuedRequest(t.folder.name, t.claim.count, t.claim.groups, t.claim.insists) for t in queue]
        wanted = {key for wish in wishes for group in wish.groups for key in group}
        self.neighbours = sum(
            t.claim.count
            for t in view.tickets
            if self._request.titles.keys() & {key for group in t.claim.groups for key in group}
        )
        free = wanted - view.taken.keys() - view.outside.keys() - view.aside.keys()
        return plan(wishes, free).get(self._ticket.folder.name)

    def _take(self, keys: list[str]) -> list[int] | None:
        if (descriptors := try_lock_all(keys)) is None:
            return None
        claim = self._ticket.claim
        try:
            # A whole lease may have begun and been killed since the last look.
            view = self._look()
            if not any(key in view.taken or key in view.outside or key in view.aside for key in keys):
                claim.held = {key: (usage(key) or Usage()).used for key in keys}
                claim.since = time.time()
                self._ticket.save()
                kept, descriptors = descriptors, []
                return kept
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return None

    def _explain(self, view: _View) -> str:
        by_reason = defaultdict(list)
        for key, title in self._request.titles.items():
            if reason := view.aside.get(key) or view.taken.get(key) or view.outside.get(key):
                by_reason[reason].append(title)
        parts = [f"{', '.join(titles)} {reason}" for reason, titles in by_reason.items()]
        ahead = [t for t in _waiting(view.tickets) if t.claim.since < self._ticket.claim.since]
        if ahead:
            parts.append(f"{len(ahead)} ahead in the queue, first {ahead[0].who()}")
        return "; ".join(parts) or "another process has the lock"


def _waiting(tickets: Iterable[Ticket]) -> list[Ticket]:
    recent = time.time() - _SILENT_SECONDS
    return [t for t in tickets if t.alive and not t.claim.held and t.touched > recent]


def _outside_use(now: Usage) -> str | None:
    if not now.pids and now.used <= _IDLE_BYTES:
        return None
    facts = [f"pid {pid}" for pid in now.pids[:3]] + ([f"{now.used // MIB} MiB"] if now.used else [])
    return f"in use outside any lease ({', '.join(facts)})"


def _clock(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))
