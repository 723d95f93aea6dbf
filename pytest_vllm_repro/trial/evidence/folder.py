"""Writes down what was run and what happened, with tokens and keys redacted."""

import json
import os
import shlex
import shutil
from pathlib import Path
from typing import Any

from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.traffic.recording import Exchange
from pytest_vllm_repro.guest.replay.player import EVIDENCE
from pytest_vllm_repro.scenario.given_files import GivenFiles
from pytest_vllm_repro.scenario.scenario import SCENARIO_FILE, write_files
from pytest_vllm_repro.support.output import as_json, write_json, write_text
from pytest_vllm_repro.support.redact import (
    READ_BY_ENGINES,
    learn_secrets_in,
    public_headers,
    public_variables,
    redact,
    redact_bytes,
    redact_words,
)
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.evidence.capture import capture_scenario, learn_secrets_sent
from pytest_vllm_repro.trial.evidence.replay_plan import replay_plan
from pytest_vllm_repro.trial.evidence.report import issue_report
from pytest_vllm_repro.trial.evidence.script import repro_script
from pytest_vllm_repro.trial.trial import Trial

ENGINE_LOG = "engine.log"

_CHUNK = 1 << 20
_LONGEST_REQUEST = 1 << 20


def write_evidence(folder: Path, trial: Trial) -> None:
    if trial.opened:
        learn_secrets_sent(trial.opened)
    judgement = trial.judgement
    leased = [device.uuid for device in trial.opened.launcher.lease.devices] if trial.opened else []
    write_json(folder / "hardware.json", {**trial.devices.inventory.to_json(), "leased": leased})
    write_json(folder / "verdict.json", {"verdict": judgement.verdict, "reason": judgement.reason})
    if build := trial.installed:
        write_json(
            folder / "build.json", build.to_json() | {"notes": build.notes, "packages": build.packages}
        )
        for name, text in build.install_files().items():
            write_text(folder / name, text)
    if trial.opened:
        _write_engines(folder, trial, trial.opened)


def _write_engines(folder: Path, trial: Trial, engines: TrialEngines) -> None:
    if engines.servers:
        _write_replay(folder, trial, engines)
    for server in engines.servers:
        _write_server(folder / server.name, server, engines.launcher.folder)
    for cluster in engines.clusters:
        for node in cluster.running:
            _copy_log(node.log, folder / cluster.name / node.log.name)
        for log in cluster.worker_logs():
            _copy_log(log, folder / cluster.name / log.name)
        if cluster.plugin:
            shutil.copytree(
                cluster.plugin, folder / cluster.name / "plugin", ignore=shutil.ignore_patterns("*.pyc")
            )


def _write_replay(folder: Path, trial: Trial, engines: TrialEngines) -> None:
    given = GivenFiles(trial.settings.run_folder.parent)
    scenario = capture_scenario(engines, given)
    plan, probes = replay_plan(scenario, trial, engines, given)
    write_json(folder / SCENARIO_FILE, scenario.to_json())
    write_files(folder, {name: redact_bytes(content) for name, content in scenario.files.items()})
    write_files(folder, probes)
    write_text(folder / "replay" / "plan.json", json.dumps(plan, indent=2))
    write_text(
        folder / "repro.sh", repro_script(scenario, trial, engines, given, runs_test=bool(plan["test"]))
    )
    (folder / "repro.sh").chmod(0o755)
    commands = []
    for server in engines.servers:
        for name, source in server.program.own_files().items():
            write_files(folder, {f"{name}/{file.name}": file.read_bytes() for file in source.glob("*.py")})
        env = given.pointing_at_copies(public_variables(server.program.launch.env))
        settings = [f"{name}={shlex.quote(value.replace(f'{EVIDENCE}/', ''))}" for name, value in env.items()]
        commands.append(" ".join([*settings, command_line(server, engines.launcher.folder, given)]))
    write_text(folder / "report.md", issue_report(scenario, trial, engines, commands))


def command_line(server: Server, launcher_folder: Path, given: GivenFiles | None = None) -> str:
    """Return the engine's command, to be run in the evidence folder."""
    words = redact_words(server.program.as_typed(server.running.command.args))
    words = [word.replace(f"{EVIDENCE}/", "") for word in given.pointing_at_copies(words)] if given else words
    return shlex.join(word.removeprefix(f"{launcher_folder}/") for word in words)


def _write_server(folder: Path, server: Server, launcher_folder: Path) -> None:
    running = server.running
    _copy_log(running.log, folder / ENGINE_LOG)
    launch = server.program.launch
    # Evidence gets published, and the caller's other variables may hold secrets under any name.
    environment = {
        name: value
        for name, value in running.environment.items()
        if name in running.command.env or value != os.environ.get(name) or READ_BY_ENGINES.match(name)
    }
    environment |= public_variables(
        {
            name: value
            for name, value in environment.items()
            if name in launch.env or value == os.environ.get(name)
        }
    )
    ran = {"command": command_line(server, launcher_folder), "environment": environment}
    write_json(folder / "launch.json", {**launch.without_secrets().to_json(), **ran})
    with (folder / "requests.jsonl").open("w", encoding="ascii") as file:
        for exchange in server.client.recording.exchanges():
            print(as_json(_exchange_json(exchange), indent=None), file=file)
    if server.watch.stacks:
        write_text(folder / "stacks.txt", server.watch.stacks)
    if (model := launcher_folder / running.command.name / "model").is_dir():
        shutil.copytree(model, folder / "model")


def _exchange_json(exchange: Exchange) -> dict[str, Any]:
    body = (exchange.body or b"")[:_LONGEST_REQUEST].decode(errors="replace")
    try:
        sent = {"json": json.loads(body)}
    except (ValueError, RecursionError):
        sent = {"content": body}
    return {
        "method": exchange.method,
        "path": exchange.path,
        **sent,
        "headers": public_headers(exchange.own_headers),
        "probe": exchange.probe,
        "seconds": None if exchange.ended is None else round(exchange.ended - exchange.sent, 3),
        "status": exchange.status,
        "reply": exchange.status and exchange.reply.decode(errors="replace"),
        "reply_bytes": exchange.reply_size,
        "stream_error": (exchange.stream and exchange.stream.error) or None,
        "error": exchange.closed_by and f"the {exchange.closed_by} closed the connection",
    }


def _copy_log(source: Path, target: Path) -> None:
    """Copy a log without its secrets. Chunks end at line ends, so no secret is cut in two."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        end = source.stat().st_size  # A live engine can write faster than this copies.
        while reader.tell() < end and (chunk := reader.read(_CHUNK) + reader.readline(_CHUNK)):
            text = chunk.decode(errors="surrogateescape")
            learn_secrets_in(text)
            writer.write(redact(text).encode(errors="surrogateescape"))
