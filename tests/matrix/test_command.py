import csv
import io
import json
import re

import pytest
from markdown_it import MarkdownIt

from pytest_vllm_repro.matrix.anonymous import hide_paths
from pytest_vllm_repro.matrix.answers import make_report
from pytest_vllm_repro.matrix.excerpts import read_excerpt
from pytest_vllm_repro.matrix.render.markdown import escape
from pytest_vllm_repro.matrix.render.table import render_table
from tests.matrix.made_up import H100, every_state, load, record, release, write_log, write_run

FORMATS = ["table", "markdown", "html", "json", "csv"]
MARKUP = [
    "<img src=x onerror=alert(1)></script><!--",
    "a | b \\| `c` *d* __e__ ~~f~~ [g](http://x.test) ![h](i) &amp; $j$ www.x.test \\",
    "=1+1",
    "::error::one\n::warning::two\r##[group]three",
    "[bold red]x[/] \x1b]0;title\x07\x1b[2J\u202e\udcff",
    "# heading",
    "1. item",
    "- item",
]


@pytest.fixture
def results(tmp_path):
    write_run(tmp_path / "results" / "run", *every_state())
    return tmp_path / "results"


def full_of(text):
    build = {"id": text, "spec": text, "version": text, "commit": text}
    shared = {"case": text, "hardware": {"label": text, "name": text, "driver": text}, "build": build}
    cause, bug = {"exception": text, "message": text}, {"title": text, "url": text, "flaky": False}
    return [
        record(
            "reproduced", test=text, cause=cause, bug=bug, command=text, notes=[text], evidence="e", **shared
        ),
        record("clean", role="workaround", advice=text, **shared),
    ]


def test_the_table_tells_every_state_apart(matrix_command, results):
    rows = [re.split(" {2,}", line) for line in matrix_command(results).stdout.splitlines()]
    assert ["bug", "unproven 0/1", "reproduced 1/1", "failed 1/1", "fixed 0/1"] in rows
    assert ["bug", "blocked", "skipped"] in rows
    assert ["other", "reproduced 1/1*", "not run"] in rows
    assert ["other", "not run", "not run", "reproduced 1/4", "fixed? 0/2"] in rows
    assert ["unproven", "clean, trigger unproven here"] in rows
    assert [f"{H100}: 2 x NVIDIA H100, driver 580.65, CUDA 13.0"] in rows


def test_builds_that_do_not_fit_the_terminal_continue_below(tmp_path):
    write_run(tmp_path, *(record(build=f"0.{minor}") for minor in range(20)))
    lines = render_table(make_report(load(tmp_path)), width=80).splitlines()
    rows = [line for line in lines if line.startswith("bug  ")]
    assert max(map(len, rows)) <= 80
    assert sum(row.count("unproven") for row in rows) == 20


@pytest.mark.parametrize("form", ["table", "markdown"])
def test_both_questions_are_answered(matrix_command, results, form):
    shown = matrix_command(results, "--format", form).stdout
    assert "bug: first bad 0.19.0, first fixed 0.21.0" in shown
    assert "Workaround held on 0.19.0: Use the mp executor" in shown
    assert "Newest clean build: 0.21.0 (4 tests clean, 1 flaky with too few trials)" in shown
    assert "No build qualifies as clean. Nearest: 0.19.0" in shown


def test_json_and_csv_agree(matrix_command, results):
    data = json.loads(matrix_command(results, "--json").stdout)
    rows = list(csv.DictReader(io.StringIO(matrix_command(results, "--format", "csv").stdout)))
    fields = ("case", "build", "hardware", "state", "hits", "trials")
    assert [[row[name] for name in fields] for row in rows] == [
        [str(cell[name]) for name in fields] for cell in data["cells"]
    ]
    assert len(rows) == 10
    assert data["hardware"][1]["newest_clean"]["build"] == "0.21.0"
    (bug,) = (bug for bug in data["bugs"] if (bug["case"], bug["hardware"]) == ("bug", "cpu"))
    assert (bug["first_bad"], bug["first_fixed"]) == ("0.19.0", "0.21.0")


@pytest.mark.parametrize("form", FORMATS)
def test_a_regression_exits_1_and_is_named(matrix_command, tmp_path, form):
    before = write_run(tmp_path / "before", record()).parent
    after = write_run(tmp_path / "after", record("blocked")).parent
    done = matrix_command(after, "--baseline", before, "--format", form, status=1)
    assert "REGRESSION bug on 0.19.0, cpu" in (done.stdout if form in ("table", "markdown") else done.stderr)
    matrix_command(before, "--baseline", after, "--format", form, status=0)


def test_warnings_stay_out_of_the_json(matrix_command, results):
    with (results / "run" / "results.jsonl").open("a") as file:
        file.write('{"format": 1, "tes')
    done = matrix_command(results, "--json")
    assert json.loads(done.stdout)["records"] == 12
    assert "results.jsonl:13" in done.stderr


def test_the_ending_of_the_file_chooses_the_format(matrix_command, results, tmp_path):
    assert matrix_command(results, "-o", tmp_path / "new" / "page.html").stdout == ""
    assert [path.read_text()[:9] for path in (tmp_path / "new").iterdir()] == ["<!doctype"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing"], "missing does not exist"),
        (["empty"], "no results in empty"),
        (["results", "--baseline", "empty"], "no results in empty"),
        (["results", "-o", "empty"], "cannot write empty"),
        (["results", "-o", "results/run/results.jsonl"], "would overwrite results"),
        (["results", "--json", "--format", "csv"], "contradicts"),
    ],
)
def test_bad_input(matrix_command, results, monkeypatch, arguments, message):
    monkeypatch.chdir(results.parent)
    (results.parent / "empty").mkdir()
    assert message in matrix_command(*arguments, status=2).stderr


@pytest.mark.parametrize("text", MARKUP)
def test_text_stays_text(matrix_command, tmp_path, text):
    write_run(tmp_path / "run", *full_of(text))
    write_log(tmp_path / "run", "e", text.replace("\udcff", ""))
    shown = {form: matrix_command(tmp_path, "--format", form).stdout for form in FORMATS}
    for form in FORMATS:
        assert not re.search("[\x00-\x08\x0b-\x1f\u202e]", shown[form])
    assert not re.search(r"^\s*::|##\[", shown["table"], re.MULTILINE)
    assert not any(
        field.startswith(tuple("=+-@")) for row in csv.reader(io.StringIO(shown["csv"])) for field in row
    )
    assert shown["html"].count("</script>") == 2
    assert "<img" not in shown["html"]
    assert json.loads(shown["json"])["cells"][0]["case"] == text

    write_run(tmp_path / "run", *full_of("harmless"))
    harmless = matrix_command(tmp_path, "--format", "markdown").stdout
    assert tags(shown["markdown"]) == tags(harmless)


def to_html(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown)


def tags(markdown):
    return re.findall(r"<[^>]*>", to_html(markdown))


def test_markdown_shows_the_same_characters():
    assert to_html(escape(MARKUP[1])) == f"<p>{MARKUP[1].replace('&', '&amp;')}</p>\n"
    assert escape("H100 (sm_90) test_a.py::test_b") == "H100 (sm_90) test_a.py::test_b"


def test_the_page_quotes_no_file_from_outside_a_run(matrix_command, tmp_path):
    private = write_log(tmp_path, "elsewhere", "private words")
    run = tmp_path / "results" / "run"
    link = write_log(run, "linked", "")
    link.unlink()
    link.symlink_to(private)
    write_log(run, "own", "own words, key hf_" + "a" * 30)
    places = [{"evidence": name} for name in ("../../elsewhere", "linked", "own", "nul\0")]
    places.append({"evidence": "own", "log": str(private)})
    write_run(run, *(record("failed", f"0.{n}", **place) for n, place in enumerate(places)))
    page = matrix_command(tmp_path / "results", "--format", "html").stdout
    assert "own words, key REDACTED" in page
    assert "private words" not in page


def test_an_excerpt_holds_the_cause_however_much_follows(tmp_path):
    log = write_log(tmp_path, "e", "start\n" * 9000 + "KeyError: 'layer'\n" + "flood\n" * 900_000)
    lines = read_excerpt(log, "KeyError: 'layer'", 1000).splitlines()
    assert set(lines) == {"[...]", "start", "KeyError: 'layer'", "flood"}
    assert len(lines) < 200


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ('File "/home/ann/v/lib/python3.11/site-packages/vllm/v1/core.py"', 'File "…/vllm/v1/core.py"'),
        ("--model=/scratch/ann/llama PATH=/a/b:/c/d", "--model=…/llama PATH=…/b:…/d"),
        ("ipc:///tmp/ann/socket", "ipc://…/socket"),
        (
            "[00:00<?, ?it/s]/home/ann/a.py:1 [00:09, 9s/it]/home/ann/b.py",
            "[00:00<?, ?it/s]…/a.py:1 [00:09, 9s/it]…/b.py",
        ),
        ("POST /v1/chat/completions http://127.0.0.1:80/a/b https://x.test/a/b 1/2/3 /dev/shm/x", None),
    ],
)
def test_hiding_paths(text, hidden):
    assert hide_paths(text) == (hidden or text)


@pytest.mark.parametrize("form", FORMATS)
def test_no_path_is_left_to_publish(matrix_command, tmp_path, form):
    path = "/home/ann/secret-project/file"
    cause = {"exception": "OSError", "message": path, "frames": [f"{path}:1 in f"]}
    fields = {"cause": cause, "command": path, "notes": [path], "evidence": "e"}
    write_run(tmp_path / "run", record("failed", release("0.1", spec=path), **fields))
    write_log(tmp_path / "run", "e", path)
    assert "secret-project" in matrix_command(tmp_path, "--format", form).stdout
    assert "secret-project" not in matrix_command(tmp_path, "--format", form, "--hide-paths").stdout
