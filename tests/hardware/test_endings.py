import re

import pytest

from tests.hardware.endings import ENDINGS, play
from tests.hardware.helpers import PATIENCE

# The stand-in has no workers and no Ray, and it answers without its core.
PLAYABLE = [
    ending for ending in ENDINGS if not re.search("a worker|a raylet|STOP of EngineCore", ending.name)
]


@pytest.mark.parametrize("ending", PLAYABLE, ids=lambda ending: re.sub(r"\W+", "-", ending.name))
def test_nothing_is_left(ending, standin, own_host, tmp_path):
    start = "orphan;sleep:600" if ending.at_start_up else "orphan"
    outcome = play(
        ending,
        tmp_path / "run",
        build=standin(),
        hang_timeout=1,
        patience=PATIENCE,
        start_patience=PATIENCE,
        env={"STANDIN_START": start},
    )
    assert outcome.had["processes"] >= 4
    assert outcome.had["files"] >= 1
    assert outcome.left == []
    assert ending.allows([record["verdict"] for record in outcome.records]), outcome.records
