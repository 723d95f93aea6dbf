"""Follows one simple command: its assignments, words and redirections, and the program that it starts."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tree_sitter import Node

from pytest_vllm_repro.qualify.deployment.service import TEXT_LIMITS, Service, not_set
from pytest_vllm_repro.qualify.deployment.shell.builtins import ENGINE_VARIABLE, NAME, Call
from pytest_vllm_repro.qualify.deployment.shell.state import Ends, State, Value, items_of
from pytest_vllm_repro.qualify.deployment.shell.words import Expander
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, unknown, why_unknown

DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=", re.ASCII)
_ONLY_READ = """ls head tail grep egrep wc stat diff sha256sum md5sum chown file less more xargs cut sort
    printenv logger""".split()
_SETTINGS_FILE = re.compile(r"(?:.*=)?(.*(?:\.(?:ya?ml|env|conf|cfg|sh)|\.env\.\w+))")


class Assignment(NamedTuple):
    name: str
    value: Value


class Redirections(NamedTuple):
    words: list[str]
    """Arguments that follow a redirection."""
    document: str | None
    output: tuple[str, bool] | None
    """The file that takes standard output, and whether it is appended to."""


def assignment_in(node: Node, expander: Expander) -> Assignment:
    script = expander.script
    if not (found := _ASSIGNMENT.match(script.text, node.start_byte, node.end_byte)):
        raise script.unreadable(node.start_byte)
    name, subscript, adds = found.groups()
    where = script.where(node.start_byte)
    if subscript:
        return Assignment(name, unknown(f"{where} sets an item of {name}"))
    expander.may_be_unset = name.__eq__  # As in A="$A more".
    value: Value
    earlier = partial(expander.value, name, where) if adds else lambda: None
    if script.text.startswith("(", found.end()):
        words = expander.words(found.end() + 1, node.end_byte - 1, is_one_line=False)
        value = (*items_of(earlier()), *(word.text for word in words))
        if any(re.match(r"\[\w+\]=", word.pattern) for word in words):
            value = unknown(f"{where} sets the items of {name} by their keys")
    else:
        value = expander.whole(found.end(), node.end_byte).text
        first, *others = items_of(earlier()) or [""]
        value = (first + value, *others) if others else first + value
    expander.may_be_unset = lambda name: False
    return Assignment(name, value)


def assign(state: State, assignment: Assignment, service: Service, *, export: bool | None = None) -> State:
    """Assign a variable. One that came from the environment stays exported."""
    is_inherited = (
        service.inherits_env and assignment.name in os.environ and assignment.name not in state.variables
    )
    items = items_of(assignment.value)
    service.context.spend((len(state.variables) + len(items)) / 100, size=sum(map(len, items)))
    return state.assign(*assignment, export=True if is_inherited and export is None else export)


def declare(call: Call, given: Sequence[Assignment], expander: Expander) -> Ends:
    """Follow `export` and its kin."""
    options = "".join(word[1:] for word in call.args if word.startswith("-"))
    removes = "+x" in call.args or (call.name == "export" and "n" in options)
    if set(options) & set("fFp"):
        return Ends(call.state)
    if set(options) & set("ilun") and not removes:
        return call.doubting(f"declares a variable with -{options}")
    exports = (call.name == "export" or "x" in options) and not removes
    is_local = bool(call.state.hidden) and call.name not in ("export", "readonly") and "g" not in options
    state, assignments = call.state, list(given)
    for word in (word for word in call.operands if not word.startswith("+")):
        name, has_value, value = word.partition("=")
        if not NAME.fullmatch(name):
            why = f", since {why_unknown(name)}" if is_unknown(name) else ""
            return call.doubting(f"sets variables whose names are not known{why}")
        if has_value or (is_local and name not in state.hidden[-1]):
            assignments.append(Assignment(name, value if has_value else None))
        elif (current := expander.value(name, call.where)) is not None or exports:
            assignments += [] if name in dict(assignments) else [Assignment(name, current)]
    for name, content in assignments:
        content = unknown(f"{call.where} makes {name} a table") if "A" in options else content
        state = state.make_local(name) if is_local else state
        state = assign(
            state, Assignment(name, content), call.service, export=False if removes else exports or None
        )
    return Ends(state)


def read_redirections(nodes: Sequence[Node], expander: Expander) -> Redirections:
    script, words, document, output = expander.script, [], None, None
    for node in nodes:
        if node.type == "file_redirect" and (targets := node.children_by_field_name("destination")):
            operator = script.text[node.start_byte : targets[0].start_byte].strip()
            target, *more = [word.text for word in expander.words(targets[0].start_byte, node.end_byte)] or [
                ""
            ]
            words += more
            if re.fullmatch(r"[1&]?>[>|&]?", operator):
                output = (target, ">>" in operator)
        elif node.type == "herestring_redirect":
            document = expander.whole(node.named_children[-1].start_byte, node.end_byte).text + "\n"
        elif node.type == "heredoc_redirect":
            document = _here_document(node, expander)
            for argument in node.children_by_field_name("argument"):
                words += (word.text for word in expander.words(argument.start_byte, argument.end_byte))
            inner = read_redirections(node.children_by_field_name("redirect"), expander)
            words, output = words + inner.words, inner.output or output
    return Redirections(words, document, output)


def _here_document(node: Node, expander: Expander) -> str:
    script, parts = expander.script, {child.type: child for child in node.children}
    if not {"heredoc_body", "heredoc_start", "heredoc_end"} <= parts.keys():
        return ""
    # The grammar leaves the first line's indentation out of the body.
    start, end = (
        script.text.rfind("\n", 0, parts[part].start_byte) + 1 for part in ("heredoc_body", "heredoc_end")
    )
    is_literal = re.search(r"""['"\\]""", script.source(parts["heredoc_start"]))
    text = script.text[start:end] if is_literal else expander.whole(start, end, is_document=True).text
    return re.sub(r"(?m)^\t+", "", text) if "<<-" in parts else text


def write_output(state: State, earlier_output: str, target: tuple[str, bool], service: Service) -> State:
    """Move what a statement printed into the file that its output was sent to."""
    path, appends = target
    text, state = state.output, replace(state, output=earlier_output)
    if is_unknown(path) or path.isdecimal() or path.startswith("/dev/"):
        return state
    if appends:
        # The real host's file may begin otherwise than this one's.
        earlier = service.written_to(path)
        text = (unknown(f"the script appends to {path}") if earlier is None else earlier) + text
    service.context.spend(len(state.files) / 500, size=len(text))
    return replace(state, files={**state.files, service.absolute(path): text})


def service_for(call: Call) -> Service:
    """Return the program that `call` starts, with the variables that the script gives it."""
    state, service = call.state, call.service
    skipped = [f"the script's other commands: {', '.join(sorted(state.skipped))}"] if state.skipped else []
    return replace(
        service,
        entrypoint=[call.name],
        command=call.args,
        env=state.environment,
        where=call.where,
        left_out=[*service.left_out, *skipped, *not_set(sorted(state.assumed_unset))],
    )


def may_set_variables(call: Call) -> bool:
    """Return whether an unfollowed command names an engine's variable, or is in another language."""
    is_foreign = re.fullmatch(r"\[\w.*\]|[\w.-]+:|@\w+", call.name)
    words = [] if posixpath.basename(call.name) in _ONLY_READ else [call.name, *call.args]
    return bool(is_foreign) or any(map(ENGINE_VARIABLE.search, words))


def pass_over(call: Call) -> State:
    """Return the state after a program that is not followed. It may change a settings file that it names."""
    name = posixpath.basename(call.name)
    named = [] if name in _ONLY_READ else call.args
    if name in ("cp", "ln", "install") and named:
        named = [named[-1], *(posixpath.join(named[-1], posixpath.basename(word)) for word in named[:-1])]
    # A script beside this one may write any file whose name it holds.
    for script in (word for word in [call.name, *named[:1]] if word.endswith((".sh", ".py"))):
        file = call.service.on_this_host(script)
        if file and os.path.isfile(file) and os.path.getsize(file) <= TEXT_LIMITS.size:
            named = [*named, *re.findall(r"[\w./-]+", call.service.text_of(script) or "")]
    paths = (found[1] for word in named if len(word) < 500 and (found := _SETTINGS_FILE.fullmatch(word)))
    changed = {
        call.service.absolute(path): unknown(f"`{name}` on {call.where} may change it") for path in paths
    }
    state = call.state.printing(call.computed)
    return replace(state, files={**state.files, **changed}, skipped=state.skipped | {name})
