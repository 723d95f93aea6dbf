import pytest

from pytest_vllm_repro.logs.reader import read_log
from tests.logs import samples
from tests.logs.mangling import ENCODINGS, MANGLES
from tests.logs.samples import SAMPLES, read_text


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


@pytest.mark.parametrize(
    ("line", "exception"),
    [
        ("Illegal instruction (core dumped)", "SIGILL"),
        ("/start.sh: line 3:     7 Illegal instruction     vllm serve org/tiny", "SIGILL"),
        ("zsh: illegal hardware instruction  vllm serve org/tiny", "SIGILL"),
        ("[8.123456] traps: python3[22] trap invalid opcode ip:7f sp:7ff error:0 in _C.so", "SIGILL"),
        ("zsh: segmentation fault (core dumped)  vllm serve org/tiny", "SIGSEGV"),
        ("[8.123456] VLLM::EngineCor[22]: segfault at 0 ip 7f sp 7ff error 4 in libcuda.so.1", "SIGSEGV"),
        ("[8.123456] nginx[22]: segfault at 0 ip 7f sp 7ff error 4 in libc.so.6", None),
        ("vllm.service: Main process exited, code=dumped, status=11/SEGV", "SIGSEGV"),
        ("vllm.service: Main process exited, code=killed, status=15/TERM", None),
        ("srun: error: node1: task 0: Segmentation fault", "SIGSEGV"),
        ("mpirun noticed that process rank 0 exited on signal 11 (Segmentation fault).", "SIGSEGV"),
        ("[1]    22 killed     vllm serve org/tiny", "SIGKILL"),
        ("Loading shards:  40% Completed | 2/5 [00:10<00:15,  5.1s/it]Killed", "SIGKILL"),
        ("F0305 17:47:37.123456    22 transfer.cpp:88] Check failed: ret == 0", "SIGABRT"),
        ("Assertion failed: !_more (src/fq.cpp:80)", "SIGABRT"),
        ("*** stack smashing detected ***: terminated", "SIGABRT"),
        (
            "libc++abi: terminating due to uncaught exception of type std::length_error: vector",
            "length_error",
        ),
        (
            "Indexing.cu:9: select: block: [1,0,0], thread: [0,0,0] Assertion `index < size` failed.",
            "CUDA error",
        ),
    ],
)
def test_a_death_is_read_from_whoever_saw_it(line, exception):
    cause = read_text(f"{samples.BANNER}{line}\n").cause
    assert (cause and cause.exception) == exception


def test_of_two_ranks_the_one_that_began_to_fail_first_is_blamed():
    first = samples.worker_fails(1, samples.OOM).splitlines(keepends=True)
    second = samples.worker_fails(0, "RuntimeError: NCCL error: unhandled system error")
    assert read_text("".join([*first[:3], second, *first[3:]])).cause.exception == "OutOfMemoryError"


def test_a_client_or_an_orphan_does_not_explain_a_death():
    orphan = samples.traceback("FileNotFoundError: [Errno 2] No such file", *samples.SPAWN)
    assert read_text(samples.START_FAILED + orphan).cause is None
    assert read_text(samples.CLIENT_FAILED + samples.ENGINE_DEAD).cause is None


def test_another_containers_traceback_does_not_explain_a_death():
    text = samples.printed("llm-1  |", samples.START_FAILED) + samples.printed(
        "ui-1  |", samples.CLIENT_FAILED
    )
    assert read_text(text).cause is None


@pytest.mark.parametrize("row", ['2026-03-05T17:47:37Z,"{doubled}"', "| 1772732857000 | {line} |"])
def test_a_log_services_table_reads_as_the_log_does(row):
    lines = samples.RAY_KEY_ERROR.splitlines()
    table = "\n".join(row.format(line=line, doubled=line.replace('"', '""')) for line in lines)
    cause = read_text(table).cause
    assert cause.message == read_text(samples.RAY_KEY_ERROR).cause.message
    assert "initialize_from_config" in [frame.function for frame in cause.frames]


def test_an_operators_error_is_taken_out_of_dynamos():
    cause = read_text(
        "Traceback (most recent call last):\n"
        '  File "/app/vllm/v1/engine/core.py", line 9, in run_engine_core\n'
        "torch._dynamo.exc.TorchRuntimeError: RuntimeError when making fake tensor call\n"
        "  Explanation: Dynamo failed to run FX node with fake tensors: call_function <built-in function "
        "linear>(*(FakeTensor(..., size=(s4, 8)),), **{}): got RuntimeError('widths (8 and 9) differ')\n"
        "  Hint: Your code may result in an error when running in eager.\n"
    ).cause
    assert (cause.exception, cause.message) == ("RuntimeError", "widths (8 and 9) differ")
