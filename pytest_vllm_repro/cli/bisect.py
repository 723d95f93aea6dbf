"""`vllm-repro bisect`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.bisection.answer import describe
from pytest_vllm_repro.bisection.build_range import check_order, plan_range
from pytest_vllm_repro.bisection.clone import Clone
from pytest_vllm_repro.bisection.installs import Installs
from pytest_vllm_repro.bisection.report import render
from pytest_vllm_repro.bisection.resume import resume_file_for
from pytest_vllm_repro.bisection.run import BisectRun, SearchLimits
from pytest_vllm_repro.builds.spec import Kind, parse_spec
from pytest_vllm_repro.catalogue.chosen import choose_test
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import emit_json, say


def bisect(
    case: shared.Case,
    builds: Annotated[
        list[str],
        typer.Argument(metavar="BUILDS", help="OLD and NEW, or every build to search, oldest first."),
    ],
    confidence: shared.Confidence = SearchLimits.confidence,
    max_trials: shared.MaxTrials = SearchLimits.max_trials,
    flaky: shared.Flaky = False,
    max_disk: Annotated[
        float, typer.Option(min=0, metavar="GIB", help="The most disk for the builds that bisect installs.")
    ] = 40,
    prefetch: Annotated[bool, typer.Option(help="Install the next likely build during a trial.")] = True,
    warm: Annotated[
        bool | None,
        typer.Option("--vllm-warm/--vllm-cold", help="The default is warm, but cold on real GPUs."),
    ] = None,
    clone_folder: Annotated[
        Path | None,
        typer.Option("--clone", metavar="DIR", help="A clone of vLLM, for the commits that have no wheel."),
    ] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Count no earlier trial.")] = False,
    results: shared.Results = Path("vllm-results"),
    start_timeout: shared.StartTimeout = None,
    hang_timeout: shared.HangTimeout = None,
    ray: shared.Ray = None,
    simulate: shared.Simulate = None,
    pytest_option: shared.PytestOptions = None,
    as_json: shared.AsJson = False,
) -> None:
    """Find the release or commit that brought a bug, or fixed it. Run it again to resume."""
    if len(builds) < 2:
        raise BadInput("Name two builds, the older first: vllm-repro bisect CASE OLD NEW")
    host = shared.simulated_host(simulate)
    specs = [parse_spec(text, simulated=host is not None) for text in builds]
    check_order(specs)
    if clone := Clone(clone_folder) if clone_folder else None:
        for spec in specs:
            if spec.kind is not Kind.NIGHTLY:
                clone.find(spec)
    with shared.stopping_on_signals("Interrupted. Run the same command, without --fresh, to resume."):
        options = shared.pytest_options(start_timeout, hang_timeout, ray, pytest_option, host)
        chosen = choose_test(case, (specs[0], specs[-1]), results, options, host)
        build_range = plan_range(specs)
        resume = resume_file_for(chosen, fresh=fresh)
        bisect_run = BisectRun(
            build_range,
            SearchLimits(confidence, max_trials, flaky, warm, prefetch, clone),
            resume=resume,
            installs=Installs(resume, cap_bytes=max_disk * 2**30, say=say),
            run_trial=chosen.run,
            say=say,
        )
        answer = describe(bisect_run, bisect_run.run(), results)
    if as_json:
        emit_json(answer)
    else:
        # The test's own name, and not CASE, which may be a private path.
        command = ["vllm-repro", "bisect", chosen.test.test if "/" in case else case]
        command += [spec.label for spec in specs]
        command += [f"--clone={clone_folder.absolute().name}"] if clone_folder else []
        if host:
            command.append(f"--vllm-simulate={Path(host.label).name}")
        print(render(answer, shlex.join(command)))
    if bisect_run.stopped:
        say(f"{bisect_run.stopped}\nRun the same command to go on.")
        raise typer.Exit(1)
