"""Expands the words of a command: quotes, variables, arrays, arithmetic and `$(...)`."""

import codecs
import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from pytest_vllm_repro.qualify.deployment.service import Service
from pytest_vllm_repro.qualify.deployment.shell.arithmetic import assigned_names, compute
from pytest_vllm_repro.qualify.deployment.shell.state import State, Value, Variable, items_of
from pytest_vllm_repro.qualify.deployment.shell.syntax import ShellScript
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, unknown, unset

_SET_AT_RUN_TIME = re.compile(
    r"[$!?_-]|S?RANDOM|SECONDS|EPOCH\w+|HOSTNAME|E?UID|PPID|OSTYPE|LINENO|OLDPWD|PIPESTATUS|OPTARG|REPLY|BASH\w*"
    r"|SLURMD?_\w+|PBS_\w+"
)
_PLAIN = re.compile(r"""[^\s\\'"$`}<>~#:]+|.""", re.DOTALL)
_SHORT_FORM = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?!$-])", re.ASCII)
_LONG_FORM = re.compile(
    r"\$\{([#!](?!\}))?(\w+|[@*#?!$-])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|,,|\^\^|:)?", re.ASCII
)
_SINGLE_QUOTED = re.compile(r"'([^']*)'|\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)
_COMMENT_IN_BACKTICKS = re.compile(r"`\s*#[^`\n]*`")
# A pattern of file names, or braces that stand for several words.
_STANDS_FOR_SEVERAL = re.compile(r"^(?!.*://)(?=.*/).*[*?]|^[^{]*+\{[^{}]*(?:,|\.\.).*\}", re.DOTALL)
_LONGEST_TRIMMED = 1000


class Kind(Enum):
    QUOTED = auto()
    BARE = auto()
    TO_SPLIT = auto()
    """The value of an unquoted expansion."""
    SPACE = auto()
    """What parts two words."""


class Piece(NamedTuple):
    text: str
    kind: Kind


class Word(NamedTuple):
    text: str
    pattern: str
    """The word as a pattern, in which only the unquoted parts are special."""


class Expander:
    """Expands parts of one statement. `state` follows what they assign."""

    def __init__(
        self,
        script: ShellScript,
        state: State,
        service: Service,
        run: Callable[[Node, State], tuple[str, State]],
    ) -> None:
        """`run` follows a `$(...)`, and returns its output."""
        self.script, self.state, self._service, self._run = script, state, service, run
        self.may_be_unset: Callable[[str], bool] = lambda name: False
        """Which unset variables count as empty. Any other is unknown, since the real host may set it."""

    def words(self, start: int, end: int, *, splits: bool = True, is_one_line: bool = True) -> list[Word]:
        pieces, _ = self._scan(start, end)
        if is_one_line and Piece("\n", Kind.SPACE) in pieces:
            raise self.script.unreadable(start)
        groups: list[list[Piece]] = [[]]
        for piece in self._split(pieces, start) if splits else pieces:
            if piece.kind is Kind.SPACE:
                groups.append([])
            else:
                groups[-1].append(piece)
        self._service.context.spend(len(groups) / 10)
        return [self._word(group, start, splits) for group in groups if group]

    def whole(self, start: int, end: int, *, is_document: bool = False) -> Word:
        """Return the text as one word, as in an assignment or a here-document."""
        pieces, _ = self._scan(start, end, is_quoted=is_document, is_document=is_document)
        return self._word(pieces, start, False)

    def value(self, name: str, where: str) -> Value:
        state, service = self.state, self._service
        if name in state.variables:
            return state.variables[name].value
        if name in ("@", "*", "#") or name.isdecimal():
            return self._argument(name, where)
        if name == "PWD":
            return replace(service, workdir=state.workdir).absolute(".")
        if name == "SLURM_SUBMIT_DIR":
            return str(service.folder)
        if name in os.environ and (service.inherits_env or service.unread_env) and name != "_":
            return os.environ[name]
        if _SET_AT_RUN_TIME.fullmatch(name):
            return unknown(f"the variable {name} on {where} gets its value when the script runs")
        return (
            unknown(f"the variable {name} may come from {service.unread_env}") if service.unread_env else None
        )

    def arithmetic(self, start: int, end: int) -> int | None:
        expression, where = self.whole(start, end, is_document=True).text, self.script.where(start)
        result = compute(expression, lambda name: "".join(items_of(self.value(name, where))))
        for name in assigned_names(expression):
            self.state = self.state.assign(name, self._computed(start))
        return result

    def _argument(self, name: str, where: str) -> Value:
        arguments = self.state.arguments
        if name in ("@", "*"):
            return (
                (unknown(f"{where} passes on the script's own arguments"),)
                if arguments is None
                else arguments
            )
        if arguments is None:
            self._assume_unset("the script's arguments")
        elif len(arguments) == 1 and is_unknown(arguments[0]):  # It may stand for any number of them.
            return arguments[0]
        if name == "#":
            return str(len(arguments or ()))
        return next(iter((arguments or ())[int(name[:9]) - 1 :]), None)

    def _assume_unset(self, name: str) -> None:
        if name not in self.state.variables and not name.isdecimal():
            self.state = replace(self.state, assumed_unset=self.state.assumed_unset | {name})

    def _computed(self, position: int) -> str:
        return unknown(f"the shell computes it on {self.script.where(position)}")

    def _word(self, pieces: list[Piece], position: int, splits: bool) -> Word:
        text = "".join(piece.text for piece in pieces)
        self._service.context.spend(len(text) / 200)
        unquoted = "".join(
            piece.text if piece.kind is Kind.BARE else "x/"[: 1 + ("/" in piece.text)] for piece in pieces
        )
        if splits and "://" not in text and _STANDS_FOR_SEVERAL.match(unquoted[:_LONGEST_TRIMMED]):
            text += self._computed(position)
        return Word(text, "".join(glob.escape(p.text) if p.kind is Kind.QUOTED else p.text for p in pieces))

    def _split(self, pieces: list[Piece], position: int) -> Iterable[Piece]:
        separators = self.state.variables.get("IFS", Variable(None)).value
        separators = separators if isinstance(separators, str) else " \t\n"
        for piece in pieces:
            if piece.kind is not Kind.TO_SPLIT:
                yield piece
            elif is_unknown(separators) or any(mark in piece.text for mark in separators.strip()):
                yield Piece(self._computed(position), Kind.QUOTED)
            else:
                parts = re.split(f"([{re.escape(separators)}]+)", piece.text) if separators else [piece.text]
                self._service.context.spend(len(parts) / 10)
                for at, part in enumerate(parts):
                    if part:
                        is_path_pattern = "/" in part and "*" in part and "{" not in part
                        yield Piece(
                            part, Kind.SPACE if at % 2 else Kind.BARE if is_path_pattern else Kind.TO_SPLIT
                        )

    def _scan(
        self, position: int, end: int, closer: str = "", *, is_quoted: bool = False, is_document: bool = False
    ) -> tuple[list[Piece], int]:
        """Return the pieces up to `closer` or `end`, and the position after them."""
        text, start, size = self.script.text, position, 0
        word_start = start
        pieces: list[Piece] = []
        end = min(end, len(text))
        while position < end:
            mark, following = text[position], text[position + 1 : position + 2]
            begins_word = not is_quoted and position == word_start
            new: list[Piece] = []
            if mark == closer:
                return pieces, position + 1
            if mark == "\\":
                # A folded YAML block leaves a backslash and a space where the line ended.
                if following not in ("\n", "") and not (begins_word and following == " "):
                    is_escape = not is_quoted or following in "$`\\" or following == closer
                    is_escape = is_escape or (following == '"' and not is_document)
                    new = [Piece(following if is_escape else mark + following, Kind.QUOTED)]
                word_start += 2 * (begins_word and not new)
                position += 2
            elif not is_quoted and (quoted := _SINGLE_QUOTED.match(text, position, end)):
                new, position = [Piece(quoted[1] or _unescaped(quoted[2] or ""), Kind.QUOTED)], quoted.end()
            elif mark == '"' and not is_document:
                new, after = self._scan(position + 1, end, '"', is_quoted=True)
                # "" is a word, but an empty "${array[@]}" is none.
                new, position = new or [Piece("", Kind.QUOTED)] * ("@" not in text[position:after]), after
            elif mark in "$`" or (mark in "<>" and position in self.script.substitutions):
                with self._service.context.nested():
                    new, position = self._expansion(position, end, is_quoted)
            elif mark == "'" and not is_quoted:
                raise self.script.unreadable(position)
            elif mark.isspace() and mark.isascii() and not is_quoted:
                new, position, word_start = [Piece(mark, Kind.SPACE)], position + 1, position + 1
            elif mark == "#" and begins_word and not closer and text[position - 1] != "=":
                position = min(end, (text + "\n").index("\n", position))
            elif mark == "~" and begins_word and re.match(r"[/\s}]|$", text[position + 1 : end][:1]):
                home = self.value("HOME", self.script.where(position))
                usual = "/root" if self._service.in_container else "~"
                new, position = [Piece(home if isinstance(home, str) else usual, Kind.QUOTED)], position + 1
            elif plain := _PLAIN.match(text, position, end):
                new, position = [Piece(plain[0], Kind.QUOTED if is_quoted else Kind.BARE)], plain.end()
            pieces += new
            size += sum(len(piece.text) for piece in new)
            self._service.context.spend(0.05 + len(new) / 50, size=size)
        if closer:
            raise self.script.unreadable(start)
        return pieces, position

    def _expansion(self, start: int, end: int, is_quoted: bool) -> tuple[list[Piece], int]:
        text, kind = self.script.text, Kind.QUOTED if is_quoted else Kind.TO_SPLIT
        if comment := _COMMENT_IN_BACKTICKS.match(text, start):
            return [], comment.end()
        if text.startswith("$((", start) and (after := _after_parentheses(text, start + 1, end)):
            result = self.arithmetic(start + 3, after - 2)
            return [Piece(self._computed(start) if result is None else str(result), kind)], after
        if node := self.script.substitutions.get(start):
            output, self.state = self._run(node, self.state)
            is_computed = is_unknown(output) or node.type == "process_substitution"
            return [Piece(self._computed(start) if is_computed else output.rstrip("\n"), kind)], node.end_byte
        if found := _LONG_FORM.match(text, start, end):
            return self._braced(found, end, is_quoted)
        if found := _SHORT_FORM.match(text, start, end):
            value = self._required(found[1], self.value(found[1], self.script.where(start)), start)
            items = items_of(value)
            if items[1:] and found[1] not in "@*":  # Bash takes an array's first item, and zsh all.
                items = (self._computed(start),)
            return _pieces(items, kind, found[1] == "*"), found.end()
        if text[start] == "`" or text.startswith(("$(", "${", "$["), start):
            raise self.script.unreadable(start)
        return [Piece("$", Kind.QUOTED)] * (is_quoted or not text.startswith('$"', start)), start + 1

    def _required(self, name: str, value: Value, position: int) -> Value:
        if value is not None:
            return value
        if name.isdecimal() and self.state.arguments is None and not self.may_be_unset(name):
            return unknown(f"{self.script.where(position)} uses the script's own argument ${name}")
        if self.may_be_unset(name) or name in self.state.variables or name.isdecimal():
            self._assume_unset(name)
            return ""
        return unset(name, self.script.where(position))

    def _braced(self, found: re.Match[str], end: int, is_quoted: bool) -> tuple[list[Piece], int]:
        """Expand `${NAME}` with its subscript and its operator."""
        (prefix, name, subscript, operator), start = found.groups(""), found.start()
        kind, before = Kind.QUOTED if is_quoted else Kind.TO_SPLIT, self.state
        has_default = operator[-1:] in ("-", "=", "+", "?")
        operand, after = self._scan(found.end(), end, "}", is_quoted=is_quoted and has_default)
        with_operand, self.state = self.state, before
        value = self.value(name, self.script.where(start))
        is_list = subscript in ("@", "*") or name in ("@", "*")
        if not is_list and value is not None and (subscript or not isinstance(value, str)):
            is_plain = re.fullmatch(r"\d{0,9}", subscript) and not any(map(is_unknown, items_of(value)))
            value = (
                next(iter(items_of(value)[int(subscript or 0) :]), None)
                if is_plain
                else self._computed(start)
            )
        joined = "".join(items_of(value))
        if is_unknown(joined) and (prefix or operator):
            if operator.endswith("="):
                self.state = self.state.assign(name, joined)
            return [Piece(joined if has_default else self._computed(start), kind)], after
        if has_default and not prefix:
            is_given = bool(joined) if operator[0] == ":" else value not in (None, ())
            if not operator.endswith("?") and is_given == operator.endswith("+"):
                self.state = with_operand
                if operator.endswith("="):
                    self.state = self.state.assign(name, "".join(piece.text for piece in operand))
                if value is None:
                    self._assume_unset(name)
                return operand, after
            if operator.endswith("+"):
                if value is None:
                    self._assume_unset(name)
                return [], after
        items = items_of(self._required(name, value, start))
        if prefix == "#" and not operator and not is_unknown("".join(items)):
            items = (str(len(items) if is_list else len(joined)),)
        elif prefix or (operand and not operator):
            items = (self._computed(start),)
        elif operator and not has_default:
            is_slice = operator == ":"
            self._service.context.spend(len(joined) / 10)
            changed = [None] if is_slice else [_changed(item, operator, operand) for item in items]
            items = tuple(self._computed(start) if item is None else item for item in changed)
        return _pieces(items, kind, "*" in (name, subscript)), after


def _pieces(items: tuple[str, ...], kind: Kind, is_joined: bool) -> list[Piece]:
    between = Piece(" ", kind if is_joined else Kind.SPACE)
    return [piece for item in items for piece in (between, Piece(item, kind))][1:]


def _changed(value: str, operator: str, operand: list[Piece]) -> str | None:
    """Apply an operator that trims, replaces or changes case. Return None where that is not simple."""
    text = "".join(piece.text for piece in operand)
    pattern = "".join(
        glob.escape(piece.text) if piece.kind is Kind.QUOTED else piece.text for piece in operand
    )
    if is_unknown(value + text) or len(value + text) > _LONGEST_TRIMMED or re.search(r"\[[:^]", pattern):
        return None
    if operator in (",,", "^^"):
        return None if text else value.lower() if operator == ",," else value.upper()
    if operator[0] == "/":
        old, _, new = "".join(
            p.text.replace("/", "\1") if p.kind is not Kind.BARE else p.text for p in operand
        ).partition("/")
        if not old or re.search(r"[*?\[&]|^[#%]", old + new):
            return None
        return value.replace(old.replace("\1", "/"), new.replace("\1", "/"), -1 if operator == "//" else 1)
    cuts = range(len(value) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        if fnmatchcase(value[:cut] if operator[0] == "#" else value[cut:], pattern):
            return value[cut:] if operator[0] == "#" else value[:cut]
    return value


def _after_parentheses(text: str, start: int, end: int) -> int | None:
    depth = 0
    for found in re.compile(r"[()]").finditer(text, start, end):
        depth += 1 if found[0] == "(" else -1
        if not depth:
            return found.end() if text.startswith("))", found.end() - 2) else None
    return None


def _unescaped(text: str) -> str:
    """Read the inside of `$'...'`."""
    escapes = r"\\(?:[abfnrtv\\'\"]|x[\da-fA-F]{2}|[0-7]{1,3})"
    return re.sub(escapes, lambda found: codecs.decode(found[0], "unicode_escape"), text)
