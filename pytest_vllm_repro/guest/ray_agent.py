"""The actor that stands for pytest on one node of a Ray cluster. It runs in that node's own interpreter."""

from __future__ import annotations

import contextlib
import fcntl
import os
import platform
import re
import shutil
import stat
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

_REMOVE_FOLDER = 'exec 3<&0; (read _ <&3; sleep 2; rm -rf -- "$1") &'
# The start time tells a worker from a stranger with its pid. The list is opened before its folder can go.
_KILL_WORKERS = """
exec 3<&0 4<"$1"
(read _ <&3; sleep 2; while read pid start <&4; do
  stat=$(cat "/proc/$pid/stat") && set -- ${stat##*) } && [ "${20}" = "$start" ] && kill -KILL "$pid"
done) &
"""
_MOST_LOG_BYTES = 1 << 22


class Agent:
    def __init__(self) -> None:
        self._raylet = os.getppid()
        self._born = time.time()
        self._janitors: list[subprocess.Popen[bytes]] = []

    def describe(self, ip: str) -> dict[str, Any]:
        import psutil  # Ray brings its own copy.

        interfaces = [
            name for name, found in psutil.net_if_addrs().items() if any(one.address == ip for one in found)
        ]
        settings = {name: value for name, value in os.environ.items() if name.startswith("VLLM_")}
        return {
            "python": sys.executable,
            "machine": platform.machine(),
            "host_ip": settings.pop("VLLM_HOST_IP", ip),
            "interface": os.environ.get("GLOO_SOCKET_IFNAME") or next(iter(interfaces), "lo"),
            "settings": sorted(settings),
        }

    def claim(self, folder: str) -> None:
        """Make a private folder that goes when this actor does. It is there already on pytest's host."""
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            found = os.lstat(folder)
            if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
                raise PermissionError(
                    f"{folder} belongs to another user than Ray's; run pytest as the user who started Ray"
                ) from None
            return
        self._after_this_actor(_REMOVE_FOLDER, folder)

    def guard(self, pid_file: str) -> None:
        """Have the workers killed when this actor ends. One that waits for its peer would never leave."""
        Path(pid_file).touch()
        self._after_this_actor(_KILL_WORKERS, pid_file)

    def _after_this_actor(self, script: str, path: str) -> None:
        """Run code when this actor ends, in a detached process that learns of it from its closed input."""
        null = subprocess.DEVNULL
        command = ["sh", "-fc", script, "sh", path]
        self._janitors.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=null, stderr=null, start_new_session=True)
        )
        self._janitors[-1].wait()

    def write(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            path = Path(name)
            if not (path.exists() and path.read_bytes() == content):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def run(self, command: list[str], env: dict[str, str], inherit: tuple[int, ...] = ()) -> str:
        done = subprocess.run(
            command,
            env={**os.environ, **env},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            pass_fds=inherit,
        )
        if done.returncode:
            raise RuntimeError(" ".join(done.stderr.split())[-600:] or f"exit status {done.returncode}")
        return done.stdout

    def installed(self, name: str) -> str | None:
        folder = _build_folder(name)
        python = folder / "venv" / "bin" / "python"
        return str(python) if (folder / "ready").exists() and python.exists() else None

    def install(self, name: str, script: str) -> str | None:
        folder = _build_folder(name)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{folder}.lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.installed(name):
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    # The script holds the lock too, as it may outlive this actor.
                    self.run(["bash", script], {"VENV": str(folder / "venv")}, (lock.fileno(),))
                except RuntimeError:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
                (folder / "ready").touch()
        return self.installed(name)

    def status(self, pid_file: str, offsets: dict[str, int]) -> dict[str, Any]:
        """Return the workers that our launcher started here, and what their logs hold beyond `offsets`."""
        import ray

        if os.getppid() != self._raylet:
            raise RuntimeError("its raylet has died")
        pids = Path(pid_file).read_text().split()[::2] if os.path.exists(pid_file) else []
        folder = Path(ray._private.worker._global_node.get_logs_dir_path())
        logs = {}
        for log in (log for pid in pids for log in folder.glob(f"worker-*-{pid}.*")):
            with contextlib.suppress(OSError), log.open("rb") as file:
                if log.stat().st_mtime >= self._born:  # An older one is of a stranger with the same pid.
                    file.seek(offsets.get(log.name, 0))
                    logs[log.name] = file.read(_MOST_LOG_BYTES).decode("latin-1")
        return {"workers": {pid: _process(pid) for pid in pids}, "logs": logs}


def _process(pid: str) -> dict[str, str] | None:
    with contextlib.suppress(OSError):
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        title = re.split(rb"[\0 ]", Path(f"/proc/{pid}/cmdline").read_bytes())[0].decode(errors="replace")
        return None if state == "Z" else {"title": title, "state": state}
    return None


def _build_folder(name: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pytest-vllm-repro")
    return Path(os.environ.get("PYTEST_VLLM_REPRO_CACHE") or usual).expanduser() / "node-builds" / name
