import pytest

from pytest_vllm_repro.logs.reader import read_log, read_text
from tests.logs import samples
from tests.logs.mangling import ENCODINGS, MANGLES
from tests.logs.samples import SAMPLES


def is_right(cause, sample):
    if cause is None or sample.exception is None:
        return cause is None and sample.exception is None
    functions = [None, *(frame.function for frame in cause.frames)]
    return (
        cause.exception == sample.exception and sample.message in cause.message and sample.frame in functions
    )


@pytest.mark.parametrize("name", SAMPLES)
def test_the_cause_is_found_however_the_log_was_mangled(name):
    sample = SAMPLES[name]
    forms = {"untouched": sample.text} | {form: mangle(sample.text) for form, mangle in MANGLES.items()}
    if name == "interleaved-ranks":  # With nothing to tell two ranks apart, their frames cannot be sorted.
        del forms["lost-prefixes"], forms["bare-lost-newlines"]
    causes = {form: read_text(text).cause for form, text in forms.items()}
    assert {form: str(cause) for form, cause in causes.items() if not is_right(cause, sample)} == {}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings(tmp_path, encoding):
    log = tmp_path / "log"
    log.write_bytes(samples.RAY_KEY_ERROR.replace("\n", "\r\n").encode(encoding))
    assert read_log(log) == read_text(samples.RAY_KEY_ERROR)


def test_process_rank_line_and_phase():
    text = SAMPLES["interleaved-ranks"].text
    reading = read_text(text)
    assert (reading.cause.process, reading.cause.rank, reading.phase) == ("Worker_TP1", 1, "serving")
    assert samples.INDEX_ERROR in text.splitlines()[reading.cause.line - 1]
    assert [frame.function for frame in reading.cause.frames] == ["worker_busy_loop", "execute_model"]


def test_a_pipeline_stages_rank_comes_from_its_own_words():
    crash = samples.worker_fails(1, samples.OOM).replace("Worker_TP1", "Worker_PP1_TP1")
    hello = samples.logged("Worker pid=31", "INFO", "state.py:1", "world_size=4 rank=3 local_rank=3")
    assert (read_text(crash).cause.rank, read_text(hello + crash).cause.rank) == (None, 3)


def test_a_ray_worker_is_named_and_its_frames_follow_the_drivers():
    reading = read_text(samples.RAY_KEY_ERROR)
    assert (reading.cause.process, reading.phase) == ("RayWorkerWrapper", "start")
    assert [frame.function for frame in reading.cause.frames][::4] == ["run_engine_core", "get_backends"]


def test_only_argparse_counts_as_a_rejection():
    assert [name for name, sample in SAMPLES.items() if read_text(sample.text).rejected] == ["argparse"]
    assert read_text("kernel.c: error: expected a declaration\n").cause is None


def test_a_wrapper_alone_is_only_hearsay():
    reading = read_text(samples.relayed("index 900 is out of bounds"))
    assert (reading.cause.message, reading.cause.frames, reading.hearsay) == (
        "index 900 is out of bounds",
        (),
        True,
    )


def test_a_survived_error_is_kept_apart():
    reading = read_text(samples.SERVING + samples.HANDLED_500)
    assert (reading.cause, reading.survived.exception) == (None, "AttributeError")


def test_another_containers_health_does_not_excuse_a_crash():
    crash = samples.core_fails_to_start(samples.traceback(samples.OOM, *samples.CORE_START))
    text = samples.printed("chat-1  |", crash) + samples.printed("embed-1  |", samples.READY)
    assert read_text(text).cause.exception == "OutOfMemoryError"


def test_a_wrapper_that_calls_everything_info_hides_nothing():
    text = samples.printed("2026-03-05 17:47:37,120 - INFO -", samples.traceback(samples.OOM, *samples.MAIN))
    assert read_text(text).cause.exception == "OutOfMemoryError"


def test_a_byte_range_is_read_alone_and_keeps_its_line_numbers(tmp_path):
    first = (samples.SERVING + samples.worker_fails(0, samples.OOM)).encode()
    second = samples.worker_fails(1, samples.INDEX_ERROR).encode()
    log = tmp_path / "log"
    log.write_bytes(first + second)
    later = read_log(log, start=len(first)).cause
    assert (later.exception, later.line) == ("IndexError", (first + second).count(b"\n"))
    assert read_log(log, end=len(first)).cause.exception == "OutOfMemoryError"
    assert read_log(log, end=len(samples.SERVING.encode())).cause is None
