"""A vision model does not start if one image is larger than `--mm-processor-cache-gb`.

At start-up vLLM processes the largest image that the model takes, and stores it in the processor's cache. The
cache raises for an item above its size. The fix serves such an item uncached.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="image-larger-than-cache-startup",
    title="An image larger than the processor cache stops the start",
    url="https://github.com/vllm-project/vllm/issues/52835",
    symptom=Crash("ValueError", match="value too large"),
    affects=">=0.17,<0.29",
)
ASK = [{"role": "user", "content": [models.image_part(), {"type": "text", "text": "Hello"}]}]

pytestmark = pytest.mark.gpu(cpu=True)


@pytest.mark.bug(BUG)
def test_cache_of_ten_kilobytes(vllm_serve):
    engine = vllm_serve(models.vision(), mm_processor_cache_gb=0.00001)
    assert engine.chat(ASK, max_tokens=2).status_code == 200


@pytest.mark.workaround(BUG, "Raise --mm-processor-cache-gb, or turn the cache off with 0")
def test_no_cache(vllm_serve):
    engine = vllm_serve(models.vision(), mm_processor_cache_gb=0)
    assert engine.chat(ASK, max_tokens=2).status_code == 200
