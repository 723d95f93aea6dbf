"""The action's first step. It runs on the runner's own Python, which may be old and has no packages."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path


def comes_from_a_fork() -> bool:
    event = json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_text(encoding="utf-8"))
    if "pull_request" in event:
        source = event["pull_request"]["head"]["repo"]
    elif "workflow_run" in event:
        source = event["workflow_run"]["head_repository"]
    else:
        # A comment on a pull request does not say whose code it is.
        return "pull_request" in event.get("issue", {})
    return not source or source["full_name"] != os.environ["GITHUB_REPOSITORY"]


def find_uv(folder: Path) -> str:
    if found := shutil.which("uv"):
        return found
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", "uv"], check=True)
    return str(folder / "bin/uv")


def main() -> None:
    if os.environ["MODE"] not in ("test", "bisect", "report"):
        sys.exit("::error::The input `mode` must be test, bisect or report.")
    if os.environ.get("RUNNER_ENVIRONMENT") != "github-hosted" and comes_from_a_fork():
        sys.exit(
            "::error::A fork's code must not run on a self-hosted runner. Use a schedule, or start by hand."
        )
    home = Path(os.environ["RUNNER_TEMP"], "vllm-repro")
    uv, venv = find_uv(home / "uv"), home / "venv"
    if not venv.exists():
        subprocess.run([uv, "venv", "--quiet", "--no-project", "--python", ">=3.11", venv], check=True)
    wanted = [os.path.abspath(os.environ["GITHUB_ACTION_PATH"])]
    if requirements := os.environ["REQUIREMENTS"]:
        wanted.append(f"--requirement={requirements}")
    # uv would reuse its build of a folder whose pyproject.toml is unchanged.
    fresh = "--reinstall-package=pytest-vllm-repro"
    subprocess.run([uv, "pip", "install", "--quiet", "--python", venv, fresh, *wanted], check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("::error::Installing failed; the cause is above. The runner needs uv, or python3 with venv.")
