"""The look-up of facts in a build's source, and the rule that every name of vLLM's is declared as one."""

import re

import pytest

from pytest_vllm_repro.facts.check import FACTS, BuildSource, broken_facts
from pytest_vllm_repro.facts.fact import Fact
from pytest_vllm_repro.guest.script.vllm_repro_script import COUNTED_METHODS, OUTPUTS_MODULE
from pytest_vllm_repro.support.paths import PACKAGE_DIR

CORE = '''
import psutil

class Core:
    def step(self):
        """Logs "Worker proc %s died unexpectedly"."""
        # name="vllm:steps"
        set_process_title(f"Core_{self.rank}")
        Counter(name="vllm:steps")
        logger.error(
            "Worker proc %s died "
            f"unexpectedly after {self.seconds} s"
        )
'''


@pytest.mark.parametrize(
    ("fact", "old", "new"),
    [
        (Fact("log line", "Worker proc {} died unexpectedly"), '%s died "', '%s ended "'),
        (Fact("metric", "vllm:steps_total"), '(name="vllm:steps"', '(name="vllm:steps_done"'),
        (Fact("process title", "Core"), '"Core_', '"CoreLoop_'),
        (Fact("function", "step"), "def step", "def step_once"),
        (Fact("attribute", "vllm.core:Core.step"), "class Core", "class Loop"),
        (Fact("attribute", "vllm.core:psutil"), "import psutil", "import os"),
    ],
)
def test_a_renamed_fact_is_gone_although_a_comment_still_has_it(tmp_path, fact, old, new):
    (package := tmp_path / "vllm").mkdir()
    (package / "core.py").write_text(CORE)
    assert BuildSource(package).has(fact)
    (package / "core.py").write_text(CORE.replace(old, new))
    assert not BuildSource(package).has(fact)


def test_a_fact_is_missed_by_name_and_only_in_its_own_releases(tmp_path):
    module = "module 'vllm.v1.executor.ray_executor_v2'"
    assert module in broken_facts(tmp_path, "0.20.0rc1+cpu")
    assert module not in broken_facts(tmp_path, "0.19.1")
    variable = "variable 'VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE'"
    assert variable in broken_facts(tmp_path, "0.32.0")
    assert variable not in broken_facts(tmp_path, "0.33.0")


def test_every_variable_metric_and_module_that_the_source_names_is_declared():
    declared = {fact.name.partition(":" if fact.kind == "attribute" else " ")[0] for fact in FACTS}
    # The first is an entry point's group, and the second is set by vLLM's image and not read by vLLM.
    declared |= {"vllm.general_plugins", "VLLM_BUILD_COMMIT"}
    quoted = re.compile(r'"(VLLM_[A-Z_\d]*[A-Z\d]|vllm:\w+|vllm(?:\.\w+){2,})"')
    undeclared = {
        f"{name} in {file.relative_to(PACKAGE_DIR)}"
        for file in PACKAGE_DIR.rglob("*.py")
        for name in quoted.findall(file.read_text())
        if name not in declared
    }
    assert not undeclared, "declare these in facts/names.py, with the releases that have them"
    patched = {Fact("attribute", f"{OUTPUTS_MODULE}:OutputProcessor.{name}") for name in COUNTED_METHODS}
    assert patched <= set(FACTS)
