import tracemalloc
from itertools import chain, repeat

import pytest

from pytest_vllm_repro.logs.reader import read_chunks
from pytest_vllm_repro.logs.text.excerpts import BLOCK_BYTES, excerpts
from pytest_vllm_repro.logs.text.lines import split_lines
from tests.logs import samples

CRASH = b"\n" + samples.core_dies(samples.traceback(samples.INDEX_ERROR, *samples.CORE_STEP)).encode()


def flood(unit, megabytes):
    return repeat(unit * (BLOCK_BYTES // len(unit)), megabytes * 16)


@pytest.mark.parametrize(
    ("before", "after"),
    [(samples.HANDLED_500.encode(), samples.ENGINE_DEAD.encode()), (b"\xff\xfe\x80 \xc3", b"x")],
    ids=["tracebacks", "invalid-utf-8-in-one-line"],
)
def test_the_cause_is_found_in_the_middle_of_a_flood(before, after):
    reading = read_chunks(chain([samples.SERVING.encode()], flood(before, 4), [CRASH], flood(after, 4)))
    assert str(reading.cause) == samples.INDEX_ERROR
    assert reading.version == "0.19.0"


@pytest.mark.parametrize("unit", [b"Error: x\n", b"50%|#####|\r", b"(a pid=1) x ", b'File "a", line 1 '])
def test_a_flood_of_short_lines_is_parsed_only_in_part(unit):
    chunks = [*flood(unit, 1), CRASH, *flood(unit, 1)]
    assert sum(1 for _ in split_lines(excerpts(chunks))) < 25_000
    assert str(read_chunks(chunks).cause) == samples.INDEX_ERROR


def test_memory_does_not_grow_with_the_log():
    def peak(megabytes):
        tracemalloc.start()
        try:
            assert read_chunks(chain(flood(b"." * 4095 + b"\n", megabytes), [CRASH])).cause
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(40) < 1.2 * peak(4)
