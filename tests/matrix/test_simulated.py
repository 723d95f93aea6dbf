"""A simulated result is never mistaken for a real card's."""

import csv
import io
import json

import pytest

from tests.matrix.made_up import H100, matrix_of, record, states_of, write_run

LABEL = "H100 (sm_90, simulated)"
SIMULATED = {"label": LABEL, "simulated": True}


@pytest.fixture
def results(tmp_path):
    write_run(
        tmp_path / "results/run",
        record("reproduced", "0.19.0", hardware=H100),
        record("reproduced", "0.19.0", hardware=SIMULATED),
        record("clean", "0.19.0", role="workaround", hardware=SIMULATED),
        record("clean", "0.20.0", role="workaround", hardware=SIMULATED),
        record("clean", "0.20.0", hardware=SIMULATED, unrun_kernels=["marlin_gemm"]),
    )
    return tmp_path / "results"


def test_the_flag_alone_keeps_it_from_fixing_a_bug_on_a_real_card(tmp_path):
    mislabelled = {"label": H100, "simulated": True}
    matrix = matrix_of(
        tmp_path,
        record("reproduced", "0.19.0", hardware=H100),
        record("clean", "0.20.0", hardware=mislabelled),
    )
    assert states_of(matrix, hardware=H100) == {"0.19.0": "reproduced"}
    assert states_of(matrix, hardware=f"{H100} (simulated)") == {"0.20.0": "unproven"}


@pytest.mark.parametrize("form", ["table", "markdown", "html"])
def test_each_answer_says_that_it_is_simulated(matrix_command, results, form):
    text = matrix_command(results, f"--format={form}").stdout
    for expected in (
        "Newest clean build in simulation: ",
        "Confirm it on a real card.",
        "in simulation only: first bad 0.19.0 or earlier, first fixed 0.20.0",
        "held in simulation on 0.19.0",
        "first bad 0.19.0 or earlier, no fix measured",
    ):
        assert expected in text


def test_json_and_csv_mark_it(matrix_command, results):
    data = json.loads(matrix_command(results, "--json").stdout)
    assert [(bug["simulated"], bug["first_fixed"]) for bug in data["bugs"]] == [
        (False, None),
        (True, "0.20.0"),
    ]
    assert [entry["simulated"] for entry in data["hardware"]] == [False, True]
    assert [cell["simulated"] for cell in data["cells"]] == [False, True, True]
    assert data["cells"][-1]["tests"][0]["unrun_kernels"] == ["marlin_gemm"]
    rows = csv.DictReader(io.StringIO(matrix_command(results, "--format=csv").stdout))
    assert [row["simulated"] for row in rows] == ["0", "1", "1"]


def test_it_does_not_stand_in_for_a_real_cell_of_a_baseline(matrix_command, results, tmp_path):
    write_run(tmp_path / "old/run", record("clean", "0.20.0", case="other", hardware=H100))
    write_run(results / "later", record("clean", "0.20.0", case="other", hardware=SIMULATED))
    answer = matrix_command(results, "--json", "--baseline", tmp_path / "old", status=1).stdout
    [lost] = [change for change in json.loads(answer)["changes"] if change["regression"]]
    assert (lost["hardware"], lost["simulated"], lost["new"]) == (H100, False, "not run")
