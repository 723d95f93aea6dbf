"""`vllm-repro exec`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import Kind, parse_spec
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.process.attached import run_attached
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.pools.host import HostPool
from pytest_vllm_repro.trial.settings import Settings

_UNRUN_SETTING = "SIMULATED_CARD_UNRUN"


def exec_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The command and its words.")],
    spec: Annotated[
        str | None,
        typer.Option(
            "--vllm", metavar="SPEC", show_default="the vLLM beside this command", help="The build."
        ),
    ] = None,
    simulate: shared.Simulate = None,
    packages: Annotated[
        list[str] | None, typer.Option("--with", metavar="PACKAGE", help="Add this package. Repeatable.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", show_default="1, or every simulated card", help="Devices to lease."),
    ] = None,
    allow_unrun: Annotated[
        bool, typer.Option("--allow-unrun", help="Go on past kernels that a simulated card cannot compute.")
    ] = False,
) -> None:
    """Run a command with a build's python and vllm, on leased or simulated devices."""
    host = shared.simulated_host(simulate)
    if allow_unrun and not host:
        raise BadInput("--allow-unrun is for simulated cards. Add --vllm-simulate, or leave it out.")
    target = Target(parse_spec(spec, simulated=bool(host)), host)
    if target.spec.kind is Kind.IMAGE:
        raise BadInput("exec does not enter images. Use `docker run`, or name the image's release.")
    needs = Requirement(devices or (host.count if host else 1), cpu=True)
    plan = Plan(f"exec {Path(command[0]).name}", target, Role(), needs, packages=tuple(packages or ()))
    pool = HostPool(say, None, host)
    with shared.stopping_on_signals("Interrupted."):
        pool.require(plan, None)
        build = ensure_build(target.spec, say)
        pool.require(plan, build)
        with closing(pool.open(plan, build, Settings(Path()), warm=False)) as engines:
            status = _run(engines.launcher, command, allow_unrun=allow_unrun)
    raise typer.Exit(status)


def _run(launcher: Launcher, command: list[str], *, allow_unrun: bool) -> int:
    if launcher.simulation is None:
        return run_attached(launcher, command, {}, lambda: None)
    reader, gaps = launcher.simulation.report, list[str]()

    def report_gaps() -> None:
        for gap in reader.read().gaps[len(gaps) :]:
            gaps.append(gap)
            say(f"vllm-repro: the simulated card has a gap, which is no fault of vLLM's: {gap}")

    status = run_attached(
        launcher, command, {_UNRUN_SETTING: "allow" if allow_unrun else "error"}, report_gaps
    )
    report_gaps()
    if unrun := reader.read().unrun:
        way_on = "" if allow_unrun else " --allow-unrun goes on past them."
        say(f"vllm-repro: these kernels were not run, so they gave no values: {', '.join(unrun)}.{way_on}")
    # vLLM catches many errors, and its server exits with 0 after a crash.
    return status or int(bool(gaps or (unrun and not allow_unrun)))
