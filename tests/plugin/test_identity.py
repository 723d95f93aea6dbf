"""What tells one test from another, and one version of a test from the next."""

import pytest

from pytest_vllm_repro.matrix.matrix import build_matrix
from pytest_vllm_repro.plugin.digest import source_digest
from pytest_vllm_repro.records.store import Stored
from pytest_vllm_repro.support.paths import shipped_cases_dir
from tests.matrix.made_up import record
from tests.standin import read_results

FILES = {
    "test_it.py": "import json, helper\nfrom tools import deep\ndef test_a(served):\n from . import late\n"
    "def test_b():\n import unrelated",
    "helper.py": "'Why.'\ndef testing_model(): return 'model'",
    "tools/deep.py": "from .deeper import PROMPT",
    "tools/deeper.py": "import helper, tools.deep\nPROMPT = 'prompt'",
    "late.py": "SIZE = 'size'",
    "unrelated.py": "OTHER = 'other'",
    "conftest.py": "def served(): return 'flags'",
}


@pytest.mark.parametrize(
    ("word", "changes"),
    [
        ("'model'", True),
        ("'prompt'", True),
        ("'size'", True),
        ("'flags'", True),
        ("'other'", False),
        ("'Why.'", False),
    ],
)
def test_the_digest_follows_the_helpers_that_a_test_uses(tmp_path, word, changes):
    for folder, replacement in (("before", word), ("after", "'edited'")):
        (tmp_path / folder / "tools").mkdir(parents=True)
        for name, source in FILES.items():
            (tmp_path / folder / name).write_text(source.replace(word, replacement))
    before, after = (
        source_digest(tmp_path / folder / "test_it.py", "test_a", ["served"])
        for folder in ("before", "after")
    )
    assert (before != after) is changes


def test_a_test_without_helpers_keeps_the_digest_of_the_first_release(tmp_path):
    (tmp_path / "conftest.py").write_text("def unused(): ...")
    (tmp_path / "test_it.py").write_text("import os, httpx, pytest_vllm_repro\ndef test_a(vllm_serve): ...")
    assert source_digest(tmp_path / "test_it.py", "test_a", ["vllm_serve"]) == "e06ac88e724c"


def test_files_of_one_name_are_told_apart_and_others_keep_their_ids(pytester, own_host):
    for path in ("a/test_smoke", "b/test_smoke", "b/test_alone"):
        pytester.makepyfile(**{path: "def test_x(vllm_serve): ..."})
    shipped = shipped_cases_dir() / "test_blank_bad_word.py"
    pytester.runpytest_subprocess("--import-mode=importlib", f"--rootdir={pytester.path}", "a", "b", shipped)
    folders = {record["test"]: record["folder"] for record in read_results(pytester.path / "vllm-results")}
    assert {test: folder for test, folder in folders.items() if folder} == {
        "a/test_smoke.py::test_x": "a",
        "b/test_smoke.py::test_x": "b",
        "test_alone.py::test_x": "b",
    }
    assert any(test.startswith(shipped.name) for test in folders)


@pytest.mark.parametrize(
    ("runs", "rows"),
    [
        ([("t.py::x", "a", "1"), ("t.py::x", "b", "2")], ["a/t.py::x", "b/t.py::x"]),
        (
            [("a/t.py::x", "a", "1"), ("b/t.py::x", "b", "1"), ("t.py::x", "a", "1")],
            ["a/t.py::x", "b/t.py::x"],
        ),
        ([("t.py::x", None, "1"), ("t.py::x", "a", "2")], ["t.py::x"]),
        ([("t.py::x", "old", "1"), ("t.py::x", "new", "1")], ["t.py::x"]),
    ],
    ids=["separate runs", "one run", "stored earlier", "moved"],
)
def test_namesakes_get_a_row_each(tmp_path, runs, rows):
    plain = record("clean") | {"role": "plain", "case": None}
    records = [plain | {"test": test, "folder": folder, "digest": digest} for test, folder, digest in runs]
    matrix = build_matrix(Stored(record, tmp_path) for record in records)
    assert [row.id for row in matrix.rows] == rows
    assert sum(result.trials for result in matrix.pool.results) == len(runs)
