"""The commands whose effect on the shell or whose output is known. Each maps a state to its ends."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pytest_vllm_repro.qualify.deployment.service import Service
from pytest_vllm_repro.qualify.deployment.shell.arithmetic import assigned_names
from pytest_vllm_repro.qualify.deployment.shell.state import Ends, State, ending
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, unknown, why_unknown

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
ENGINE_VARIABLE = re.compile(r"(?:^|:)(?:VLLM|NCCL|CUDA|HIP|(?:PY)?TORCH|TRITON|HF)_[A-Z\d_]+(?:=|$)")


class Call(NamedTuple):
    name: str
    args: list[str]
    state: State
    service: Service
    """It sees the files as the script does at this point."""
    where: str
    document: str | None
    """The here-document on standard input."""

    @property
    def operands(self) -> list[str]:
        return [word for word in self.args if not word.startswith("-")]

    @property
    def computed(self) -> str:
        return unknown(f"`{self.name}` computes it on {self.where}")

    def doubting(self, why: str) -> Ends:
        return Ends(replace(self.state, doubt=self.state.doubt or f"{self.where} {why}"))


def _succeed(call: Call) -> Ends:
    return Ends(call.state)


def _change_directory(call: Call) -> Ends:
    target = call.operands[0] if call.operands and call.name != "popd" else call.computed
    return Ends(
        replace(
            call.state, workdir=posixpath.join("" if is_unknown(target[:1]) else call.state.workdir, target)
        )
    )


def _set(call: Call) -> Ends:
    state, words = call.state, list(call.args)
    if any(map(is_unknown, words[:1])):
        return call.doubting("sets options that are not known")
    if "--" not in words and any(map(ENGINE_VARIABLE.search, words)):
        return call.doubting("sets a variable as another shell than Bash does")
    while words and words[0].startswith(("-", "+")):
        if (word := words.pop(0)) == "--":
            return Ends(replace(state, arguments=tuple(words)))
        long_name = words.pop(0) if word.endswith("o") and words else ""
        if "k" in word or long_name == "keyword":
            return call.doubting("turns arguments into variables")
        if "a" in word or long_name == "allexport":
            state = replace(state, exports_all=word[0] == "-")
    return Ends(replace(state, arguments=tuple(words)) if words else state)


def _shift(call: Call) -> Ends:
    arguments, count = call.state.arguments, "".join(call.args) or "1"
    if arguments is None or (len(arguments) == 1 and is_unknown(arguments[0])):
        return ending(call.state, None)
    if not re.fullmatch(r"\d{1,9}", count):
        return ending(replace(call.state, arguments=(call.computed,)), None)
    if int(count) > len(arguments):
        return Ends(failure=call.state)
    return Ends(replace(call.state, arguments=arguments[int(count) :]))


def _unset(call: Call) -> Ends:
    state = call.state
    if "-f" in call.args:
        kept = {name: body for name, body in state.functions.items() if name not in call.args}
        return Ends(replace(state, functions=kept))
    for word in call.operands:
        if is_unknown(word):
            return call.doubting(f"unsets a variable whose name is not known, since {why_unknown(word)}")
        name, is_item, _ = word.partition("[")
        state = state.assign(name, call.computed if is_item else None, export=False)
    return Ends(state)


def _read(call: Call) -> Ends:
    """Follow `read` and its kin, which give variables values that are not known."""
    if call.name == "getopts" and len(call.args) == 2 and not call.state.arguments:
        assumed = {"the script's arguments"} if call.state.arguments is None else set()
        return Ends(failure=replace(call.state, assumed_unset=call.state.assumed_unset | assumed))
    names = assigned_names(" ".join(call.args)) if call.name == "let" else filter(NAME.fullmatch, call.args)
    state = call.state
    for name in names:
        state = state.assign(name, call.computed)
    return ending(state, None)


def _echo(call: Call) -> Ends:
    options = call.args[0] if call.args and re.fullmatch(r"-[neE]+", call.args[0]) else ""
    text = " ".join(call.args[bool(options) :])
    # Shells differ in what they make of a backslash.
    return Ends(call.state.printing(call.computed if "\\" in text else text + "\n" * ("n" not in options)))


def _printf(call: Call) -> Ends:
    if call.args[:1] == ["-v"] and call.args[1:]:
        return Ends(call.state.assign(call.args[1].partition("[")[0], call.computed))
    return Ends(call.state.printing(call.computed))


def _cat(call: Call) -> Ends:
    is_known = call.document is not None and not call.args
    return ending(call.state.printing(call.document or "" if is_known else call.computed), is_known or None)


def _path_of(call: Call) -> Ends:
    if call.name == "pwd":
        return Ends(call.state.printing(call.service.absolute(".") + "\n"))
    path = call.operands[0] if len(call.operands) == 1 else call.computed
    if is_unknown(path):
        path = call.computed
    elif call.name == "dirname":
        path = posixpath.dirname(path.rstrip("/")) or "."
    elif call.name == "basename":
        path = posixpath.basename(path.rstrip("/"))
    elif call.name == "realpath" or {"-f", "-e", "-m"} & set(call.args):
        path = call.service.absolute(path)
    else:
        path = call.computed
    return Ends(call.state.printing(path + "\n"))


def _find_program(call: Call) -> Ends:
    """Return whether the real host has the program is not known, but its name serves as its path."""
    return ending(call.state.printing("".join(call.operands[:1]) + "\n"), None)


BUILTINS: dict[str, Callable[[Call], Ends]] = {
    **dict.fromkeys(": true ulimit umask sleep mkdir chmod disown".split(), _succeed),
    "trap": lambda call: (
        call.doubting("runs before every command") if "DEBUG" in call.args else _succeed(call)
    ),
    "false": lambda call: Ends(failure=call.state),
    "shopt": lambda call: (
        call.doubting("turns on aliases") if "expand_aliases" in call.args else _succeed(call)
    ),
    **dict.fromkeys(("cd", "pushd", "popd"), _change_directory),
    "set": _set,
    "shift": _shift,
    "unset": _unset,
    **dict.fromkeys(("read", "mapfile", "readarray", "getopts", "let"), _read),
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    **dict.fromkeys(("pwd", "dirname", "basename", "realpath", "readlink"), _path_of),
    "which": _find_program,
}
