"""Parses a script into statements with tree-sitter's Bash grammar."""

import re
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pytest_vllm_repro.qualify.deployment.unknown import refusal
from pytest_vllm_repro.support.errors import BadInput

_BASH = Language(tree_sitter_bash.language())
# The grammar is made for editors and misplaces the ends of some words. It gets a copy of the text in which
# these parts are plain letters, and `words.py` reads them from the original.
_MASKED = re.compile(
    r"""[^\t\n -~]|\\[\\$]|(?<=[^\s;&|(#])#|(?<=\s)`\s*#[^`\n]*+`|\$[\w@*#?!$]"""
    r"""|\$\{(?:(?!\$\{)[^}\n"'`(\\]|\\.|"[^"\n`(]*+"|'[^'\n]*+'){0,2000}+\}"""
)
_NESTED_EXPANSIONS = 4
_ON_ONE_LINE = ("command", "declaration_command", "unset_command", "variable_assignments", "file_redirect")
_LINE_END = re.compile(rb"(?<!\\)\n|#[^\n]?")
_MOST_REPAIRS = 5


class ShellScript:
    def __init__(self, text: str, name: str = "") -> None:
        """`name` is for messages. It is empty for the file that the user gave."""
        self.text, self.name = text, name
        self.root = _parse(text)
        self.substitutions: dict[int, Node] = {}
        """Each `$(...)` and its kin, by where it begins."""
        for node in _walk(self.root):
            if node.is_error or node.is_missing:
                tokens = (child for child in node.children if child.is_error or not child.is_named)
                raise self.unreadable(next(tokens, node).start_byte)
            if node.type in ("command_substitution", "process_substitution"):
                self.substitutions[node.end_byte - len(self.source(node).lstrip())] = node
            elif node.type == "command" and re.match(r"--?[A-Za-z]", self.source(node)):
                raise BadInput(
                    f"{self.where(node.start_byte)} begins with an option, so the shell ends the command "
                    "before it. End the line above with a backslash, with no space or comment after that."
                )

    def source(self, node: Node) -> str:
        return self.text[node.start_byte : node.end_byte]

    def where(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"line {line} of {self.name}" if self.name else f"line {line}"

    def unreadable(self, position: int) -> BadInput:
        return refusal(
            f"{self.where(position)} cannot be read as a shell script, as when a quote is never closed",
            "Correct it",
        )


def _parse(text: str) -> Node:
    text += "\n"
    for _ in range(_NESTED_EXPANSIONS):
        text = _MASKED.sub(lambda found: "_" * len(found[0]), text)
    masked = bytearray(text.encode())
    for _ in range(_MOST_REPAIRS):
        root = Parser(_BASH).parse(bytes(masked)).root_node
        # After `A=1 B=2` or `a | b | c`, the grammar can miss the line's end. A semicolon shows it.
        missed = [
            end
            for node in _walk(root)
            if node.type in _ON_ONE_LINE
            for left, right in pairwise(child for child in node.children if child.type != "comment")
            if (end := _LINE_END.search(masked, left.end_byte, right.start_byte))
        ]
        if not missed:
            break
        for end in missed:
            masked[end.start() : end.end()] = b";#"[: end.end() - end.start()]
    return root


def _walk(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        waiting += reversed(node.children)
