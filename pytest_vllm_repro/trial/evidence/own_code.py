"""A wrong answer is told only by the test's own code, so `repro.sh` gets that code to run."""

import ast
import json
import traceback
from pathlib import Path
from typing import Any

from pytest_vllm_repro.scenario.case_file import without_other_tests
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.trial import Trial

_FIXTURES = {"vllm_serve", "vllm_engine"}


class NotReplayable(Exception):
    """What `repro.sh` would lack."""


def own_code(trial: Trial, engines: TrialEngines) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return what `replay/body.py` needs to know, and the file that it runs."""
    plan, fault = trial.plan, trial.judgement.fault
    name = plan.test.partition("::")[2].partition("[")[0]
    try:
        source = without_other_tests(Path(plan.path).read_bytes(), name)
        [test] = [
            node for node in ast.parse(source).body if type(node) is ast.FunctionDef and node.name == name
        ]
    except (OSError, SyntaxError, ValueError):
        raise NotReplayable("only the test's own code can tell, and it is not a plain function") from None
    wanted, parameters = {argument.arg for argument in test.args.args}, json.loads(plan.parameters)
    if lacking := sorted(wanted - _FIXTURES - parameters.keys()):
        raise NotReplayable(
            f"only the test's own code can tell, and it needs {', '.join(lacking)} from pytest"
        )
    if any(server.start.takes_kv_from or not server.program.takes_vllm_options for server in engines.servers):
        raise NotReplayable("only the test's own code can tell, and it needs fixtures from pytest")
    innermost = traceback.extract_tb(trial.ending.__traceback__)[-1:] if trial.ending else []
    described = {
        "file": "replay/test.py",
        "function": name,
        "fixtures": sorted(wanted & _FIXTURES),
        "parameters": {parameter: value for parameter, value in parameters.items() if parameter in wanted},
        "line": next((frame.lineno for frame in innermost if frame.filename == plan.path), None),
        "message": fault and fault.assertion,
    }
    return described, {"replay/test.py": redact(source).encode()}
