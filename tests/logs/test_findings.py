"""The lines that give a reason, and trouble in which nothing dies."""

import pytest

from tests.logs import samples
from tests.logs.samples import API, CORE, CORE_STEP, FROM, SERVING, core_dies, logged, read_text, traceback

NCCL_WARNING = "node:31:40 [0] transport/net.cc:9 NCCL WARN socketStartConnect: no route to host\n"
ASSERTION = "/src/Gather.cu:8: gather: block: [0,0,0], thread: [{},0,0] Assertion `row < rows` failed.\n"
WAITING = logged(
    CORE, "INFO", "shm_broadcast.py:7", "No available shared memory broadcast block found in 60 s"
)
IDLE = "Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: 0.0 tokens/s, Running: {} reqs"
FAILED = samples.ANSWERED.replace("200 OK", "500 Internal Server Error")
REFUSED = traceback("openai.NotFoundError: Error code: 404 - no such model", "app.py:<module>")


def dies_of(error):
    return core_dies(traceback(error, *CORE_STEP))


@pytest.mark.parametrize(
    ("text", "reasons"),
    [
        (
            NCCL_WARNING + dies_of("RuntimeError: NCCL error: unhandled system error"),
            ["NCCL WARN socketStartConnect: no route to host"],
        ),
        (
            "".join(map(ASSERTION.format, range(9))) + dies_of("RuntimeError: device-side assert triggered"),
            ["/src/Gather.cu:8: gather: Assertion `row < rows` failed."],
        ),
        (
            dies_of(
                "RuntimeError: Ninja build failed.\n" + "nvcc -c a.cu\n" * 50 + "a.cu:1: fatal error: no b.h"
            ),
            ["a.cu:1: fatal error: no b.h"],
        ),
        (
            core_dies(
                traceback(samples.OOM, *CORE_STEP) + FROM + traceback("RuntimeError: Try 8.", "a.py:f")
            ),
            ["Try 8."],
        ),
        (NCCL_WARNING + ASSERTION + dies_of(samples.INDEX_ERROR), []),
    ],
    ids=["nccl", "kernel", "compiler", "vllm's advice", "unrelated"],
)
def test_the_reason_is_kept_beside_the_cause_and_never_in_it(text, reasons):
    reading = read_text(text)
    assert list(reading.reasons) == reasons
    assert not any(reason in reading.cause.message for reason in reasons)


SIGNALLED = "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGILL: 4>."
SCRIPTED = "failed in the TorchScript interpreter.\nTraceback of TorchScript (most recent call last):\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            traceback(SIGNALLED, "subprocess.py:check")
            + FROM
            + traceback("RuntimeError: Error raised in subprocess:", "vllm/registry.py:_run_in_subprocess"),
            "SIGILL: A subprocess died with <Signals.SIGILL: 4>",
        ),
        (
            dies_of(f"RuntimeError: {SCRIPTED}{samples.frames('m.py:f')}ValueError: inner"),
            "ValueError: inner",
        ),
        (dies_of(samples.INDEX_ERROR).replace("] Index", "[] Index"), samples.INDEX_ERROR),
        ("I get `ValueError: lower `top_k` or `n`.` every time", "ValueError: lower `top_k` or `n`."),
        ("stopped by <class 'KeyError'>; no shard 3", "KeyError: no shard 3"),
        ("kernels.errors.TooWide: 9 columns", "TooWide: 9 columns"),
        ("vllm.engine.AsyncEngine: started", "None"),
        (
            samples.ENGINE_DEAD
            + logged(API, "ERROR", "serving.py:7", traceback("KeyError: 1", "vllm/entrypoints/serving.py:f")),
            "None",
        ),
    ],
    ids=[
        "signal",
        "nested",
        "damaged prefix",
        "backticks",
        "class repr",
        "odd class",
        "logger's name",
        "after the death",
    ],
)
def test_causes_that_hide(text, cause):
    assert str(read_text(text).cause).partition("\n")[0] == cause


def test_a_segfault_under_ray_keeps_its_stack():
    said = (
        "*** SIGSEGV received at time=1 on cpu 3 ***\nPC: @ 0x7f (unknown) launch\n"
        "Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n"
        '  File "/vllm/ops.py", line 3 in launch\n  File "/vllm/worker.py", line 9 in execute_model\n'
    )
    cause = read_text(samples.printed("(RayWorkerWrapper pid=5, ip=192.0.2.2)", said)).cause
    assert (cause.exception, [frame.function for frame in cause.frames]) == (
        "SIGSEGV",
        ["execute_model", "launch"],
    )


def reports(*running):
    return "".join(logged(API, "INFO", "loggers.py:2", IDLE.format(count)) for count in running)


@pytest.mark.parametrize(
    ("text", "finding"),
    [
        (SERVING + WAITING, "hang"),
        (SERVING + reports(2, 2, 2), "hang"),
        (SERVING + reports(2, 2), None),
        (SERVING + reports(0, 0, 0), None),
        (SERVING + WAITING + samples.GENERATING, None),
        (samples.BANNER + WAITING + samples.READY, None),
        (SERVING + samples.HANDLED_500 + FAILED, "failed-requests"),
        (SERVING + FAILED.replace("500 Internal Server Error", "400 Bad Request"), None),
        (SERVING + WAITING + samples.ENGINE_DEAD + FAILED, "crash"),
        (SERVING + "UserWarning: resource_tracker: process died unexpectedly, relaunching.", None),
        (SERVING + dies_of(""), "crash"),
        (SERVING + traceback("", *samples.REQUEST), "failed-requests"),
        (traceback("", *samples.MAIN) + samples.READY, None),
        (logged(CORE, "WARNING", "ops.py:3", traceback("", *samples.MAIN)), None),
        (logged(API, "ERROR", "serving_chat.py:3", "KeyError: 'role'"), "failed-requests"),
        (REFUSED, "failed-requests"),
        (REFUSED + FROM + traceback("", "app.py:<module>"), "failed-requests"),
        ("Some Ray subprocesses exited unexpectedly:\n  gcs_server [exit code=1]", "crash"),
    ],
    ids=range(18),
)
def test_what_kind_of_trouble_a_log_shows(text, finding):
    reading = read_text(text)
    assert (reading.finding, reading.cause) == (finding, None)


def test_failed_requests_are_counted_by_route():
    assert read_text(SERVING + FAILED * 3).failed_requests == {"POST /v1/completions 500": 3}
