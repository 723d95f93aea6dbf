"""A process tree in a container. Its supervisor runs in there too, and sees every exit as on the host.

The container shares the host's pids and runs as the caller, so everything else in `ProcessTree` holds.
"""

import contextlib
import json
import secrets
import select
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_vllm_repro.builds.build import Image
from pytest_vllm_repro.builds.container_engine import LABEL, mount
from pytest_vllm_repro.builds.image import read_greeting
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.hardware.leases.recovery import survivor_env
from pytest_vllm_repro.process.container.devices import device_options
from pytest_vllm_repro.process.container.files import needed_paths, working_directory
from pytest_vllm_repro.process.tree import ProcessTree, cleanup_journal

_START_SECONDS = 300
_REMOVE_SECONDS = 30


class ContainerTree(ProcessTree):
    def __init__(
        self,
        image: Image,
        argv: Sequence[str],
        *,
        env: Mapping[str, str],
        log: Path,
        lease: Lease,
        scratch: Path,
    ) -> None:
        self._image = image
        self._client: subprocess.Popen[bytes] | None = None
        self._removing = threading.Lock()
        self._name = f"{LABEL}-{secrets.token_hex(6)}"
        # The supervisor cannot remove its own container, so this is not in the supervisor's journal.
        self._removal = cleanup_journal(lease, [[image.engine.program, "rm", "--force", self._name]])
        self._removed = False
        cwd = working_directory(image, argv[1:])
        own = [value for name, value in env.items() if image.env.get(name) != value and name != "HOME"]
        self._paths = needed_paths(image, [*argv[1:], *own, str(lease.folder), str(cwd or "")])
        super().__init__(argv, env=env, log=log, lease=lease, scratch=scratch, cwd=cwd)

    def _start_supervisor(self, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        """Start the container. No descriptor passes into it, so the lease guard keeps the locks."""
        image, engine = self._image, self._image.engine
        options = [
            f"--name={self._name}",
            *device_options(engine, self._lease.devices),
            *map(mount, self._paths),
            *image.writable_mounts,
        ]
        self._removal.save()
        with tempfile.TemporaryFile() as errors:
            client = self._client = subprocess.Popen(
                engine.run_guest(image.id, plan["argv"][0], ["supervise"], options),
                stdin=subprocess.PIPE,  # The environment holds keys, which `docker inspect` would show.
                stdout=subprocess.PIPE,
                stderr=errors,
                env=survivor_env(),
                start_new_session=True,
            )
            assert client.stdin
            assert client.stdout
            with client.stdin, client.stdout:
                answered = select.select([client.stdout], [], [], _START_SECONDS)[0]
                first_line = client.stdout.readline().decode(errors="replace") if answered else ""
                if greeting := read_greeting(first_line):
                    client.stdin.write(json.dumps(plan).encode() + b"\n")
                    return int(greeting["pid"])
            self._await_client()
            errors.seek(0)
            said = errors.read().decode(errors="replace") if answered else f"no start in {_START_SECONDS} s"
        raise engine.failure(f"start {image.name}", said, f"Make `{engine.name} run` work with it")

    def stop(self) -> None:
        super().stop()
        with self._removing:
            if self._client and not self._removed:
                self._await_client()
                self._removal.sweep(patience=0)
                self._removed = True

    def _await_client(self) -> None:
        """Wait for the runtime's client, which can leave half a container if it is killed."""
        assert self._client
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._client.wait(_REMOVE_SECONDS)
        self._client.kill()
        self._client.wait()
