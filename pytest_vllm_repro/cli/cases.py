"""`vllm-repro cases`: the known bugs."""

from dataclasses import asdict
from typing import Annotated

import typer

from pytest_vllm_repro.catalogue.features import features_of_command, left_out_note, needs_by_case
from pytest_vllm_repro.catalogue.pytest_runs import CaseTest, catalogue
from pytest_vllm_repro.cli.options import AsJson, Serving
from pytest_vllm_repro.support.output import emit_json, say
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.verdict.bug import bug_to_json


def cases(
    paths: Annotated[
        list[str] | None, typer.Argument(help="Test files or folders. Default: the shipped cases.")
    ] = None,
    serving: Serving = None,
    as_json: AsJson = False,
) -> None:
    """List the cases, with the releases that they affect and the hardware that they need."""
    known = catalogue(paths or ())
    listed = [
        (bug, [test for test in known.tests if test.case == bug.id]) for _, bug in sorted(known.bugs.items())
    ]
    least = needs_by_case(known)
    if serving is not None:
        say(left_out_note(least, used := features_of_command(serving)))
        listed = [
            (bug, tests) for bug, tests in listed if bug.id not in least or least[bug.id].features <= used
        ]
    if as_json:
        emit_json(
            [
                {**bug_to_json(bug), "doc": known.docs[bug.id], "tests": list(map(asdict, tests))}
                for bug, tests in listed
            ]
        )
        return
    for bug, tests in listed:
        needs = dict.fromkeys(hardware_words(test) for test in tests if test.role == "trigger")
        print(bug.id)
        print(f"  {one_line(bug.title)}")
        print(f"  affects: {' or '.join(bug.affects) or 'unknown'}{' (flaky)' if bug.flaky else ''}")
        print(f"  needs:   {'; or '.join(needs) or 'it has no trigger'}")
        if bug.id in least and least[bug.id].features:
            print(f"  uses:    {', '.join(sorted(least[bug.id].features))}")
        print(f"  report:  {one_line(bug.url)}\n" if bug.url else "")
    if not known.bugs:
        print("No test there has a bug marker.")


def hardware_words(test: CaseTest) -> str:
    needs = test.needs
    return f"{needs.describe()} or a CPU build" if needs.cpu and needs.count else needs.describe()
