"""The flags that a running server got, from the `non-default args` line of its log."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_repro.facts.lines import GIVEN_OPTIONS
from pytest_vllm_repro.logs.facts import LoggedFacts
from pytest_vllm_repro.logs.text.excerpts import Excerpt
from pytest_vllm_repro.logs.text.exports import restored
from pytest_vllm_repro.logs.text.lines import split_lines
from pytest_vllm_repro.qualify.deployment.service import Context, Service
from pytest_vllm_repro.support.command_line import flag_of, write_options
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import read_toml
from pytest_vllm_repro.support.redact import is_secret_name, learn_secrets_in

_LOGGED = re.compile(
    rf"^(?![ \t]*#).{{0,400}}?(?:(?:INFO|WARNING|ERROR) \d\d-\d\d \d\d:\d\d:\d\d|{GIVEN_OPTIONS}\{{\W)",
    re.MULTILINE,
)
_LOOKED_AT = 256 << 10
_AROUND_A_START = 30_000
_MOST_STARTS = 8


def is_log(text: str) -> bool:
    return not text.startswith("#!") and bool(
        _LOGGED.search(text, 0, _LOOKED_AT) or f"] {GIVEN_OPTIONS}{{" in text
    )


def logged_services(text: str, path: Path, context: Context) -> Iterator[Service]:
    """Yield the last start of each container in the log."""
    if GIVEN_OPTIONS not in text:
        raise BadInput(
            f"{path} is a log without vLLM's `non-default args` line. Give the log from the server's start, "
            "at the INFO level, or give the server's command."
        )
    last: dict[str | None, LoggedFacts] = {}
    versions: dict[str | None, str] = {}
    for line in split_lines(restored(_around_starts(text), lambda form: None)):
        facts = LoggedFacts()
        facts.feed(line)
        if facts.version:
            versions[line.writer.container] = facts.version
        if GIVEN_OPTIONS in line.text:
            learn_secrets_in(line.text)
            last[line.writer.container] = facts
    for container, facts in last.items():
        service = Service(context, path.parent, container or "vllm", version=versions.get(container))
        try:
            _fill_in(service, facts)
        except BadInput as problem:
            service.problem = problem
        yield service


def _around_starts(text: str) -> list[Excerpt]:
    """Return the last starts, each with the lines near it, which state the version."""
    spans: list[list[int]] = []
    position = len(text)
    while len(spans) < _MOST_STARTS and (position := text.rfind(GIVEN_OPTIONS, 0, position)) >= 0:
        start = text.rfind("\n", 0, max(position - _AROUND_A_START, 0)) + 1
        spans.insert(
            0,
            [
                max(start, position - 2 * _AROUND_A_START),
                min(position + _AROUND_A_START, *(span[0] for span in spans), len(text)),
            ],
        )
        position = spans[0][0]
    return [Excerpt(1, text[start:end]) for start, end in spans]


def _fill_in(service: Service, facts: LoggedFacts) -> None:
    launch = facts.launches()[0] if facts.launches() else None
    if not (launch and launch.complete):
        raise BadInput(
            "its `non-default args` line is cut off or broken. Give the log as the server wrote it."
        )
    if launch.unreadable:
        raise BadInput(
            f"it does not spell out the value of {', '.join(map(flag_of, launch.unreadable))}. "
            "Give the server's command, in quotes."
        )
    secrets = [name for name in launch.options if is_secret_name(name)]
    defaults = read_toml(Path(__file__).with_name("logged_defaults.toml"))
    # vLLM has already read a config file's options into the others.
    flags = {
        name: _without_defaults(value, defaults[name]) or None if name in defaults else value
        for name, value in launch.options.items()
        if name not in (*secrets, "config")
    }
    service.entrypoint = ["vllm", "serve"]
    service.command = [*filter(None, [launch.model]), *write_options(flags)]
    service.left_out = ["the server's variables, which vLLM does not log"]
    if secrets:
        service.left_out.append(f"secrets: {', '.join(map(flag_of, secrets))}")


def _without_defaults(config: object, defaults: dict[str, object]) -> object:
    """Return the fields that the user chose. A default that is passed on would hide a change of it."""
    if not isinstance(config, dict):
        return config
    # vLLM copies `pooling_type` into one of two other fields, and refuses to be given both.
    copies = dict.fromkeys(("seq_pooling_type", "tok_pooling_type"), config.get("pooling_type"))
    fields = {
        name: value if name.endswith("extra_config") else _without_defaults(value, defaults)
        for name, value in config.items()
    }
    return {
        name: value
        for name, value in fields.items()
        if value not in (None, "", [], {}, defaults.get(name), copies.get(name))
    }
