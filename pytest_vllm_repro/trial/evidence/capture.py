"""Turns what a trial's engines were given and sent into a scenario, without its secrets."""

import json
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any

import yaml

from pytest_vllm_repro.checks.garbage import was_judged
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.traffic.recording import Exchange
from pytest_vllm_repro.guest.replay.player import EVIDENCE, OWN_MODEL
from pytest_vllm_repro.scenario.given_files import GivenFiles, paths_in_request, with_texts
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario, Step
from pytest_vllm_repro.support.redact import learn_secrets_of_request, public_headers, redact, redact_data
from pytest_vllm_repro.trial.engines import TrialEngines


def learn_secrets_sent(engines: TrialEngines) -> None:
    """Learn the secrets in all requests, since a reply, a log or another request can repeat one."""
    for server in engines.servers:
        for exchange in server.client.recording.exchanges():
            body = bytes(exchange.body or b"").decode(errors="replace")
            learn_secrets_of_request(exchange.own_headers, exchange.path, body)


def capture_scenario(engines: TrialEngines, given: GivenFiles) -> Scenario:
    servers = {server.name: server for server in engines.servers}
    given.add(engines.given_paths)
    uploads: dict[str, bytes] = {}
    steps = [step for server in servers.values() for step in _steps(server, engines, given, uploads)]
    steps.sort(key=lambda step: step.sent)
    launches = {name: _launch(server.program.launch, given) for name, server in servers.items()}
    return Scenario(
        launches,
        tuple(_numbered(steps)),
        {name: server.watch.cluster.nodes for name, server in servers.items() if server.watch.cluster.nodes},
        given.contents | uploads,
        engines.deadlines.for_real_cards() if engines.launcher.simulation else engines.deadlines,
        {name: server.start for name, server in servers.items()},
    )


def _launch(original: Launch, given: GivenFiles) -> Launch:
    launch = Launch.from_json(given.pointing_at_copies(original.without_secrets().to_json()))
    config = (launch.value("config") or "").removeprefix(f"{EVIDENCE}/")
    if launch.config and config in given.contents:
        # It may name other files, which `repro.sh` finds from its own folder.
        options = with_texts(launch.config, lambda text: text.replace(f"{EVIDENCE}/", ""))
        given.contents[config] = yaml.safe_dump(options, sort_keys=False).encode()
    return launch


def _numbered(steps: list[Step]) -> list[Step]:
    numbered: list[Step] = []
    number = 0
    for step in steps:
        number += step.number
        ended = None if step.ended is None else round(step.ended - steps[0].sent, 6)
        sent = round(step.sent - steps[0].sent, 6)
        numbered.append(replace(step, number=step.number and number, sent=sent, ended=ended))
    return numbered


def _steps(server: Server, engines: TrialEngines, given: GivenFiles, uploads: dict[str, bytes]) -> list[Step]:
    """Return an engine's steps. A check stands for the requests that it sent."""
    name, since = server.name, engines.test_began
    checks = [check for check in server.checks if check.sent >= since]
    steps: list[Step] = [*checks]
    for index, exchange in enumerate(server.client.recording.exchanges(), 1):
        in_check = any(check.sent <= exchange.sent <= (check.ended or exchange.sent) for check in checks)
        if in_check or exchange.body is None or not exchange.is_whole or "upgrade" in exchange.headers:
            continue
        payload = _payload(exchange, bytes(exchange.body), server.signs.model)
        if "content" not in payload and "body" not in payload:
            if exchange.probe:
                continue
            uploads[payload.setdefault("file", f"files/{name}-request-{index}")] = bytes(exchange.body)
        if "body" in payload and (b"lora_path" in exchange.body or b"file://" in exchange.body):
            given.add(paths_in_request(payload["body"]))
            payload["body"] = given.pointing_at_copies(payload["body"])
        payload |= redact_data({name: payload[name] for name in ("body", "content") if name in payload})
        has_left = exchange.closed_by == "client"
        steps.append(
            Request(
                0 if exchange.probe else 1,
                redact(exchange.path),
                **payload,
                method=exchange.method,
                engine=name,
                sent=exchange.sent,
                ended=exchange.ended,
                leaves_after=(exchange.stream.events if exchange.stream else 0) if has_left else None,
                follows=exchange.headers.get("x-request-id") if server.start.takes_kv_from else None,
                status=None if exchange.closed_by == "engine" else exchange.outcome,
                in_stream=exchange.outcome != exchange.status,
                blamed=exchange.sent >= since and exchange is engines.blamed,
                checks_garbage=exchange.sent >= since and was_judged(bytes(exchange.reply)),
                is_earlier=exchange.sent < since,
            )
        )
    return steps


def _payload(exchange: Exchange, content: bytes, model: str) -> dict[str, Any]:
    """Return a request's payload as JSON data or else as text, if that loses only white space."""
    headers = public_headers(exchange.own_headers)
    # A replay has a key of its own, and leaves it out where the test's was refused.
    headers.pop("authorization", None)
    if exchange.status == HTTPStatus.UNAUTHORIZED:
        headers["authorization"] = ""
    payload: dict[str, Any] = {"headers": headers}
    if headers.get("content-type", "").startswith("multipart/"):
        return payload
    with suppress(ValueError, RecursionError):
        text = payload["content"] = content.decode()
        body = json.loads(text)
        spellings = ("".join(json.dumps(body, ensure_ascii=plain).split()) for plain in (True, False))
        if (
            body is not None
            and headers.get("content-type") == "application/json"
            and "".join(text.split()) in spellings
        ):
            del headers["content-type"]
            is_own = isinstance(body, dict) and body.get("model") == model
            return {"headers": headers, "body": body | {"model": OWN_MODEL} if is_own else body}
    return payload
