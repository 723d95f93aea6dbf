import json

import pytest

from pytest_vllm_repro.records import store
from tests.matrix.made_up import H100, record, write_run

VERDICTS = {"x": "reproduced", "o": "clean", "!": "failed", "b": "blocked"}


def bug(**fields):
    return {"title": "It", "url": "", "flaky": False} | fields


@pytest.fixture
def ask(matrix_command, tmp_path):
    """Each row has one sign for each of the releases 0.1, 0.2 and so on. A dot never ran."""

    def ask(rows, *options, extra=(), **fields):
        records = [
            record(VERDICTS[sign], f"0.{minor}", case=case, **fields)
            for case, signs in rows.items()
            for minor, sign in enumerate(signs, 1)
            if sign != "."
        ]
        write_run(tmp_path / "run", *records, *extra)
        [move] = json.loads(matrix_command(tmp_path, "--json", *options).stdout)["moves"]
        lists = {name: value for name, value in move.items() if value and isinstance(value, list)}
        return move["to"], {name: [entry["case"] for entry in value] for name, value in lists.items()}

    return ask


def test_each_case_falls_under_one_heading(ask):
    rows = {"a": "xo", "b": "ox", "c": "xx", "d": ".!", "e": "x.", "f": "ob", "g": "oo"}
    assert ask(rows, "--from=0.1", "--to=0.2")[1] == {
        "fixes": ["a"],
        "brings": ["b"],
        "keeps": ["c"],
        "has": ["d"],
        "untested": ["e", "f"],
    }


@pytest.mark.parametrize(
    ("rows", "start", "best"),
    [
        ({"a": "xxo", "b": "oo.", "c": "oo."}, "0.1", "0.3"),  # a gap weighs less than a bug
        ({"a": "ooo", "b": "x.x", "c": "x.o"}, "0.1", "0.3"),  # but it does not hide one
        ({"a": "xob"}, "0.3", None),  # nothing was seen that going back would cure
        ({"a": "ox.", "b": "ooo"}, "0.3", "0.3"),
        ({"a": "ooo"}, "0.2", "0.2"),
        ({"a": "oox"}, "0.3", "0.2"),
        ({"a": "oo", "b": "o."}, "0.2", "0.2"),
    ],
)
def test_the_best_build(ask, rows, start, best):
    assert ask(rows, "--from", start)[0] == best


@pytest.mark.parametrize(("affects", "best"), [("<0.2", "0.2"), ("<0.3", "0.3")])
def test_a_claim_weighs_where_a_case_never_ran(ask, affects, best):
    claimed = [record("reproduced", "0.1", bug=bug(affects=[affects])), record("clean", "0.3")]
    assert ask({"other": "oo."}, "--from=0.2", extra=claimed)[0] == best


def test_another_trigger_that_is_clean_is_no_fix(ask):
    weak = record("clean", "0.2", test="test_bug.py::test_weak")
    assert ask({"bug": "x"}, "--from=0.1", "--to=0.2", extra=[weak])[1] == {"untested": ["bug"]}


def test_the_answer_in_words(matrix_command, tmp_path):
    card = {"label": "H100 (sm_90, simulated)", "simulated": True}
    write_run(
        tmp_path, record("reproduced", "0.1", hardware=card), record(build="0.2", hardware=card), record()
    )
    assert matrix_command(tmp_path, "--from=0.1", "--hardware=h100").stdout.splitlines() == [
        "H100 (sm_90, simulated): Best measured move from 0.1: 0.2",
        "  1 of 1 case had a fair trial on 0.2, and none failed. Confirm it on a real card.",
        "  Fixes (1):",
        "    bug: reproduced 1/1 -> fixed 0/1",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--from=0.7", "name one of: 0.19.0"),
        ("--hardware=h1", f"Name one of: {H100}"),
        ("--from=0.19.0 --format=csv", "text or JSON"),
        ("--serving=nonsense", "starts no server"),
    ],
)
def test_bad_input(matrix_command, tmp_path, options, message):
    write_run(tmp_path, record(hardware=H100))
    assert message in matrix_command(tmp_path, *options.split(), status=2).stderr


def test_a_failure_is_put_down_to_a_bug_of_another_run(matrix_command, tmp_path):
    def crash(match):
        return bug(symptoms=[{"kind": "Later"}, {"kind": "Crash", "exception": "KeyError", "match": match}])

    write_run(
        tmp_path, record("failed"), record(case="a", bug=crash("other")), record(case="b", bug=crash("layer"))
    )
    cells = json.loads(matrix_command(tmp_path, "--json").stdout)["cells"]
    assert [cell["tests"][0]["masked_by"] for cell in cells] == [None, None, "b"]


def test_too_many_records_are_refused_before_any_is_parsed(matrix_command, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_RECORDS", 3)
    write_run(tmp_path / "a", record(), record(), record())
    matrix_command(tmp_path)
    write_run(tmp_path / "0", record(format=2))
    assert "more than 3 records" in matrix_command(tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("frame", "phase", "impact"),
    [
        ("vllm/v1/core.py:1 in step", "serving", "kills the engine"),
        ("vllm/v1/core.py:1 in load", "start", "stops the start"),
        ("check.py:9 in <module>", "serving", "gives a wrong answer"),
    ],
)
def test_what_a_crash_does_comes_from_its_runs(matrix_command, tmp_path, frame, phase, impact):
    cause = {"exception": "KeyError", "message": "", "frames": [frame], "process": None}
    crash = bug(symptoms=[{"kind": "Crash", "exception": "KeyError"}])
    write_run(tmp_path, record("reproduced", "0.1", bug=crash, cause=cause, phase=phase))
    assert f"bug ({impact}): reproduced" in matrix_command(tmp_path, "--from=0.1").stdout
