"""A Ray worker in miniature. It logs how it was started, tells its node its pid, and waits."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    logs, node = sys.argv[1:]
    start = "forked" if "vllm" in sys.modules else "cold"
    Path(logs, f"worker-{os.getpid()}.out").write_text(f"a {start} worker of node {node}\n")
    print(os.getpid(), flush=True)
    os.execvp("sleep", ["ray::RayWorkerWrapper", "600"])
