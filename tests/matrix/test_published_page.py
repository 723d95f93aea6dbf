"""docs/matrix.html, as a reader uses it."""

import json
import re

import pytest
from playwright.sync_api import expect

from docs.publish.pages import DOCS, STORE
from docs.publish.store import read_store
from pytest_vllm_repro.catalogue.features import features_of_command
from pytest_vllm_repro.catalogue.pytest_runs import shipped_test
from pytest_vllm_repro.matrix.matrix import build_matrix
from pytest_vllm_repro.matrix.moves import plan_moves
from pytest_vllm_repro.matrix.render.moves import moves_json, moves_text
from pytest_vllm_repro.records.record import explanation
from tests.matrix.made_up import record

BAD, NO_TRIAL = {"reproduced", "failed"}, {"not-run", "skipped", "blocked"}
READ_ADVICE = """() => [...byId("run").options].slice(1).map(({ value }) => {
  byId("run").value = value;
  byId("run").dispatchEvent(new Event("input"));
  const cases = (list) => [...list.querySelectorAll("button")].map((button) => button.value);
  const lists = [...document.querySelectorAll(".effects details")].map((it) => [it.className, cases(it)]);
  const words = [...document.querySelectorAll("#choices :is(.answer, .basis)")].map((p) => p.textContent);
  return [value, words.join("\\n  ").trim(), Object.fromEntries(lists)];
})"""
READ_GRID = """() => {
  const builds = [...document.querySelectorAll("#grid thead span")].map((name) => name.textContent);
  return Object.fromEntries([...document.querySelectorAll("#grid th[scope=row]")].map((heading) => {
    const cells = [...heading.parentElement.querySelectorAll("td")];
    const states = cells.map((cell, place) => [builds[place], cell.classList[0]]);
    return [heading.firstChild.textContent, Object.fromEntries(states)];
  }));
}"""
SEARCH = """queries => queries.map((query) => {
  byId("q").value = query;
  byId("q").dispatchEvent(new Event("input"));
  return [...new Set([...document.querySelectorAll("#grid th[scope=row] b")].map((b) => b.textContent))];
})"""
LAYER_BUG = "ray-pp-layer-keyerror"


@pytest.fixture
def page(browser):
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.goto((DOCS / "matrix.html").as_uri())
    yield page
    page.close()
    assert not trouble


@pytest.fixture(scope="module")
def published(shipped_cases):
    return build_matrix(read_store(STORE), shipped_cases)


def test_for_every_release_the_advice_agrees_with_the_grid_and_the_command(page, published):
    for table in published.tables:
        page.select_option("#hardware", table.hardware)
        grid = page.evaluate(READ_GRID)
        answers = page.evaluate(READ_ADVICE)
        assert len(answers) == len(published.columns)
        for start, headline, lists in answers:
            moves = plan_moves(published, start, None, table.hardware)
            [move] = json.loads(moves_json(moves))["moves"]
            assert moves_text(moves).startswith(f"{table.hardware}: {headline}\n")
            assert {effect: sorted(cases) for effect, cases in lists.items()} == {
                effect: sorted(entry["case"] for entry in entries)
                for effect, entries in move.items()
                if entries and isinstance(entries, list)
            }
            if move["to"] is None:
                continue
            headings = {case: effect for effect, cases in lists.items() for case in cases}
            for case, cells in grid.items():
                assert headings.get(case) in allowed(cells.get(start, "not-run"), cells[move["to"]])


def allowed(old, new):
    if new in NO_TRIAL:
        return {"untested"}
    if new in BAD:
        return {"keeps" if old in BAD else "has" if old in NO_TRIAL else "brings"}
    return {"fixes", "untested"} if old in BAD else {None, "may_fix"} if old in NO_TRIAL else {None}


def test_a_card_is_not_warned_of_bugs_that_need_another_card(published):
    cases = {table.hardware.split()[0]: {row.id for row in table.cells} for table in published.tables}
    assert [card for card in ("H100", "A100", "GB10") if "cutlass-fp8-on-ampere" in cases[card]] == ["A100"]
    assert "cutlass-fp8-on-ampere" in cases["A30"], "it has not run there, but could"


def choose(page, hardware, release):
    labels = page.locator("#hardware option").all_inner_texts()
    page.select_option("#hardware", next(label for label in labels if label.startswith(hardware)))
    page.select_option("#run", release)


@pytest.mark.parametrize(
    ("case", "hardware", "build"),
    [
        ("stop-token-out-of-vocab", "H100 (sm_90, simulated)", "0.24.0"),
        ("mxfp4-lm-head-marlin-thread-config", "GB10 (sm_121, simulated)", "0.23.0"),
    ],
)
def test_a_fault_comes_with_its_log(page, case, hardware, build):
    page.goto(f"{page.url}#case={case}&on={hardware}&build={build}")
    expect(page.locator("#detail details[open] .log mark")).to_be_visible()


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve meta-llama/Llama-3.1-8B-Instruct",
        "vllm serve org/m-FP8 -tp 2 \\\n --kv-cache-dtype=fp8 --enable-lora --max-model-len -1",
        'vllm serve org/m -pp=1 --tool-call-parser gemma4 --speculative-config \'{"method": "mtp"}\'',
        "docker run vllm/vllm-openai org/m --pipeline_parallel_size 2 --distributed-executor-backend ray",
    ],
)
def test_a_pasted_command_leaves_the_bugs_that_the_command_line_does(page, published, command):
    choose(page, "H100", "0.24.0")
    page.click("#server summary")
    page.fill("#serving", command)
    [move] = plan_moves(published, "0.24.0", None, "H100", features_of_command(command))
    assert sorted(page.evaluate(READ_GRID)) == sorted(row.id for row in move.rows)
    assert len(move.rows) < len(move.table.cells)
    assert "vllm" not in page.url.partition("#")[2]


def test_a_plain_chat_server_gets_its_own_bugs_worst_first(page):
    choose(page, "H100", "0.24.0")
    page.click("#server summary")
    page.click("#plain")
    fixes = page.locator(".fixes li")
    expect(fixes.first).to_contain_text("kills the engine")
    expect(fixes.last).to_contain_text("fails one request")
    expect(page.locator("#choices [value=tool-calls-hide-truncation]")).to_have_count(0)
    page.get_by_label("tool calls").check()
    page.click("#choices [value=tool-calls-hide-truncation]")
    expect(page.locator("#detail")).to_contain_text(re.compile("gives a wrong answer.*Needs.*tool calls"))


def test_a_release_that_never_ran_here_is_not_shown_as_unaffected(page):
    choose(page, "H100", "0.19.0")
    expect(page.locator(".answer")).to_have_text(
        re.compile(r"0.19.0 never ran here. It is claimed by \d+ cases")
    )
    expect(page.locator(".may_fix [value=ray-pp-layer-keyerror]")).to_have_count(1)


@pytest.mark.parametrize(("hardware", "release"), [("A30", "0.19.0"), ("B200", "0.24.0")])
def test_a_few_cases_give_no_recommendation(page, hardware, release):
    choose(page, hardware, release)
    expect(page.locator(".answer")).to_have_text(re.compile("Too few cases|never ran here"))


def test_a_result_from_another_card_is_marked_as_that(page):
    card = "GB10 (sm_121, simulated)"
    page.goto(f"{page.url}#hardware={card}&case=non-object-body-500&on={card}&build=0.36.0")
    expect(page.locator("#grid [aria-selected]")).to_have_text(re.compile(r"not run\s+\(. H100\)"))
    expect(page.locator("#detail .verdict")).to_contain_text("not run")
    page.click("#detail .elsewhere button")
    expect(page.locator("#detail dl").first).to_contain_text("H100")


def test_a_chosen_move_lists_what_it_brings(page):
    for field, value in (("hardware", "cpu"), ("run", "0.24.0"), ("target", "0.32.0")):
        page.select_option(f"#{field}", value)
    page.locator(".brings button[value=pp-eager-cpu-missing-buffer]").click()
    expect(page.locator("#detail .verdict")).to_contain_text("reproduced")


def test_a_cell_gives_its_explanation_its_report_and_a_command_of_its_own(page, tmp_path, monkeypatch):
    page.goto(f"{page.url}#case={LAYER_BUG}&on=A30 (sm_80, simulated)&build=0.19.0")
    expect(page.locator("#detail")).to_contain_text("What the case says")
    expect(page.locator("#detail a")).to_have_text("Issue #41287")
    pasted = page.locator("details[open] .rerun").inner_text()
    assert re.fullmatch(
        r"vllm-repro run \S+ --vllm=0.19.0 --vllm-simulate=(2|4|16)xa30( --vllm-trials=\d+)?", pasted
    )
    monkeypatch.chdir(tmp_path)
    assert shipped_test(pasted.split()[2]).startswith(f"{DOCS.parent}/cases/test_ray_pp.py::")


def test_the_command_of_a_flaky_test_of_ones_own(show):
    page = show([record("reproduced", test="test_a.py::test_b[$(x)]", folder="ours", hits=1, trials=4)])
    page.get_by_role("gridcell").click()
    command = "vllm-repro run 'ours/test_a.py::test_b[$(x)]' --vllm=0.19.0 --vllm-trials=12"
    expect(page.locator(".rerun")).to_have_text(command)


@pytest.mark.parametrize(
    "pasted",
    [
        "KeyError: 'model.layers.21.self_attn.attn'",
        "(EngineCore pid=7) ERROR 03-02 10:00:01 [core.py:1100] KeyError: 'model.layers.3.self_attn.attn'",
        "get_attn_backends_for_group",
        "#41287",
        "https://github.com/vllm-project/vllm/issues/41287",
    ],
)
def test_search_finds_only_that_bug(page, pasted):
    assert page.evaluate(SEARCH, [pasted]) == [[LAYER_BUG]]


def test_search_finds_every_report_and_error_line_of_the_page(page, shipped_cases, published):
    wanted = [(id, bug.url.rpartition("/")[2]) for id, bug in shipped_cases.bugs.items() if bug.url]
    for found, _ in read_store(STORE):
        if found["verdict"] == "reproduced" and found["cause"] and found["case"] in shipped_cases.bugs:
            wanted.append((found["case"], explanation(found).partition("\n")[0]))
    for table in published.tables:
        for test, outcomes in table.outcomes.items():
            for outcome in outcomes.values():
                lines = re.findall(r".*\w(?:Error|Exception): .*", outcome.result.sample.excerpt or "")
                wanted += ((test.case, line) for line in lines[-2:])
    # One of each kind is enough.
    wanted = list({(case, re.sub(r"\d+", "", text)): (case, text) for case, text in wanted}.values())
    assert len(wanted) > 30
    answers = page.evaluate(SEARCH, [text for _, text in wanted])
    assert [
        question for question, found in zip(wanted, answers, strict=True) if question[0] not in found
    ] == []
    assert page.evaluate(SEARCH, ["ValueError: 'model.layers.1.self_attn.attn'", "#99999999"]) == [[], []]


def test_untested_does_not_read_as_unaffected(show):
    claim = {"title": "It", "url": "https://example.org/blob/main/a.py", "flaky": False, "affects": ["<0.3"]}
    records = [record("reproduced", "0.1", bug=claim), record("clean", "0.2", case="other")]
    page = show([*records, record("clean", "0.3", bug=claim)])
    expect(page.locator("#grid")).to_contain_text("first bad 0.1 or earlier")
    expect(page.locator("#grid td.claimed")).to_contain_text(["reproduced", "not run"])
    for field in ("#from", "#to"):
        page.select_option(field, "0.2")
    page.get_by_role("button", name="reproduced").click()
    expect(page.locator("#hidden-rows")).to_contain_text("1 more case had no fair trial")
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("gridcell", name="not run").click()
    for words in ("affects <0.3. That is a claim", "No report"):
        expect(page.locator("#detail")).to_contain_text(words)
