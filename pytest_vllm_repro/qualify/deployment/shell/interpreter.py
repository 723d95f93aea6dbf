"""Walks a script's statements in order, and hands each program that it starts to a callback."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce

from tree_sitter import Node

from pytest_vllm_repro.qualify.deployment.service import Service
from pytest_vllm_repro.qualify.deployment.shell import commands
from pytest_vllm_repro.qualify.deployment.shell.builtins import BUILTINS, Call
from pytest_vllm_repro.qualify.deployment.shell.conditions import decide, matches
from pytest_vllm_repro.qualify.deployment.shell.state import Ends, State, Variable, ending, merge
from pytest_vllm_repro.qualify.deployment.shell.syntax import ShellScript
from pytest_vllm_repro.qualify.deployment.shell.words import Expander, Word
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, refusal, unknown, why_unknown

Follow = Callable[[Service], list[Service]]
"""Returns the vLLM servers that a program starts."""

# These choose the Python and the login environment. The build and the user's own shell stand in for them.
_SETS_UP_THE_HOST = re.compile(
    r"(?:^|/)(?:activate|conda\.sh|mamba\.sh|setvars\.sh|\.(?:bashrc|bash_profile|profile|zshrc)|\.local/bin/env)$"
    r"|^/etc/(?:profile|bashrc|bash\.bashrc|profile\.d/\w*(?:modules|lmod)\.sh)$|/init/(?:ba)?sh$"
)
_SHELL_HOOK = re.compile(r"(?:conda|mamba)\S* shell[. ]|pyenv (?:virtualenv-)?init|pixi shell-hook")
_ROUNDS_FOLLOWED = 50
_REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")


def servers_in_script(
    text: str, name: str, service: Service, follow: Follow, path: str, arguments: Sequence[str] | None
) -> list[Service]:
    """Return the servers that a script starts. `path` is `$0`, and arguments of None are not known."""
    variables = {name: Variable(value, True) for name, value in service.env.items()}
    variables |= dict.fromkeys(("0", "BASH_SOURCE"), Variable(path))
    state = State(
        variables, None if arguments is None else tuple(arguments), service.workdir, service.written
    )
    interpreter = _Interpreter(service, follow, text, name)
    interpreter.run(interpreter.script.root, state)
    return interpreter.servers


class _Interpreter:
    def __init__(self, service: Service, follow: Follow, text: str, name: str) -> None:
        self.script = _parsed(text, name, service)
        self.servers: list[Service] = []
        self._service, self._follow = service, follow
        self._jumps: dict[str, list[Ends]] = {}
        """The states that `break`, `continue`, `return` and `exit` left with, until their construct ends."""
        self._in_eval = False

    def run(self, node: Node, state: State | None, redirects: Sequence[Node] = ()) -> Ends:
        """Follow one statement. `redirects` belong to the last simple command of `node`."""
        if state is None:
            return Ends()
        with self._service.context.nested():
            match node.type:
                case "command" | "declaration_command" | "unset_command":
                    return self._command(node, state, redirects)
                case "redirected_statement":
                    return self._redirected(node, state, redirects)
                case "list":
                    left, right = self._statements(node)
                    return self._and_or(
                        self.run(left, state), node, partial(self.run, right, redirects=redirects)
                    )
                case "pipeline":
                    return self._pipeline(node, state, redirects)
                case "negated_command":
                    success, failure = self.run(node.named_children[0], state, redirects)
                    return Ends(failure, success)
            if redirects:
                return self._with_redirects(redirects, state, lambda start, _: self.run(node, start))
            return self._compound(node, state)

    def _compound(self, node: Node, state: State) -> Ends:
        match node.type:
            case "variable_assignment" | "variable_assignments":
                return self._assignments(node, state)
            case "test_command" | "compound_statement" if self.script.source(node).startswith(("[", "((")):
                return self._test(node, state)
            case "program" | "compound_statement" | "do_group":
                return self._sequence(node.children, state)
            case "subshell":
                return self._subshell(state, partial(self._sequence, node.children))
            case "if_statement":
                return self._if(node, state)
            case "case_statement":
                return self._case(node, state)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                return self._loop(node, state)
            case "function_definition":
                name, body = self.script.source(node.named_children[0]), _field(node, "body")
                return Ends(replace(state, functions={**state.functions, name: (self.script, body)}))
        raise refusal(f"{self._where(node)} holds a construct that is not understood", "Simplify it")

    def _where(self, node: Node) -> str:
        return self.script.where(node.start_byte)

    def _expander(self, state: State) -> Expander:
        return Expander(self.script, state, self._service, self._substitution)

    def _seen_from(self, state: State) -> Service:
        return replace(self._service, workdir=state.workdir, written=state.files)

    def _merge(self, states: Sequence[State | None], node: Node) -> State | None:
        live = list({id(state): state for state in states if state}.values())
        if not live[1:]:
            return next(iter(live), None)
        self._service.context.spend(sum(len(state.variables) + len(state.files) for state in live) / 30)
        return reduce(partial(merge, where=self._where(node)), live)

    def _join(self, ends: Sequence[Ends], node: Node) -> Ends:
        return Ends(*(self._merge([end[side] for end in ends], node) for side in (0, 1)))

    @staticmethod
    def _statements(node: Node) -> list[Node]:
        return [child for child in node.named_children if child.type != "comment"]

    @contextmanager
    def _catching(self, *kinds: str) -> Iterator[list[Ends]]:
        """Collect the ends that leave the block by one of these jumps."""
        outer, caught = self._jumps, list[Ends]()
        self._jumps = outer | dict.fromkeys(kinds, caught)
        try:
            yield caught
        finally:
            self._jumps = outer

    def _sequence(self, nodes: Sequence[Node], state: State | None) -> Ends:
        ends, last = Ends(state), None
        for node in nodes:
            if node.is_named and node.type != "comment":
                state = self._merge(ends, last or node)
                if state and node.next_sibling and node.next_sibling.type == "&":
                    ends = Ends(
                        self._merge(self._subshell(state, partial(self.run, node), node), node) or state
                    )
                else:
                    ends = self.run(node, state)
                last = node
        return ends

    def _and_or(self, left: Ends, node: Node, run_right: Callable[[State | None], Ends]) -> Ends:
        if any(child.type == "&&" for child in node.children):
            return self._join([run_right(left.success), Ends(failure=left.failure)], node)
        return self._join([Ends(left.success), run_right(left.failure)], node)

    def _subshell(self, state: State, run: Callable[[State], Ends], node: Node | None = None) -> Ends:
        with self._catching("exit", "return", "break", "continue") as caught:
            caught.append(run(state))
        outside = [Ends(*(inner and state.after_subshell(inner) for inner in ends)) for ends in caught]
        return self._join(outside, node or self.script.root)

    def _substitution(self, node: Node, state: State) -> tuple[str, State]:
        if node.child_by_field_name("redirect"):  # `$(< file)`
            return unknown(""), state
        ends = self._subshell(replace(state, output=""), partial(self._sequence, node.children), node)
        inner = self._merge(ends, node)
        return (inner.output, replace(inner, output=state.output)) if inner else (unknown(""), state)

    def _pipeline(self, node: Node, state: State, redirects: Sequence[Node]) -> Ends:
        for stage in (stages := self._statements(node)):
            run = partial(self.run, stage, redirects=redirects if stage == stages[-1] else ())
            state = self._merge(self._subshell(state, run, stage), stage) or state
        return ending(state.printing(unknown(f"a pipe computes it on {self._where(node)}")), None)

    def _redirected(self, node: Node, state: State, outer: Sequence[Node]) -> Ends:
        redirects = [*(child for child in node.children if child.type in _REDIRECTS), *outer]
        if body := node.child_by_field_name("body"):
            ends = self.run(body, state, redirects)
        else:
            ends = self._with_redirects(redirects, state, lambda start, _: Ends(start))
        # The grammar puts the rest of a here-document's first line inside the redirection.
        for redirect in redirects[: len(redirects) - len(outer)]:
            if right := redirect.child_by_field_name("right"):
                ends = self._and_or(ends, redirect, partial(self.run, right))
            for rest in (child for child in redirect.children if child.type == "pipeline"):
                ends = self.run(rest, self._merge(ends, node))
        return ends

    def _with_redirects(
        self, nodes: Sequence[Node], state: State, run: Callable[[State, commands.Redirections], Ends]
    ) -> Ends:
        expander = self._expander(state)
        found = commands.read_redirections(nodes, expander)
        if not (target := found.output):
            return run(expander.state, found)
        ends = run(replace(expander.state, output=""), found)
        service = self._seen_from(state)
        return Ends(*(end and commands.write_output(end, state.output, target, service) for end in ends))

    def _assignments(self, node: Node, state: State) -> Ends:
        for part in [node] if node.type == "variable_assignment" else self._statements(node):
            expander = self._expander(state)
            assignment = commands.assignment_in(part, expander)
            state = commands.assign(expander.state, assignment, self._service)
        return ending(state, None if re.search(r"\$\([^(]|`", self.script.source(node)) else True)

    def _test(self, node: Node, state: State) -> Ends:
        expander, opening = self._expander(state), self.script.source(node)[:2]
        if opening == "((":
            result = expander.arithmetic(node.start_byte + 2, node.end_byte - 2)
            return ending(expander.state, None if result is None else result != 0)
        if not re.match(r"\[\[?\s", self.script.source(node)):  # A section's heading, as in `[program:vllm]`.
            raise self.script.unreadable(node.start_byte)
        is_double = opening == "[["
        expander.may_be_unset = lambda name: True
        start, end = node.start_byte + 1 + is_double, node.end_byte - 1 - is_double
        words = expander.words(start, end, splits=not is_double, is_one_line=False)
        return ending(expander.state, decide(words, self._seen_from(state), has_patterns=is_double))

    def _if(self, node: Node, state: State) -> Ends:
        clauses = [node, *(child for child in node.children if child.type in ("elif_clause", "else_clause"))]
        remaining: State | None = state
        branches = []
        for clause in clauses:
            parts = [child for child in clause.children if child not in clauses]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            success, remaining = self._sequence(parts[:then], remaining)
            branches.append(self._sequence(parts[then:], success))
        return self._join([*branches, Ends(remaining)], node)

    def _case(self, node: Node, state: State) -> Ends:
        expander, subject = self._expander(state), _field(node, "value")
        expander.may_be_unset = lambda name: True
        text = expander.whole(subject.start_byte, subject.end_byte).text
        remaining: State | None = expander.state
        branches = []
        for item in (child for child in node.children if child.type == "case_item"):
            if item.child_by_field_name("fallthrough"):
                raise refusal(f"{self._where(item)} goes on into the next case", "End it with ;;")
            end = next(child for child in item.children if child.type == ")")
            marks = [child for child in item.children[: item.children.index(end)] if child.type in ("(", "|")]
            starts = [item.start_byte, *(mark.end_byte for mark in marks)]
            spans = zip(starts, (mark.start_byte for mark in [*marks, end]), strict=True)
            choices = (
                word for span in spans for word in expander.words(*span, splits=False, is_one_line=False)
            )
            found = {matches(text, choice) for choice in choices}
            if found & {True, None}:
                branches.append(self._sequence(item.children[item.children.index(end) :], remaining))
            remaining = None if True in found else remaining
        return self._join([*branches, Ends(remaining)], node)

    def _loop(self, node: Node, state: State) -> Ends:
        """Follow each round that is known to happen. After that, go on until the state no longer changes."""
        expander, body = self._expander(state), _field(node, "body")
        name, items = "", list[str]()
        if node.type == "for_statement":
            name, values = self.script.source(_field(node, "variable")), node.children_by_field_name("value")
            words = expander.words(values[0].start_byte, values[-1].end_byte) if values else []
            is_listed = (
                node.children[0].type == "for" and values and not any("*" in word.text for word in words)
            )
            items = (
                [word.text for word in words]
                if is_listed
                else [unknown(f"a loop on {self._where(node)} sets it")]
            )
        elif node.type == "c_style_for_statement":
            expander.arithmetic(node.start_byte, body.start_byte)
        is_counted = node.type == "for_statement" and not any(map(is_unknown, items))
        current: State | None = expander.state
        rounds = 0
        with self._catching("break") as left:
            while current and not (is_counted and rounds == len(items)):
                if name:
                    item = items[rounds] if is_counted else next(filter(is_unknown, items))
                    entered = commands.assign(current, commands.Assignment(name, item), self._service)
                    goes_on, stops = Ends(entered, None if is_counted else current)
                elif node.type == "while_statement":
                    tested = self._sequence(node.children_by_field_name("condition"), current)
                    goes_on, stops = tested if node.children[0].type == "while" else tested[::-1]
                else:
                    goes_on, stops = ending(current, None)
                left.append(Ends(stops))
                with self._catching("continue") as continued:
                    continued.append(self.run(body, goes_on))
                after = self._merge([end for ends in continued for end in ends], node)
                if not is_counted and after and (stops or rounds > _ROUNDS_FOLLOWED):
                    after = self._merge([current, after], node)
                current, rounds = None if after == current and not is_counted else after, rounds + 1
        return Ends(self._merge([current, *(end for ends in left for end in ends)], node))

    def _command(self, node: Node, state: State, redirects: Sequence[Node]) -> Ends:
        expander, position = self._expander(state), node.start_byte
        is_test = self.script.source(node).startswith("test ")
        expander.may_be_unset = lambda name: is_test
        own = [child for child in node.children if child.type in _REDIRECTS]
        assigning = [child for child in node.children if child.type == "variable_assignment"]
        words: list[str] = []
        for part in sorted([*own, *assigning], key=lambda part: part.start_byte):
            words += (word.text for word in expander.words(position, part.start_byte))
            position = part.end_byte
        words += (word.text for word in expander.words(position, node.end_byte))
        before, assignments = expander.state, []
        for part in assigning:
            assignments.append(commands.assignment_in(part, expander))
            if node.type == "command":  # `A=1 B=$A program` sees A, and `export A=1 B=$A` does not.
                expander.state = commands.assign(expander.state, assignments[-1], self._service, export=True)

        def call(start: State, found: commands.Redirections) -> Ends:
            name, *args = [*words, *found.words] or [":"]
            made = Call(name, args, start, self._seen_from(start), self._where(node), found.document)
            if name in commands.DECLARATIONS:
                given = assignments if node.type == "declaration_command" else []
                return commands.declare(made, given, expander)
            ends = self._call(made, node)
            earlier = {name: before.variables.get(name) for name, _ in assignments}
            return Ends(*(end and end.restore(earlier) for end in ends)) if earlier else ends

        return self._with_redirects([*own, *redirects], expander.state, call)

    def _call(self, call: Call, node: Node, *, finds_functions: bool = True) -> Ends:
        name, args, state = call.name, call.args, call.state
        if finds_functions and name in state.functions:
            return self._function(call)
        match name:
            case "exit" | "return" | "break" | "continue":
                if name in ("break", "continue") and args not in ([], ["1"]):
                    raise refusal(f"{call.where} leaves several loops at once", "Simplify it")
                is_stated = args and args[0].isdecimal()
                self._jumps.get(name, []).append(ending(state, args[0] == "0" if is_stated else None))
                return Ends()
            case "command" if args[:1] in (["-v"], ["-V"]):
                return BUILTINS["which"](call)
            case "exec" | "command" | "builtin" | "time" | "$" if args and not args[0].startswith("-"):
                ends = self._call(
                    call._replace(name=args[0], args=args[1:]), node, finds_functions=name in ("time", "$")
                )
                if name != "exec":
                    return ends
                self._jumps.get("exit", []).append(ends)
                return Ends()
            case "exec" if not args:
                return Ends(state)
            case "test" | "[":
                words = [Word(word, word) for word in args[: -1 if name == "[" else None]]
                return ending(state, decide(words, call.service, has_patterns=False))
            case "source" | "." if args:
                return self._source(call)
            case "eval" if _SHELL_HOOK.search(self.script.source(node)):
                return Ends(replace(state, skipped=state.skipped | {"eval of a shell hook"}))
            case "eval":
                with self._reading(" ".join(args), f"the eval on {call.where}", in_eval=True):
                    return self.run(self.script.root, state)
        if name in commands.DECLARATIONS:
            return commands.declare(call, [], self._expander(state))
        return BUILTINS[name](call) if name in BUILTINS else self._program(call)

    @contextmanager
    def _reading(self, script: ShellScript | str, name: str = "", *, in_eval: bool = False) -> Iterator[None]:
        script = _parsed(script, name, self._service) if isinstance(script, str) else script
        outer, self.script, self._in_eval = (self.script, self._in_eval), script, in_eval
        try:
            yield
        finally:
            self.script, self._in_eval = outer

    def _function(self, call: Call) -> Ends:
        script, body = call.state.functions[call.name]
        with self._reading(script), self._catching("break", "continue"), self._catching("return") as returned:
            returned.append(self.run(body, call.state.entering_function(call.args)))
            outside = [Ends(*(end and end.leaving_function(call.state) for end in ends)) for ends in returned]
            return self._join(outside, body)

    def _source(self, call: Call) -> Ends:
        path, state = call.args[0], call.state
        if _SETS_UP_THE_HOST.search(path):
            return Ends(replace(state, skipped=state.skipped | {f"source {path}"}))
        if (text := call.service.text_of(path)) is None:
            why = why_unknown(path) if is_unknown(path) else f"this host lacks {call.service.absolute(path)}"
            return call.doubting(f"reads a file of settings, but {why}")
        if is_unknown(text):
            return call.doubting(f"reads {path}, but {why_unknown(text)}")
        start = state.assign("BASH_SOURCE", call.service.absolute(path), export=False)
        start = replace(start, arguments=tuple(call.args[1:])) if call.args[1:] else start
        with self._reading(text, path), self._catching("return") as returned:
            returned.append(self.run(self.script.root, start))
            ends = self._join(returned, self.script.root)
        ends = Ends(
            *(end and end.restore({"BASH_SOURCE": state.variables.get("BASH_SOURCE")}) for end in ends)
        )
        return (
            Ends(*(end and replace(end, arguments=state.arguments) for end in ends))
            if call.args[1:]
            else ends
        )

    def _program(self, call: Call) -> Ends:
        if call.document and re.search(r"\bvllm serve\b", call.document) and call.name != "tee":
            raise refusal(
                f"{call.where} hands the server's command to `{call.name}`", "Give that command alone"
            )
        if not (servers := self._follow(commands.service_for(call))):
            if self._in_eval and is_unknown(call.name):
                return call.doubting(f"runs text that is not known, since {why_unknown(call.name)}")
            if commands.may_set_variables(call):
                return call.doubting("may set a variable in a way that is not followed")
            return ending(commands.pass_over(call), None)
        if call.state.doubt:
            raise refusal(
                f"{call.state.doubt}. That can change the server on {call.where}",
                "Write its settings out or supply the file with --mount",
            )
        self.servers += servers
        return ending(call.state.printing(call.computed), None)


def _parsed(text: str, name: str, service: Service) -> ShellScript:
    service.context.spend(5 + len(text) / 50 + sum(map(text.count, "\n;&|(")) / 2, size=len(text))
    if (shebang := re.match(r"#!.*", text)) and not re.search(r"\b(?:ba|da|a|k|z)?sh\b", shebang[0]):
        raise refusal(f"{name or 'it'} is not a Bash script", "Give the server's command alone")
    return ShellScript(text, name)


def _field(node: Node, name: str) -> Node:
    return node.children_by_field_name(name)[0]
