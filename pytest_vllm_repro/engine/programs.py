"""The programs that a scenario can name."""

from pytest_vllm_repro.engine.executable import Executable
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.engine.script import Script
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Start
from pytest_vllm_repro.support.errors import BadInput

_PROGRAMS = (VllmServe, Script, Executable)


def program_type(start: Start) -> type[Program]:
    for program in _PROGRAMS:
        if program.kind == start.program:
            return program
    raise BadInput(f"the scenario names the unknown program {start.program!r}. Update pytest-vllm-repro.")


def program_of(launch: Launch, start: Start) -> Program:
    return program_type(start)(launch, **start.settings)
