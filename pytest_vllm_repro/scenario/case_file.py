"""Writes a case file. Every value becomes a literal and every remark a comment, so no text becomes code."""

import ast
import keyword
import math
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from importlib.util import decode_source

from pytest_vllm_repro import models
from pytest_vllm_repro.guest.replay.player import EVIDENCE, OWN_MODEL
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import FIRST_ENGINE, Check, Request, Scenario, Step
from pytest_vllm_repro.scenario.sizes import FAMILIES, device_count
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.redact import REDACTED
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.symptoms import Symptom

_WIDTH = 110
PLAIN_REQUEST = Request(1, "/v1/completions", {"model": OWN_MODEL, "prompt": "Hello", "max_tokens": 8})
_SHORTHANDS = {"/v1/completions": ("complete", "prompt"), "/v1/chat/completions": ("chat", "messages")}
_STANDARD_IMPORTS = {
    "os": "import os",
    "time": "import time",
    "ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor",
    "suppress": "from contextlib import suppress",
    "HERE": "from pathlib import Path",
    "httpx": "\nimport httpx",
}
_STARTS = re.compile(r"^vllm_(serve|pair)$|\bmark\.vllm$")
_NOT_OF_THE_LAUNCH = ("cluster", "connector", "transfer")
_NEEDED_BY_A_LAUNCH = {
    "os": "import os",
    "models": "from pytest_vllm_repro import models",
    "HERE": "from pathlib import Path\nHERE = Path(__file__).parent",
}


class _Code(str):
    """Source text of our own making. Any other value is written as a literal."""


def case_source(
    bug: Bug,
    scenario: Scenario,
    needs: Requirement,
    summary: str,
    remarks: Sequence[str] = (),
    *,
    shared: bool = False,
) -> str:
    """`summary` is our own wording; `remarks` may hold anything. `shared`: it uses `vllm_engine`."""
    names = {"Bug", *(type(symptom).__name__ for symptom in bug.symptoms)}
    body = [f"engine = {'vllm_engine' if shared else _serve(scenario)}", *_steps(bug, scenario)]
    called = {node.id for node in ast.walk(ast.parse("\n".join(body))) if isinstance(node, ast.Name)}
    names |= {name for name in called if name == "Load" or name.startswith("assert_")}
    imports = [*sorted(names), *(["models"] if isinstance(scenario.launch.model, GeneratedModel) else [])]
    fixtures = "vllm_serve, vllm_cluster" if scenario.nodes else "vllm_engine" if shared else "vllm_serve"
    lines = [
        f'"""{summary}"""\n',
        *_comments(remarks),
        "",
        *(line for name, line in _STANDARD_IMPORTS.items() if name in called),
        "\nimport pytest\n",
        f"from pytest_vllm_repro import {', '.join(imports)}",
        *(["HERE = Path(__file__).parent"] if "HERE" in called else []),
        f"BUG = {_bug(bug)}",
        f"@{_marker(replace(needs, count=needs.count and device_count(scenario.launch.options)))}",
        *([f"@{_serve(scenario, 'pytest.mark.vllm')}"] if shared else []),
        "@pytest.mark.bug(BUG)",
        f"def test_{re.sub(r'[^a-z0-9]+', '_', bug.id.lower())}({fixtures}):",
        *(f"    {line}" for line in body),
    ]
    return _formatted(lines)


def script_case_source(
    bug: Bug | None, script: str, needs: Requirement, remarks: Sequence[str], needs_values: bool
) -> str:
    """`script` is relative to the case."""
    names = sorted({"Bug", *(type(symptom).__name__ for symptom in bug.symptoms)}) if bug else []
    return _formatted(
        [
            '"""Drafted around a script."""\n',
            *_comments(remarks),
            "\nimport pytest\n",
            *([f"from pytest_vllm_repro import {', '.join(names)}\n", f"BUG = {_bug(bug)}"] if bug else []),
            f"@{_marker(needs)}",
            *(["@pytest.mark.needs_values"] if needs_values else []),
            *(["@pytest.mark.bug(BUG)"] if bug else []),
            "def test_script(vllm_script):",
            f"    {_call('vllm_script', [script])}",
        ]
    )


def without_other_tests(source: bytes, name: str) -> str:
    """Every line keeps its number."""
    lines = decode_source(source).split("\n")
    for node in ast.parse(source).body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if node.name.lower().startswith("test") and node.name != name.partition("::")[0]:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) - 1
            lines[first : node.end_lineno] = [""] * len(lines[first : node.end_lineno])
    return "\n".join(lines)


def relaunched_source(source: bytes, name: str, launch: Launch) -> str:
    """Return the test of this name as it was written, but with this launch for its engine or its pair."""
    tree = ast.parse(without_other_tests(source, name))
    call = ast.parse(_serve(Scenario({FIRST_ENGINE: launch})), mode="eval").body
    assert isinstance(call, ast.Call)
    starts = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and _STARTS.search(ast.unparse(node.func))
    ]
    if not starts:
        raise BadInput(
            "reduce cannot find where the test starts its engine; call vllm_serve in the test's own file"
        )
    for node in starts:
        node.args = call.args
        node.keywords = [
            *call.keywords,
            *(given for given in node.keywords if given.arg in _NOT_OF_THE_LAUNCH),
        ]
    used = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
    bound = {node.asname or node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    added = [line for word, line in _NEEDED_BY_A_LAUNCH.items() if word in used - bound]
    is_heading = [isinstance(node, ast.Expr | ast.Import | ast.ImportFrom) for node in tree.body]
    tree.body[is_heading.index(False) : 0] = ast.parse("\n".join(added)).body
    return _formatted([ast.unparse(tree)])


def _comments(remarks: Sequence[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="# ", subsequent_indent="#   ")
    return [line for remark in remarks for line in wrapper.wrap(one_line(remark, 600))]


def _formatted(lines: Sequence[str]) -> str:
    formatter = [sys.executable, "-P", "-m", "ruff", "format", "--isolated", f"--line-length={_WIDTH}", "-"]
    return subprocess.check_output(formatter, input="\n".join(lines), encoding="utf-8", process_group=0)


def _steps(bug: Bug, scenario: Scenario) -> list[str]:
    steps: Sequence[Step] = scenario.steps or [PLAIN_REQUEST]
    acceptable = f"not in {bug.refusals}" if bug.refusals else "< 500" if scenario.steps else "== 200"
    if not any(step.sent for step in steps):
        return [line for step in steps for line in _step(step, acceptable)]
    lines = ["# Each of these begins as many seconds after the first as it did in the recording."]
    for step in steps:
        calls = [f"time.sleep({step.sent - steps[0].sent:.3f})", *_step(step, acceptable)]
        lines += [f"def step_{step.number}():", *(f"    {line}" for line in calls)]
    names = ", ".join(f"step_{step.number}" for step in steps)
    return [
        *lines,
        f"with ThreadPoolExecutor({len(steps)}) as pool:",
        f"    list(pool.map(lambda step: step(), [{names}]))",
    ]


def _step(step: Step, acceptable: str) -> list[str]:
    if isinstance(step, Check):
        options = dict(step.options)
        loads = (
            [_call("Load", keywords=load | {"rate": float(load["rate"])})]
            if (load := options.pop("load", None))
            else []
        )
        return [_call(step.name, [_Code("engine"), *loads], options)]
    if step.leaves_after == 0:
        patience = {"timeout": round(max((step.ended or 0) - step.sent, 0.001), 3)}
        return ["with suppress(httpx.TimeoutException):", f"    {_send(step, 'httpx.request', **patience)}"]
    if step.leaves_after:
        return [
            f"with {_send(step, 'httpx.stream', timeout=None)} as reply:",
            f"    list(zip(range({step.leaves_after}), filter(None, reply.iter_lines()), strict=False))",
        ]
    lines = [
        f"reply = {_send(step) if step.method == 'POST' else _send(step, 'httpx.request', timeout=None)}"
    ]
    if step.blamed or (step.status or 0) < 400:
        lines.append(f"assert reply.status_code {acceptable}")
    if step.blamed and step.in_stream:
        lines.append("""assert '{"error":' not in reply.text""")
    checks = {"assert_no_garbage": step.checks_garbage, "assert_keeps_promises": step.checks_promises}
    return [*lines, *(f"{name}(reply)" for name, is_wanted in checks.items() if is_wanted)]


def _bug(bug: Bug) -> _Code:
    symptoms = [_symptom(symptom) for symptom in bug.symptoms]
    keywords: dict[str, object] = {"id": bug.id, "title": bug.title}
    if bug.url:
        keywords["url"] = bug.url
    keywords["symptom"] = symptoms[0] if len(symptoms) == 1 else symptoms
    if bug.affects:
        keywords["affects"] = bug.affects[0] if len(bug.affects) == 1 else list(bug.affects)
    if bug.flaky:
        keywords["flaky"] = True
    return _call("Bug", keywords=keywords)


def _symptom(symptom: Symptom) -> _Code:
    given = {name: value for name, value in asdict(symptom).items() if value is not None}
    if (
        isinstance(pattern := given.get("match"), str)
        and "\\" in pattern
        and re.fullmatch(r"[ !#-~]*[ !#-\[\]-~]", pattern)
    ):
        given["match"] = _Code(f'r"{pattern}"')
    positional = [
        given.pop(field.name) for field in fields(symptom) if not field.kw_only and field.name in given
    ]
    return _call(type(symptom).__name__, positional, given)


def _marker(needs: Requirement) -> _Code:
    given = {name: value for name, value in asdict(needs).items() if value}
    return _call("pytest.mark.gpu", keywords={"count": needs.count, **given})


def _serve(scenario: Scenario, function: str = "vllm_serve") -> _Code:
    keywords: dict[str, object] = dict(scenario.launch.flags)
    if scenario.nodes:
        keywords["cluster"] = _call("vllm_cluster", keywords={"nodes": scenario.nodes})
    if scenario.launch.env:
        keywords["env"] = {
            name: _call("os.environ.get", [name, value]) if value == REDACTED else value
            for name, value in scenario.launch.env.items()
        }
    return _call(function, [_model(scenario.launch.model), *scenario.launch.args], keywords)


def _model(model: GeneratedModel | str) -> object:
    if isinstance(model, str):
        return model
    if model.is_full_size and not model.own_files.names and models.full_size(model.config) == model:
        return _call("models.full_size", [model.config])
    for family in FAMILIES.values():
        config, usual = (one.config.get("text_config", one.config) for one in (model, family()))
        if config["model_type"] == usual["model_type"]:
            changes = {
                name: value for name, value in config.items() if name not in usual or usual[name] != value
            }
            if family(**changes) == model:
                return _call(f"models.{family.__name__}", keywords=changes)
    return _call("models.GeneratedModel", [model.config], model.parts)


def _send(request: Request, client: str | None = None, **options: object) -> _Code:
    """`client` is a function of httpx, for what the engine's own methods cannot do."""
    body, headers = request.body, dict(request.headers)
    content = _Code(f"(HERE / {request.file!r}).read_bytes()") if request.file else request.content
    if isinstance(body, dict) and body.get("model") == OWN_MODEL:
        method, first = _SHORTHANDS.get(request.path, ("", ""))
        if method and first in body and not headers and not client:
            others = {name: value for name, value in body.items() if name not in ("model", first)}
            return _call(f"engine.{method}", [body[first]], others)
        body = {**body, "model": _Code("engine.model")}
    if client:
        headers.setdefault("authorization", f"Bearer {REDACTED}")
    given = {"json": body, "content": content or None, "headers": headers or None}
    keywords = {name: value for name, value in given.items() if value is not None} | options
    if client:
        return _call(
            client, [request.method, _Code(f"engine.url + {request.path!r}")], keywords | {"trust_env": False}
        )
    return _call("engine.post", [request.path], keywords)


def _call(function: str, arguments: Sequence[object] = (), keywords: Mapping[str, object] = {}) -> _Code:
    odd = {name: value for name, value in keywords.items() if not _is_keyword_name(name)}
    parts = [*map(_literal, arguments)]
    parts += [f"{name}={_literal(value)}" for name, value in keywords.items() if name not in odd]
    parts += [f"**{_literal(odd)}"] if odd else []
    return _Code(f"{function}({', '.join(parts)})")


def _literal(value: object) -> str:
    if isinstance(value, _Code):
        return value
    if isinstance(value, str) and EVIDENCE in value:
        return " + str(HERE) + ".join(map(repr, value.split(EVIDENCE))).removeprefix("'' + ")
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = [*map(_literal, value)]
        is_long_run = len(items) > 8 and len(set(items)) == 1
        return f"[{items[0]}] * {len(items)}" if is_long_run else f"[{', '.join(items)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, str | bytes | int | float):
        return repr(value)
    raise TypeError(f"{value!r} is not plain data")


def _is_keyword_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
