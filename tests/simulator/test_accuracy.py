"""The published accuracy is what the stored replays give, and one of them is made again."""

from pathlib import Path

import msgspec
import pytest

from benchmarks import accuracy
from pytest_vllm_repro.simulator.accuracy import Figures, Replay, error_of, read_replays


def test_errors_are_taken_against_the_real_figure():
    high = Replay(Figures("serves", 10, kv_cache_tokens=1000), Figures("serves", 10.1, 20.4, 1020))
    low = Replay(Figures("serves", kv_cache_gib=50), Figures("serves", 7, 48, 5))
    error = error_of([high, low, Replay(Figures("loading"), Figures("loading"))])
    assert (error.launches, error.weights) == (2, pytest.approx(0.01))
    assert (error.kv_mean, error.kv_worst, error.kv_worst_gib) == pytest.approx((0.03, 0.04, 2))


def test_the_page_shows_the_stored_replays():
    replays = read_replays()
    real = {name: msgspec.convert(accuracy.LAUNCHES[name], Figures) for name in replays}
    assert {name: replay.real for name, replay in replays.items()} == real
    page = (Path(__file__).parents[2] / "docs/simulated-cards.md").read_text()
    assert accuracy.report(replays) in page


@pytest.mark.real
def test_a_full_size_model_gets_the_kv_cache_and_the_crash_that_it_got_on_real_cards(tmp_path):
    replayed = accuracy.replay(accuracy.LAUNCHES["t4-0.22.1-qwen3-8b-tp2"], tmp_path)
    assert replayed.simulated.attention_backend == "FLASHINFER"
    assert replayed.simulated.outcome == "BatchPrefillWithPagedKVCache failed with error invalid argument"
    assert abs(replayed.weights_error) < 0.005
    assert abs(replayed.kv_error) < 0.01
