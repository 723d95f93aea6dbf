"""`report.md`: what a vLLM issue asks for, short enough to paste."""

import json
import re
import shlex

from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.guest.replay.player import EVIDENCE, OWN_MODEL
from pytest_vllm_repro.hardware.inventory import hardware_record
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.records.record import CAVEAT
from pytest_vllm_repro.scenario.scenario import Request, Scenario
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import count, shorten
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.trial import Trial

_PACKAGES = ("torch", "triton", "flashinfer-python", "transformers", "ray")
_LONGEST_BLOCK = 2000
_MOST_FRAMES = 8


def issue_report(scenario: Scenario, trial: Trial, engines: TrialEngines, commands: list[str]) -> str:
    launcher, fault = engines.launcher, trial.judgement.fault
    build = launcher.build
    hardware = hardware_record(trial.devices.inventory, build.platform, launcher.lease.devices)
    pins = [line for line in build.requirements().splitlines() if line.partition("==")[0] in _PACKAGES]
    facts = [f"{name}: {hardware[name]}" for name in ("count", "driver", "cuda") if hardware.get(name)]
    lines = [
        "### Environment",
        _block("text", "\n".join([f"vLLM {build.version} ({build.spec.label})", *pins])),
        _block("text", ", ".join([str(hardware["label"]), *facts])),
        *([f"The cards were simulated. {CAVEAT}"] if launcher.simulation else []),
        "### Command",
        *(["Run this in the attached folder."] if scenario.files else []),
        *(_block("sh", command) for command in commands),
    ]
    for source in filter(None, (server.program.source() for server in engines.servers)):
        if text := scenario.files.get(f"files/{source.name}"):
            lines += ["### Script", _block("python", text.decode(errors="replace").strip())]
    generated = [
        launch.model for launch in scenario.engines.values() if isinstance(launch.model, GeneratedModel)
    ]
    if generated:
        kind = "has its real size and dummy" if generated[0].is_full_size else "is a small one with random"
        lines.append(f"The model {kind} weights; its configuration is in the attached folder.")
    requests = [step for step in scenario.steps if isinstance(step, Request) and step.number]
    if requests:
        suspects = [request for request in requests if request.blamed]
        suspects += [request for request in requests if fault and (request.status or 500) >= 500][-1:]
        shown = [*suspects, requests[-1]][0]
        server = next(server for server in engines.servers if server.name == shown.engine)
        lines += ["### Request", _block("sh", _curl(shown, server))]
        if len(requests) > 1:
            lines.append(
                f"This is one of {count(len(requests), 'request')} that the engine got. repro.sh sends all."
            )
    lines += ["### Result", _block("text", trial.judgement.reason or "No failure.")]
    if fault and fault.cause:
        frames = [re.sub(r".*/(?:site|dist)-packages/", "", str(frame)) for frame in fault.cause.frames]
        lines += ["### Root cause", _block("text", "\n".join([*frames[-_MOST_FRAMES:], str(fault.cause)]))]
    lines.append("`repro.sh` in the attached folder runs the same again.")
    return "\n\n".join(lines).replace(f"{EVIDENCE}/", "") + "\n"


def _curl(request: Request, server: Server) -> str:
    body, headers = request.body, dict(request.headers)
    data = f"@{request.file}" if request.file else request.content
    if body is not None:
        is_own = isinstance(body, dict) and body.get("model") == OWN_MODEL
        data = json.dumps(body | {"model": server.signs.model} if is_own else body)
        headers["content-type"] = "application/json"
    words = ["curl", "-X", request.method, f"http://127.0.0.1:{server.client.port}{request.path}"]
    words += [word for name, value in headers.items() for word in ("-H", f"{name}: {value}")]
    return shlex.join([*words, *(["--data-binary", data] if data else [])])


def _block(language: str, text: str) -> str:
    """No run of backticks in the text can end it."""
    text = shorten(redact(text), _LONGEST_BLOCK)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
