"""`ray start` in miniature. The head runs a worker for each connection, and kills it when that closes."""

import os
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
listener = socket.create_server((options["--node-ip-address"], int(options["--port"])))
print("Ray runtime started.")
while True:
    driver, _ = listener.accept()
    lingers = float(driver.recv(100))
    worker = subprocess.Popen(["ray::RayWorkerWrapper", "600"], executable="sleep")
    (logs / f"worker-{worker.pid}.out").write_text(f"a worker of node {os.getpid()}\n")
    driver.sendall(b"!")
    driver.recv(1)
    time.sleep(lingers)
    worker.kill()
    worker.wait()
