"""TCP ports that no other lease on this host is given."""

import os
import secrets
import socket
from pathlib import Path

from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.hardware.leases.locks import try_lock_all, unusable
from pytest_vllm_repro.support.errors import Blocked

_BLOCK = 32  # ports to a lock
_FIRST = 20000  # Ray's own defaults end at 19999
_TORCH = range(29400, 29600)  # default rendezvous ports of torch.distributed and vLLM


def reserve_ports(lease: Lease, count: int = 1) -> range:
    """Return consecutive ports that are free now, and reserved until the lease ends."""
    for start in _starts(count):
        # Any place in the locked blocks will do, and chance keeps apart runs that share no locks.
        first = start + secrets.randbelow(-count % _BLOCK + 1)
        ports = range(first, first + count)
        try:
            descriptors = try_lock_all([f"ports-{port}" for port in range(start, start + count, _BLOCK)])
        except OSError as error:
            raise unusable(error) from error
        if descriptors and all(map(_is_free, ports)):
            lease.descriptors += descriptors
            return ports
        for descriptor in descriptors or ():
            os.close(descriptor)
    raise Blocked(f"found no {count} consecutive free TCP ports from {_FIRST} up")


def _starts(count: int) -> list[int]:
    starts = range(_FIRST, 65536 - count, _BLOCK)
    ephemeral = _ephemeral_range()
    span = count + -count % _BLOCK
    calm = [at for at in starts if not any(_overlap(range(at, at + span), r) for r in (ephemeral, _TORCH))]
    # At random, so that runs which do not share a lease folder seldom meet.
    choices = calm or list(starts)
    secrets.SystemRandom().shuffle(choices)
    return choices


def _ephemeral_range() -> range:
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except (OSError, ValueError):
        low, high = 32768, 60999
    return range(low, high + 1)


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _is_free(port: int) -> bool:
    # Bound and never listening. The wildcard address clashes with a user of the port on any address.
    with socket.socket() as probe:
        try:
            probe.bind(("", port))
        except OSError:
            return False
    return True
