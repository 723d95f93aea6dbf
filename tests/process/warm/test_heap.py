"""A fork server's imports stay out of the collector's way, and an engine's own objects do not."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, weakref
from pytest_vllm_repro.guest.warm_heap import never_collected

class Cycle:
    def __init__(self):
        self.me = self

with never_collected():
    pass
with never_collected():
    early, many = weakref.ref(Cycle()), [{"number": [number]} for number in range(1000)]
    gc.collect(0) if COLLECTS else None
    late_in_block = weakref.ref(Cycle())
many[0]["held"] = Cycle()
held, later = weakref.ref(many[0]["held"]), weakref.ref(Cycle())
gc.freeze()
gc.collect()
assert later() and gc.isenabled()
gc.unfreeze()
gc.collect()
assert held() and late_in_block() and not later() and bool(early()) != COLLECTS
assert not any(found is many for found in gc.get_objects())
del many
gc.collect()
assert not held()
"""


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the collector's links differ")
@pytest.mark.parametrize("collects", [False, True])
def test_thawing_reaches_only_what_came_after_the_imports(collects):
    subprocess.run([sys.executable, "-X", "dev", "-c", f"COLLECTS = {collects}\n{SCRIPT}"], check=True)
