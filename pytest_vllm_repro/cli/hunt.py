"""`vllm-repro hunt`: look for bugs that nobody has reported."""

import tempfile
from contextlib import closing, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.catalogue.pytest_runs import catalogue
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.hunt.findings import Finding, HuntFolder
from pytest_vllm_repro.records.record import CAVEAT, is_simulated_label
from pytest_vllm_repro.support.output import emit_json, say, show
from pytest_vllm_repro.support.signals import OutOfTime
from pytest_vllm_repro.support.text import count, one_line
from pytest_vllm_repro.trial.plan import Target
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.warm import starts_warm

_UNCONFIRMED = ("found", "reduced")
_NO_FAIR_TRIAL = "NO FAIR TRIAL: no engine answered a drawn request, so this shows nothing. Raise --budget."
_PRIVATELY = (
    "A request that kills or hangs the newest release can be used against people's servers. "
    "Do not publish it: report it privately, "
    "as https://github.com/vllm-project/vllm/security/policy describes."
)


def hunt(
    vllm: Annotated[str | None, typer.Option(metavar="SPEC", help="The build to hunt in.")] = None,
    budget: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="With 0, only list the findings.")
    ] = 1800,
    seed: Annotated[int, typer.Option(min=0, help="The same seed draws the same set-ups and requests.")] = 0,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="For the findings; resumed if it has some.")
    ] = Path("findings"),
    since: Annotated[
        str | None, typer.Option(metavar="SPEC", help="Leave out what this build has too.")
    ] = None,
    merge: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="First add another hunt's findings.")
    ] = None,
    start_timeout: shared.StartTimeout = 300,
    hang_timeout: shared.HangTimeout = None,
    simulate: shared.Simulate = None,
    as_json: shared.AsJson = False,
) -> None:
    """Start engines with drawn options, send them drawn requests, and write each failure as a case."""
    host, folder = shared.simulated_host(simulate), HuntFolder(out)
    target = Target(parse_spec(vllm, simulated=host is not None), host)
    older = Target(parse_spec(since, simulated=host is not None), host) if since else None
    for other in merge or ():
        folder.merge(other)
    requests_before = _requests_in(folder)
    try:
        if budget:
            with shared.stopping_on_signals("Interrupted. The same command goes on from here."):
                _hunt(target, older, folder, budget, seed, start_timeout, hang_timeout)
    except typer.Exit:
        _report(folder, as_json, is_fair=_requests_in(folder) > requests_before)
        raise
    is_fair = _requests_in(folder) > (requests_before if budget else 0)
    if not _report(folder, as_json, is_fair=is_fair):
        raise typer.Exit(1)


def _requests_in(folder: HuntFolder) -> int:
    return sum(coverage.requests for coverage in folder.coverage())


def _hunt(
    target: Target,
    older: Target | None,
    folder: HuntFolder,
    budget: int,
    seed: int,
    start: float | None,
    hang: float | None,
) -> None:
    # Hypothesis is slow to import, and no other command needs it.
    from hypothesis.configuration import set_hypothesis_home_dir

    from pytest_vllm_repro.hunt.confirm import Confirmer
    from pytest_vllm_repro.hunt.prober import Prober
    from pytest_vllm_repro.hunt.session import Hunt

    with tempfile.TemporaryDirectory(prefix="hunt-") as scratch:
        set_hypothesis_home_dir(scratch)
        platform = target.spec.platform if target.inventory().devices else "cpu"
        warm = starts_warm(None, platform, simulated=bool(target.simulated))
        settings = Settings(Path(scratch), start_timeout=start or 300, hang_timeout=hang, warm=warm)
        with closing(SessionResources(settings, say)) as resources, suppress(OutOfTime):
            if older:
                resources.build(older.spec)
            known = catalogue()
            prober = Prober(resources, target, known.bugs.values())
            confirmer = Confirmer(prober, folder, older, shared.pytest_options(start, hang, None, None, None))
            Hunt(prober, confirmer, folder, seed, known).run(budget)


def _report(folder: HuntFolder, as_json: bool, *, is_fair: bool) -> bool:
    """Print the findings and what was tried. Return whether that amounts to an all-clear."""
    findings, covered = folder.findings(), folder.coverage()
    confirmed = [finding for finding in findings if finding.state == "confirmed"]
    left_out = [finding for finding in findings if finding.state != "confirmed"]
    if as_json:
        emit_json(
            {
                "findings": [_to_json(finding, folder) for finding in confirmed],
                "left_out": [{"id": finding.id, "state": finding.state} for finding in left_out],
                "fair": is_fair,
                "covered": [asdict(coverage) for coverage in covered],
            }
        )
    else:
        lines = _describe(confirmed, folder) if confirmed or is_fair else []
        reasons = dict.fromkeys(_UNCONFIRMED, "not yet confirmed; run the same command again")
        lines += [f"Left out: {left.id} ({reasons.get(left.state, left.state)})" for left in left_out]
        lines += [line for coverage in covered for line in ("", *coverage.describe())]
        places = [*(finding.hardware for finding in confirmed), *(coverage.hardware for coverage in covered)]
        lines += [CAVEAT] if any(map(is_simulated_label, places)) else []
        show("\n".join(lines if is_fair else [_NO_FAIR_TRIAL, *lines]))
    if any(finding.is_fatal and finding.scenario["steps"] and not finding.known for finding in findings):
        say(_PRIVATELY)
    # A death that did not repeat has happened all the same.
    is_open = any(
        finding.state in _UNCONFIRMED or (finding.is_fatal and finding.state == "not repeated")
        for finding in left_out
    )
    return is_fair and not (confirmed or is_open or any(coverage.unexplained for coverage in covered))


def _describe(confirmed: list[Finding], folder: HuntFolder) -> list[str]:
    new = sum(not finding.known for finding in confirmed)
    lines = [f"{count(len(confirmed), 'finding')}, of which the catalogue lacks {new}."]
    for finding in sorted(confirmed, key=lambda finding: (bool(finding.known), finding.kind)):
        label = f"known as {finding.known}" if finding.known else "NEW"
        lines += ["", f"{label}: {one_line(finding.summary, 200)}"]
        lines += [f"  {folder.case_of(finding)}, on {finding.build} and {finding.hardware}"]
    return lines


def _to_json(finding: Finding, folder: HuntFolder) -> dict[str, object]:
    same = ("id", "summary", "kind", "cause", "known", "build", "hardware", "seed")
    return {**{name: getattr(finding, name) for name in same}, "case": str(folder.case_of(finding))}
