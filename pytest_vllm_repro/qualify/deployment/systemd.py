"""The command and the variables of a systemd service, with its drop-in files."""

import codecs
import glob
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_vllm_repro.qualify.deployment.containers import running
from pytest_vllm_repro.qualify.deployment.service import Context, Service, not_set
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, refusal, unknown, unset
from pytest_vllm_repro.qualify.deployment.variables import systemd_variables

IS_A_UNIT = re.compile(r"\A(?:[ \t]*(?:[#;].*)?\n)*+[ \t]*\[(?:Unit|Service|Install|Container)\]")

_WORD = re.compile(r"""(?:[^\s"'\\]|\\.|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')++|(\S)""")
_QUOTED = re.compile(r"""(?P<quote>["'])((?:(?!(?P=quote))[^\\]|\\.)*+)(?P=quote)|\\.""")
_ESCAPE = re.compile(r"""\\(?:[abfnrtv\\"']|x[\da-fA-F]{2}|[0-7]{3}|(?P<own>[s; ]))""")

Setting = tuple[str, str]
"""A value, and the line that it stands on."""


def systemd_services(text: str, path: Path, context: Context) -> Iterator[Service]:
    stem, _, instance = path.stem.partition("@")
    folders = dict.fromkeys([f"{stem}@.service.d"] * bool(instance) + [f"{path.name}.d"])
    drop_ins = sorted(
        (file for name in folders for file in (path.parent / name).glob("*.conf")), key=lambda file: file.name
    )
    settings: dict[str, list[Setting]] = {}
    for name, content in [("", text), *((f" of {file.name}", context.read(file)) for file in drop_ins)]:
        for key, value, line in _service_section(content):
            value = re.sub("%(.)", partial(_specifier, instance, line), value)
            # An empty value clears what the lines above have set.
            settings[key] = [*settings.get(key, []), (value, f"line {line}{name}")] if value else []
            context.spend(1 + len(settings[key]) / 100)
    service = Service(context, path.parent, path.stem, merged_files=[file.name for file in drop_ins])
    service.workdir = (
        "".join(value.removeprefix("-") for value, _ in settings.get("WorkingDirectory", [])[-1:]) or "/"
    )
    _read_variables(service, settings)
    if before := settings.get("ExecStartPre"):
        service.left_out.append(
            f"the commands before the start, on {', '.join(where for _, where in before)}"
        )
    for value, where in settings.get("ExecStart", []):
        yield _command(replace(service, where=where), value)


def _service_section(text: str) -> Iterator[tuple[str, str, int]]:
    section, joined, first = "", "", 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.lstrip().startswith(("#", ";")):
            continue
        first = first if joined else number
        if (len(line) - len(line.rstrip("\\"))) % 2:
            joined += line[:-1] + " "
            continue
        line, joined = (joined + line).strip(), ""
        if line.startswith("["):
            section = line
        elif line.startswith("-") or line.endswith("\\"):
            raise refusal(
                f"systemd ends a command at or before line {number}",
                "End each of its lines with a backslash and no space",
            )
        elif section == "[Service]" and "=" in line:
            key, _, value = line.partition("=")
            yield key.strip(), value.strip(), first


def _specifier(instance: str, line: int, found: re.Match[str]) -> str:
    letter = found[1]
    if letter in "iI" and instance:
        return instance
    return (
        unknown(f"systemd fills in %{letter} on line {line}")
        if letter.isalpha()
        else "%"
        if letter == "%"
        else f"%{letter}"
    )


def _read_variables(service: Service, settings: dict[str, list[Setting]]) -> None:
    for value, where in settings.get("Environment", []):
        entries = (word.partition("=") for word in _words(value, where))
        service.env |= {name: text for name, equals, text in entries if equals}
    for value, where in settings.get("EnvironmentFile", []):
        path = value.removeprefix("-")
        paths = [] if is_unknown(path) else sorted(glob.glob(path)) if glob.has_magic(path) else [path]
        texts = [text for name in paths if (text := service.text_of(name)) is not None]
        for text in texts:
            service.env |= systemd_variables(text)
        if not texts:
            service.lack_variables(
                f"{path}, which this host lacks ({where})", f"Supply it with --mount ./COPY:{path}"
            )
    for value, where in settings.get("UnsetEnvironment", []):
        words = _words(value, where)
        service.env = {
            name: text for name, text in service.env.items() if not {name, f"{name}={text}"} & set(words)
        }


def _command(service: Service, text: str) -> Service:
    """Expand a command. `$NAME` as a whole word is split into words, and `${NAME}` is replaced anywhere."""
    program, *rest = _words(text, service.where)
    prefixes = program[: len(program) - len(program.lstrip("@-:+!"))]
    if ";" in rest:
        raise refusal(f"{service.where} holds several commands", "Give each its own ExecStart")
    missing: list[str] = []

    def value_of(name: str, may_be_empty: bool) -> str:
        if service.unread_env:  # A file of variables goes over the unit's own.
            return unknown(f"{name} may come from {service.unread_env}")
        if name not in service.env and may_be_empty:
            missing.append(name)
        value = service.env.get(name, "" if may_be_empty else unset(name, service.where))
        service.context.spend(len(value) / 100)
        return value

    words = [program.removeprefix(prefixes)]
    for word in rest["@" in prefixes :]:
        if ":" in prefixes:
            words.append(word)
        elif re.fullmatch(r"\$[A-Za-z_]\w*", word):
            words += _words(value_of(word[1:], True), service.where)
        else:
            words.append(
                re.sub(
                    r"\$\$|\$\{(\w+)\}", lambda found: value_of(found[1], False) if found[1] else "$", word
                )
            )
    return running(replace(service, left_out=service.left_out + not_set(missing)), words)


def _words(text: str, where: str) -> list[str]:
    if any(found[1] for found in _WORD.finditer(text)):
        raise refusal(f"a quote on {where} is never closed", "Correct it")
    unquoted = (
        _QUOTED.sub(lambda found: found[2] if found[1] else found[0], word[0])
        for word in _WORD.finditer(text)
    )
    return [_ESCAPE.sub(_unescaped, word) for word in unquoted]


def _unescaped(found: re.Match[str]) -> str:
    return found["own"].replace("s", " ") if found["own"] else codecs.decode(found[0], "unicode_escape")
