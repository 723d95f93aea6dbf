"""Reads a pasted `vllm serve`, `python -m` or `docker run` command, which may hold placeholders."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from pytest_vllm_repro.logs.launch import StatedLaunch, launch_from
from pytest_vllm_repro.logs.reprs import Unreadable, plain
from pytest_vllm_repro.support.command_line import Option, option_values, split_options
from pytest_vllm_repro.support.program_options import docker_run_options

COMMAND_START = re.compile(r"\bvllm serve\s|-m vllm\.entrypoints\.|\b(?:docker|podman) run\b")

_ASSIGNMENT = r"""\b([A-Z][A-Z0-9_]{1,80})=('[^']{0,500}'|"[^"]{0,500}"|[^\s'";`]{0,500})"""
_ASSIGNMENTS_BEFORE = re.compile(rf"(?:{_ASSIGNMENT}[\s\\]+)++(?:\S+\s+){{0,3}}?\S*$")
_EXPORT = re.compile(rf"\bexport {_ASSIGNMENT}")
_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*+"|\\\S"""
_PLACEHOLDER = r"<[A-Za-z.][^<>]{0,80}(?<!\s)>|\$\([^()]{0,200}\)|\$\{[^{}]{0,200}\}"
_WORD = re.compile(
    rf"""\s*+(?:(?P<goes_on>\\+(?!\S))|(?P<word>(?:{_QUOTED}|{_PLACEHOLDER}|[^\s'"\\;&|<>`])++))"""
)
# A variable, `<your model>`, `{MODEL}`, or dots for a part that was cut out.
_NOT_SPELLED_OUT = re.compile(r"\$[\w{(]|`|(?:^|[/=])(?:<[A-Za-z.][^<>]*>|\{\w+\}|\.\.\.)(?:/|$)")
_MOST_COMMANDS = 8


def exports_in(text: str) -> dict[str, object]:
    return _variables(_EXPORT.findall(text))


def commands_in(text: str, exported: dict[str, object]) -> Iterator[StatedLaunch]:
    position = 0
    for _ in range(_MOST_COMMANDS):
        start = COMMAND_START.search(text, position)
        if start is None:
            return
        env = dict(exported)
        if before := _ASSIGNMENTS_BEFORE.search(text[max(position, start.start() - 1000) : start.start()]):
            env |= _variables(re.findall(_ASSIGNMENT, before[0]))
        words, loose, position = split_words(text, start.start())
        position = max(position, start.end())
        arguments = _docker_arguments(words[2:], env) if words[1:2] == ["run"] else _vllm_arguments(words)
        options, is_whole = _up_to_the_prose(arguments, loose)
        fields = stated_values(options)
        model = fields.get("model")
        # "when I run vllm serve it crashes" is a sentence.
        if fields.keys() - {"model"} or (isinstance(model, str) and "/" in model):
            yield launch_from("the pasted command", fields, env=env, complete=is_whole)


def split_words(text: str, position: int = 0, most: int = 2000) -> tuple[list[str], int, int]:
    """Return a command's words, how many of them follow its last backslash, and where it ends."""
    words: list[str] = []
    loose = 0
    while len(words) < most and (found := _WORD.match(text, position)):
        # Prose, or a command whose newline was lost, can be followed by the next command.
        is_next = (
            len(words) > 2
            and words[1] != "run"
            and COMMAND_START.match(text, found.start(found.lastindex or 0))
        )
        is_redirection = found["word"] in ("1", "2") and text.startswith(">", found.end())
        if is_next or is_redirection:
            break
        position, loose = found.end(), loose + 1 if found["word"] else 0
        if found["word"]:
            words.append(re.sub(_QUOTED, _unquoted, found["word"]))
    return words, loose, position


def _unquoted(found: re.Match[str]) -> str:
    text = found[0]
    return (
        text[1]
        if text[0] == "\\"
        else re.sub(r'\\(["\\])', r"\1", text[1:-1])
        if text[0] == '"'
        else text[1:-1]
    )


def _vllm_arguments(words: list[str]) -> list[str]:
    for index, word in enumerate(words):
        if word == "serve" or (word.startswith("vllm.entrypoints.") and word.endswith("api_server")):
            return words[index + 1 :]
    return []


def _docker_arguments(words: list[str], env: dict[str, object]) -> list[str]:
    options, rest = docker_run_options(words)
    image, *inside = rest or [""]
    env |= _variables(
        value.split("=", 1) for name, value in options if name in ("-e", "--env") and "=" in value
    )
    if inside[-2:-1] in (["-c"], ["-lc"]) and (shell := COMMAND_START.search(inside[-1])):
        inside = split_words(inside[-1], shell.start())[0]
    return _vllm_arguments(inside) or (inside if "vllm" in image else [])


def _up_to_the_prose(words: list[str], loose: int) -> tuple[list[Option], bool]:
    """Return the options, and whether they are all of the command's.

    A stray word among the last `loose` words begins a sentence. Any earlier one is inside the command.
    """
    options: list[Option] = []
    left, is_whole, has_model = len(words), True, False
    for option in split_options(words):
        word = option.words[0]
        if option.name or not (has_model or word.startswith(("[", "...", "#"))):
            options.append(option)
            has_model = has_model or option.name in ("", "model")
        elif left <= loose and word != "...":
            break
        else:
            is_whole = False
        left -= len(option.words)
    return options, is_whole


def stated_values(options: Iterable[Option]) -> dict[str, object]:
    """Return the options by name. One with a value that the text does not spell out is `Unreadable`."""
    options = list(options)
    fields = option_values(options, _value)
    for option in options:
        if missing := next((word for word in option.values if _is_missing(word)), None):
            fields[option.name or "model"] = Unreadable(missing)
    return fields


def _variables(pairs: Iterable[Iterable[str]]) -> dict[str, object]:
    unquoted = {name: value.strip("'\"") for name, value in pairs}
    return {
        name: Unreadable(value) if _NOT_SPELLED_OUT.search(value) else value
        for name, value in unquoted.items()
    }


def _is_missing(word: str) -> bool:
    return isinstance(value := _value(word), str) and bool(
        _NOT_SPELLED_OUT.search(value) or value.startswith("{")
    )


def _value(word: str) -> object:
    # A logged command has lost the quotes that kept its JSON whole.
    requoted = re.sub(r"(?<=[{:,])(?!true|false|null)([A-Za-z_][\w./-]*)", r'"\1"', word)
    for text in (word, requoted) if word.startswith("{") else (word,):
        with suppress(ValueError, RecursionError):
            return plain(json.loads(text))
    return word
