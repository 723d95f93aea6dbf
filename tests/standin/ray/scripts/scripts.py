"""`ray start` in miniature. The head runs a worker for each connection, and kills it when that closes."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

options = dict(word.partition("=")[::2] for word in sys.argv[2:])
if "--head" not in options:
    print("Ray runtime started.")
    time.sleep(600)

logs = Path(options["--temp-dir"], "session_latest", "logs")
logs.mkdir(parents=True)
script = Path(__file__).parent.parent / "_private" / "workers" / "default_worker.py"
listener = socket.create_server((options["--node-ip-address"], int(options["--port"])))
print("Ray runtime started.")
while True:
    driver, _ = listener.accept()
    lingers, job, env = json.loads(driver.makefile().readline())
    interpreter = job.get("runtime_env", {}).get("py_executable", sys.executable)
    command = f"exec {interpreter} {script} {logs} {os.getpid()}"
    launched = subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, env=os.environ | env)
    worker = int(launched.stdout.readline())
    driver.sendall(f"{worker}\n".encode())
    driver.recv(1)
    time.sleep(lingers)
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, signal.SIGKILL)
    launched.wait()
