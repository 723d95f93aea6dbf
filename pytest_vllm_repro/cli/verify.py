"""`vllm-repro verify`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.bisection.answer import trials_of
from pytest_vllm_repro.bisection.proof import prove, with_controls
from pytest_vllm_repro.bisection.run import SearchLimits
from pytest_vllm_repro.builds.install import check_spec, ensure_build
from pytest_vllm_repro.builds.spec import is_patch, parse_spec
from pytest_vllm_repro.catalogue.chosen import choose_test
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.records.record import CAVEAT
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import emit_json, say


def verify(
    case: shared.Case,
    base: Annotated[str, typer.Argument(metavar="BASE", help="A build that has the bug.")],
    patched: Annotated[
        str, typer.Argument(metavar="PATCHED", help="A patch for BASE, or a build with the fix.")
    ],
    confidence: shared.Confidence = SearchLimits.confidence,
    max_trials: shared.MaxTrials = SearchLimits.max_trials,
    flaky: shared.Flaky = False,
    results: shared.Results = Path("vllm-results"),
    start_timeout: shared.StartTimeout = None,
    hang_timeout: shared.HangTimeout = None,
    ray: shared.Ray = None,
    simulate: shared.Simulate = None,
    pytest_option: shared.PytestOptions = None,
    as_json: shared.AsJson = False,
) -> None:
    """Prove a fix: exits 0 only when the bug is reproduced on BASE and PATCHED and its controls are clean."""
    host = shared.simulated_host(simulate)
    patched = f"{patched} over {base}" if is_patch(patched) else patched
    specs = parse_spec(base, simulated=host is not None), parse_spec(patched, simulated=host is not None)
    if specs[0].label == specs[1].label:
        raise BadInput(
            f"BASE and PATCHED are both {specs[0]}. Name a build without the fix, then one with it."
        )
    with shared.stopping_on_signals("Interrupted."):
        options = shared.pytest_options(start_timeout, hang_timeout, ray, pytest_option, host)
        chosen = choose_test(case, specs, results, options, host)
        for spec in specs:
            check_spec(spec)
        # A patch that does not apply is refused before the first trial.
        edit = ensure_build(specs[1], say).edit if specs[1].is_edit else None
        proof = prove(
            *specs, confidence=confidence, max_trials=max_trials, flaky=flaky, run_trial=chosen.run, say=say
        )
        controls = chosen.run_controls(specs[1]) if proof.verified else []
    proof = with_controls(proof, controls)
    if edit and edit.untested:
        proof = replace(proof, verified=False, summary=f"{proof.summary} {edit.untested}")
    if edit and edit.outside:
        proof = replace(proof, summary=f"{proof.summary} {edit.outside}")
    card = proof.history.simulated_hardware
    summary = f"{proof.summary} The trials ran on {card}. {CAVEAT}" if card else proof.summary
    if as_json:
        tried = [trials_of(proof.history, spec.label) for spec in specs]
        emit_json(
            {
                "test": chosen.test.test,
                "case": chosen.test.case,
                "verified": proof.verified,
                "simulated": card is not None,
                "summary": summary,
                "confidence": proof.confidence,
                "base": tried[0],
                "patched": tried[1],
                "controls": {control["test"]: control["verdict"] for control in controls},
            }
        )
    else:
        answer = "Verified" if proof.verified else "Not verified"
        print(f"{answer}{' in simulation' if card else ''}: {summary}")
    if not proof.verified:
        raise typer.Exit(1)
