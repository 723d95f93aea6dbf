"""The action's steps on the machine under test. The inputs are environment variables."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import NoReturn

from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.hardware.leases.recovery import sweep_abandoned
from pytest_vllm_repro.plugin.report.github import error_command


def fail(message: str) -> NoReturn:
    sys.exit(error_command({"title": "vllm-repro"}, message))


def output(**values: object) -> None:
    with open(os.environ["GITHUB_OUTPUT"], "a") as file:
        file.writelines(f"{name}={value}\n" for name, value in values.items())


def required(variable: str, name: str) -> str:
    return os.environ[variable].strip() or fail(f"The input `{name}` is empty.")


def more_arguments() -> list[str]:
    try:
        return shlex.split(os.environ["ARGS"])
    except ValueError as error:
        fail(f"The input `args` cannot be split into arguments: {error}.")


def simulated_cards() -> list[str]:
    return [f"--vllm-simulate={card}" for card in os.environ["SIMULATE"].replace(",", " ").split()]


def require_gpus() -> None:
    """Without its GPU a runner would get CPU builds, skip what needs a GPU, and pass."""
    if simulated_cards():
        return
    wanted = os.environ["GPUS"].strip() or "1"
    if not wanted.isdecimal():
        fail(f"The input `gpus` must be a whole number, not {wanted!r}.")
    found = inventory()
    if len(found.devices) < int(wanted):
        fail(
            f"This runner should have {wanted} GPU(s); found {found.describe()}. Repair it, or lower `gpus`."
        )


def become(*arguments: str) -> NoReturn:
    """The command replaces this process, so that a cancel reaches it."""
    command = Path(sys.executable).with_name("vllm-repro")
    os.execv(command, [command, *arguments])


def test() -> None:
    # In `vllm @ URL`, the spaces do not separate specs.
    specs = re.sub(r"[ \t]+@[ \t]+", "@", required("SPECS", "vllm")).split()
    options = [f"--vllm={spec.rstrip(',')}" for spec in specs]
    options += [f"--vllm-results={os.environ['RESULTS']}", "--vllm-require-hardware", *more_arguments()]
    require_gpus()
    become("run", *simulated_cards(), *options)


def bisect() -> None:
    search = [required("CASE", "case"), required("OLD", "old"), required("NEW", "new")]
    options = [f"--vllm-results={os.environ['RESULTS']}", *more_arguments()]
    require_gpus()
    # The report is Markdown on standard output; progress goes to standard error.
    with open(os.environ["GITHUB_STEP_SUMMARY"], "a") as summary:
        os.dup2(summary.fileno(), sys.stdout.fileno())
    become("bisect", *simulated_cards(), *options, "--", *search)


def finish() -> None:
    for note in sweep_abandoned():
        print(note)
    require_gpus()


if __name__ == "__main__":
    {"test": test, "bisect": bisect, "finish": finish}[sys.argv[1]]()
