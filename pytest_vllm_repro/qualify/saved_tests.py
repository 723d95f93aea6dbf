"""Writes a qualification's checks as plain tests. Every value becomes a literal, so no text becomes code."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.qualify.defaults import assertion_that_it_stays, changed_defaults
from pytest_vllm_repro.qualify.deployment.deployment import Deployment
from pytest_vllm_repro.qualify.probes import COMPLETIONS, LEFT_STREAM, OWN_REQUEST, Probe
from pytest_vllm_repro.qualify.upgrade import SPEED, START, UpgradeOutcome, default_check
from pytest_vllm_repro.support.output import write_json, write_text
from pytest_vllm_repro.support.redact import REDACTED, public_variables, redact, redact_data, redact_words

TEST_FILE = "test_upgrade.py"
_HEAD = '''"""Written by `vllm-repro qualify`. Each test passes on the build that REFERENCE names."""

import json
import os
import re
from pathlib import Path

import httpx
import pytest

from pytest_vllm_repro import Load, assert_same_reply, models

REFERENCE = {reference!r}
MODEL = {model}
ARGS = {args!r}
ENV = {env}
REPLIES = json.loads(Path(__file__).with_name({replies!r}).read_text(encoding="utf-8"))

pytestmark = pytest.mark.gpu(count={devices}, cpu=True)
served = pytest.mark.vllm(MODEL, *ARGS, env=ENV)

def test_{start}(vllm_serve):
    vllm_serve(MODEL, *ARGS, {removed}env=ENV)
'''


def write_tests(
    folder: Path, deployment: Deployment, outcome: UpgradeOutcome, reference: str, limit: float
) -> None:
    stored = {
        probe.name: {"status_code": reply.status_code, "text": reply.text} for probe, reply in outcome.replies
    }
    # The name is part of the tests' digest, so that `bisect` does not take another run's trials for these.
    replies = f"replies-{digest(stored)}.json"
    kept = deployment.without(outcome.removed)
    removed = [word for option in deployment.options if option not in kept.options for word in option]
    public = public_variables(deployment.env)
    env = repr({name: value for name, value in public.items() if value != REDACTED})
    if hidden := [name for name, value in public.items() if value == REDACTED]:
        env += f" | {{name: os.environ[name] for name in {hidden!r} if name in os.environ}}"
    head = _HEAD.format(
        reference=reference,
        model=f"models.full_size({deployment.model!r})" if outcome.card else repr(deployment.model),
        args=redact_words(kept.args),
        env=env,
        replies=replies,
        devices=deployment.devices,
        start=START,
        removed="".join(f"{word!r}, " for word in redact_words(removed)),
    )
    source = redact("\n".join([head, *_tests(outcome, limit)]))
    for step in (["check", "--select=F401", "--fix-only", "--quiet"], ["format", "--line-length=110"]):
        ruff = [sys.executable, "-P", "-m", "ruff", *step, "--isolated", "--no-cache", "-"]
        source = subprocess.check_output(ruff, input=source, encoding="utf-8", process_group=0)
    write_json(folder / replies, stored)
    write_text(folder / TEST_FILE, source)


def _tests(outcome: UpgradeOutcome, limit: float) -> Iterator[str]:
    for probe, _ in outcome.replies:
        expected = (
            f"httpx.Response(**REPLIES[{probe.name!r}]){'' if outcome.covers.values else ', values=False'}"
        )
        yield _test(probe.name, *_sending(probe), f"assert_same_reply(reply, {expected})")
    for name, _ in changed_defaults(outcome.old.defaults, outcome.new.defaults):
        yield _test(default_check(name), assertion_that_it_stays(name, outcome.old.defaults.get(name, "")))
    if outcome.load and any(probe.path == COMPLETIONS for probe, _ in outcome.replies):
        yield f"def test_{SPEED}(vllm_compare):"
        yield "    builds = vllm_compare(REFERENCE, MODEL, *ARGS, env=ENV)"
        load = repr(outcome.load).replace("rate=inf", "rate=float('inf')")
        yield f"    builds.assert_not_slower({load}, by={limit!r})"


def _test(name: str, *lines: str) -> str:
    return "\n    ".join([f"@served\ndef test_{name}(vllm_engine):", *lines])


def _sending(probe: Probe) -> Iterator[str]:
    if probe.body is None:
        yield f"reply = vllm_engine.get({probe.path!r})"
        return
    if probe.after_cancellation:
        yield f"vllm_engine.stream({', '.join(f'{name}={value!r}' for name, value in LEFT_STREAM.items())})"
    yield f"body = {redact_data(probe.body) if probe.name.startswith(OWN_REQUEST) else probe.body!r}"
    if probe.twice:
        yield f"vllm_engine.post({probe.path!r}, json=body)"
    yield f"reply = vllm_engine.post({probe.path!r}, json=body)"
