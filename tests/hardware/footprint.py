"""What a pytest run has on the host, found without the plugin's own journals."""

import contextlib
import os
import secrets
from pathlib import Path

import psutil

from tests.hardware.helpers import is_running

MARK = "FOOTPRINT_OF"
SHM = Path("/dev/shm")


class Footprint:
    def __init__(self):
        self.env = {MARK: secrets.token_hex(8)}
        self.processes = set()
        self.files = set()
        self.ports = set()

    def note(self, pytest_pid):
        """Adds what the run's processes have now."""
        with contextlib.suppress(psutil.Error):
            self.processes.update(psutil.Process(pytest_pid).children(recursive=True))
        for process in self.processes:
            with contextlib.suppress(psutil.Error, OSError):
                self._note_process(process)

    def left(self):
        listening = {c.laddr for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
        return [
            *(f"process {process.pid} {title(process)[-40:]}" for process in self.running()),
            *(f"port {address.port}" for address in self.ports & listening),
            *(f"file {file}" for file in self.files if os.path.lexists(file)),
        ]

    def running(self):
        marked = {process for process in psutil.process_iter() if variable(process, MARK) == self.env[MARK]}
        return [process for process in self.processes | marked if is_running(process)]

    def _note_process(self, process):
        for connection in process.net_connections("all"):
            if connection.status == psutil.CONN_LISTEN:
                self.ports.add(connection.laddr)
            elif isinstance(connection.laddr, str) and connection.laddr.startswith("/"):
                self.files.add(Path(connection.laddr))
        maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
        inodes = {int(line.split()[4]) for line in maps if f" {SHM}/" in line}
        self.files.update(Path(entry) for entry in os.scandir(SHM) if entry.inode() in inodes)
        # An earlier process with the same pid may have left one.
        notes = SHM.glob(f"__KMP_REGISTERED_LIB_{process.pid}_*")
        self.files.update(note for note in notes if note.stat().st_mtime > process.create_time() - 2)
        if (scratch := variable(process, "TMPDIR")) and scratch != os.environ.get("TMPDIR"):
            self.files.add(Path(scratch))


def variable(process, name):
    try:
        return process.environ().get(name)
    except (psutil.Error, OSError):
        return None


def title(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""
