"""`vllm-repro qualify`."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.builds.install import check_spec
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.cli.matrix import Format as MatrixFormat
from pytest_vllm_repro.cli.matrix import matrix
from pytest_vllm_repro.qualify.answer import UpgradeAnswer
from pytest_vllm_repro.qualify.deployment.deployment import read_deployment
from pytest_vllm_repro.qualify.preparation import for_simulated_cards, own_build, require_files
from pytest_vllm_repro.qualify.probes import read_requests
from pytest_vllm_repro.qualify.report import as_markdown, as_text
from pytest_vllm_repro.qualify.session import Qualification
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import as_json as json_text
from pytest_vllm_repro.support.output import say, show, write_text
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.settings import Settings

_ENDINGS = (".txt", ".md", ".json", ".html")


def qualify(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FILE",
            help="A compose file, a manifest, a script, a systemd unit, vLLM's config file, "
            "the server's start-up log, or a quoted command.",
        ),
    ],
    new: Annotated[str | None, typer.Option("--to", metavar="SPEC", help="The build to move to.")] = None,
    old: Annotated[
        str | None,
        typer.Option("--from", metavar="SPEC", show_default="the file's image", help="Today's build."),
    ] = None,
    service: Annotated[str | None, typer.Option(metavar="NAME", help="One of several vLLM services.")] = None,
    model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A folder or hub name in place of the file's model.")
    ] = None,
    mounts: Annotated[
        list[str] | None,
        typer.Option("--mount", metavar="./HERE:/THERE", help="Where this host has a path of the container."),
    ] = None,
    requests: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own requests, in OpenAI's batch JSONL.")
    ] = None,
    max_slowdown: Annotated[
        int, typer.Option(min=1, max=90, metavar="PERCENT", help="The loss of speed that is still safe.")
    ] = 10,
    speed_seconds: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Time for comparing speed; 0 leaves it out.")
    ] = 60,
    known_bugs: Annotated[bool, typer.Option(help="Run the cases that can hit these flags.")] = True,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the checks as tests.")
    ] = None,
    outputs: Annotated[
        list[Path] | None,
        typer.Option("--output", "-o", metavar="FILE", help=f"Also write a report: {', '.join(_ENDINGS)}."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show how the file is read.")] = False,
    warm: Annotated[
        bool | None,
        typer.Option(
            "--vllm-warm/--vllm-cold", help="For the known bugs' cases. Warm, but cold on real GPUs."
        ),
    ] = None,
    results: shared.Results = Path("vllm-results"),
    start_timeout: shared.StartTimeout = None,
    hang_timeout: shared.HangTimeout = None,
    simulate: shared.Simulate = None,
    as_json: shared.AsJson = False,
) -> None:
    """Say whether a deployment can move to another vLLM."""
    settings = Settings(
        results, start_timeout=start_timeout or Settings.start_timeout, hang_timeout=hang_timeout
    )
    settings = replace(settings, results=results / f"qualify-{settings.run_id}")
    tests = save or settings.results / "tests"
    hosts = list(dict.fromkeys(map(parse_simulated, simulate or ())))
    _check_targets(save, [settings.results, *(outputs or ())], outputs or [])
    deployment = read_deployment(source, tests.absolute() / "files", service, model, mounts or ())
    deployment = for_simulated_cards(deployment) if hosts else deployment
    own_requests = read_requests(requests) if requests else []
    if dry_run:
        show(json_text(deployment.to_json()) if as_json else "\n".join(deployment.lines()))
        return
    if new is None:
        raise BadInput("Name the build to move to, as in --to 0.32.0.")
    say("\n".join(deployment.lines()))
    to = parse_spec(new, simulated=bool(hosts))
    specs = [parse_spec(old, simulated=bool(hosts)) if old else own_build(deployment, to), to]
    require_files(deployment, specs)
    for spec in specs:
        check_spec(spec)
    deployment.write_files()
    with shared.stopping_on_signals("Interrupted."), closing(SessionResources(settings, say)) as resources:
        qualification = Qualification(deployment, specs[0], to, resources, settings, tests, own_requests)
        qualification.limit, qualification.speed_seconds = max_slowdown / 100, speed_seconds
        qualification.known_bugs, qualification.warm = known_bugs, warm
        answer = qualification.run(hosts)
    print(_render(answer, ".json" if as_json else ".txt"), end="")
    for output in outputs or ():
        if output.suffix.lower() != ".html":
            write_text(output, _render(answer, output.suffix.lower()))
        elif any(outcome.old.serves or outcome.old.error for outcome in answer.outcomes):
            matrix([answer.results], MatrixFormat.html, output, title=f"{answer.old} to {answer.new}")
    if not answer.safe:
        raise typer.Exit(1)


def _check_targets(save: Path | None, paths: list[Path], outputs: list[Path]) -> None:
    """Find out now, and not after the long work."""
    if save and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise BadInput(f"--save {save} is not empty. Name a new folder.")
    for output in outputs:
        if output.suffix.lower() not in _ENDINGS or not output.parent.is_dir() or output.is_dir():
            raise BadInput(
                f"-o {output}: name a file in an existing folder, ending in {', '.join(_ENDINGS)}."
            )
    for path in [*paths, *filter(None, [save])]:
        nearest = next(folder for folder in path.absolute().parents if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise BadInput(f"cannot write to {path}. Choose another place.")


def _render(answer: UpgradeAnswer, ending: str) -> str:
    if ending == ".json":
        return json_text(answer.to_json()) + "\n"
    return (as_markdown if ending == ".md" else as_text)(answer.to_json(), answer.deployment.lines())
