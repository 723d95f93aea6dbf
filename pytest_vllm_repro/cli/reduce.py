"""`vllm-repro reduce`: the smallest launch and requests that still show a case's symptom."""

import itertools
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.catalogue.chosen import ChosenTest, choose_test
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.records.record import CAVEAT, explanation
from pytest_vllm_repro.reduce.reducer import Necessity
from pytest_vllm_repro.reduce.session import Reduction, ReductionSession
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import emit_json, say
from pytest_vllm_repro.support.text import count, one_line, printable
from pytest_vllm_repro.verdict.bug import Bug

_EARLY_ENDINGS = {
    "out of time": "The budget ran out, so it may shrink further: run reduce on the new case.",
    "interrupted": "Interrupted, so it may shrink further: run reduce on the new case.",
}

_FLAKY_TRIALS = 10


def reduce(
    case: shared.Case,
    vllm: Annotated[str | None, typer.Option(metavar="SPEC", help="A build that has the bug.")] = None,
    fixed: Annotated[
        str | None,
        typer.Option(metavar="SPEC", help="A build without the bug; each step must be clean on it."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the result; reduced-ID by default.")
    ] = None,
    budget: Annotated[
        int,
        typer.Option(min=1, metavar="SECONDS", help="Time for shrinking, after the test's own first run."),
    ] = 1800,
    trials: Annotated[
        int | None, typer.Option(min=1, help="Runs of each candidate: 1, or 10 for a flaky bug.")
    ] = None,
    cold: Annotated[bool, typer.Option("--cold", help="Never use warm starts.")] = False,
    start_timeout: shared.StartTimeout = None,
    hang_timeout: shared.HangTimeout = None,
    simulate: shared.Simulate = None,
    pytest_option: shared.PytestOptions = None,
    as_json: shared.AsJson = False,
) -> None:
    """Shrink a reproducing test to the requests and settings that its symptom needs."""
    host = shared.simulated_host(simulate)
    spec = parse_spec(vllm, simulated=host is not None)
    fixed_spec = parse_spec(fixed, simulated=host is not None) if fixed else None
    if fixed_spec and fixed_spec.label == spec.label:
        raise BadInput(f"--vllm and --fixed are both {spec}; name a build with the bug, and one without")
    options = shared.pytest_options(start_timeout, hang_timeout, None, pytest_option, host)
    with shared.stopping_on_signals("Interrupted."), tempfile.TemporaryDirectory(prefix="reduce-") as scratch:
        chosen = choose_test(case, [spec], Path(scratch), options, host)
        bug = _bug_of(chosen)
        folder = new_folder(out, f"reduced-{bug.id}")
        # With one run, a flaky bug's misses would make settings look necessary.
        repeats = trials or (_FLAKY_TRIALS if bug.flaky else 1)
        session = ReductionSession(chosen, bug, spec, repeats, folder, fixed_spec)
        say("Each line is one run. Ctrl-C keeps the smallest case so far.")
        reduction = session.run(budget, allow_warm=not cold)
    if as_json:
        emit_json(reduction_json(reduction))
    else:
        print(printable("\n".join(reduction_text(reduction))))
    if not reduction.confirmed:
        raise typer.Exit(1)


def _bug_of(chosen: ChosenTest) -> Bug:
    test, bug = chosen.test, chosen.bug
    if bug is None or test.role != "trigger":
        raise BadInput(
            f"{test.test} is not marked @pytest.mark.bug, so there is no symptom to keep; "
            "`vllm-repro triage LOG --new-case test_NAME.py` writes such a test from its log"
        )
    return bug


def new_folder(chosen: Path | None, usual: str) -> Path:
    names = (usual + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    folder = chosen or next(path for path in map(Path, names) if not path.exists())
    try:
        if folder.exists() and any(folder.iterdir()):
            raise BadInput(f"--out {folder} is not empty; name a new folder")
        # Find out now, not after an hour, whether it can be written.
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.rmdir()
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}; choose another --out") from None
    return folder


def reduction_json(reduction: Reduction) -> dict[str, object]:
    launch = reduction.scenario.launch.to_json()
    return {
        "case": str(reduction.case_file),
        "repro": str(reduction.case_file.with_name("repro.sh")),
        "confirmed": reduction.confirmed,
        "simulated": reduction.simulated_hardware is not None,
        "ending": reduction.ending,
        "runs": reduction.runs,
        **{name: launch[name] for name in ("model", "flags", "env")},
        "necessary": [finding.setting for finding in reduction.findings if finding.necessary],
        "undecided": [finding.setting for finding in reduction.findings if not finding.necessary],
        "dropped": reduction.dropped,
    }


def reduction_text(reduction: Reduction) -> list[str]:
    necessary = [_explain(finding) for finding in reduction.findings if finding.necessary]
    undecided = [_explain(finding) for finding in reduction.findings if not finding.necessary]
    lines = ["", "Necessary:", *necessary] if necessary else []
    if not reduction.findings:
        lines += ["", "Nothing is necessary: a generated model with no flags shows it."]
    if undecided:
        lines += ["", "Kept, but not shown to be necessary:", *undecided]
    lines += ["", f"Dropped: {', '.join(reduction.dropped) or 'nothing'}", ""]
    if reduction.ending in _EARLY_ENDINGS:
        lines.append(_EARLY_ENDINGS[reduction.ending])
    if reduction.confirmed:
        lines.append(f"Confirmed by a fresh run, after {count(reduction.runs - 1, 'other')}.")
    else:
        lines.append(f"NOT confirmed: {reduction.doubt}")
    if reduction.simulated_hardware:
        lines.append(f"Every run was on {reduction.simulated_hardware}. {CAVEAT}")
    return [*lines, f"Wrote {reduction.case_file}, with its repro.sh beside it."]


def _explain(finding: Necessity) -> str:
    if finding.outcome is None:
        return f"  {finding.setting} (not tried)"
    why = filter(None, (finding.outcome["verdict"], one_line(explanation(finding.outcome), 200)))
    return f"  {finding.setting} (without it: {', '.join(why)})"
