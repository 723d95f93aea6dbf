"""Which of an engine's error replies, if any, a test's body failed on.

The recording says what the engine answered. The exception, or the statement that raised it, says whether
the body failed for that reason.
"""

import ast
import json
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any
from urllib.parse import urlsplit

from pytest_vllm_repro.engine.client import Client
from pytest_vllm_repro.engine.traffic.recording import Exchange
from pytest_vllm_repro.trial.playback import BadReply

# As httpx, requests, urllib, aiohttp and openai spell them.
_STATUS_NAMES = ("status_code", "status", "code")
_ERROR_TESTS = {
    "is_error": range(400, 600),
    "is_client_error": range(400, 500),
    "is_server_error": range(500, 600),
}
_STATUS_READERS = {*_STATUS_NAMES, *_ERROR_TESTS, "is_success", "ok", "getcode"}
_FIELDS_OF_GOOD_REPLIES = {"choices", "usage", "data", "text", "id", "output", "content", "results", "tokens"}
_MOST_ITEMS = 10_000
_COMPARED_BYTES = 1000


@dataclass(frozen=True)
class _Answered:
    exchange: Exchange
    ports: Sequence[int]

    def came_from(self, url: object) -> bool:
        parts = urlsplit(str(url))
        is_here = parts.hostname in ("127.0.0.1", "localhost") and parts.port in self.ports
        return is_here and parts.path == self.exchange.path.partition("?")[0]

    @property
    def is_error(self) -> bool:
        return (self.exchange.outcome or 0) >= 400

    def is_quoted_in(self, text: str) -> bool:
        message = self.exchange.outcome_text.strip()
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            parsed = json.loads(message)
            message = str(parsed.get("error", parsed)["message"])
        return bool(message) and (message in text or json.dumps(message)[1:-1] in text)


def reply_behind(error: BaseException, clients: Iterable[Client], since: float) -> Exchange | None:
    """Return the error reply that made the body fail: never one that it accepted, or another server's."""
    answered = [
        _Answered(exchange, client.public_ports)
        for client in clients
        for exchange in client.recording.exchanges()
        if exchange.sent >= since and exchange.status and not exchange.probe
    ]
    answered.sort(key=lambda candidate: candidate.exchange.sent, reverse=True)
    found = _behind(error, answered) if any(candidate.is_error for candidate in answered) else None
    return found.exchange if found else None


def _behind(error: BaseException, answered: Sequence[_Answered]) -> _Answered | None:
    """Return the reply behind the error. `answered` has the latest first."""
    if isinstance(error, BaseExceptionGroup):
        return _behind(error.exceptions[0], answered)
    if not isinstance(error, Exception):
        return None  # `pytest.fail` is how a test says that an error is not its bug.
    if reply := _as_reply(error) or _as_reply(_attribute(error, "response")):
        return reply.among(answered)
    errors = [candidate for candidate in answered if candidate.is_error]
    if isinstance(error, BadReply):
        same = (failed for failed in errors if failed.exchange.outcome == error.reply.status)
        return next(
            (failed for failed in same if error.reply.text[:_COMPARED_BYTES] in failed.exchange.outcome_text),
            None,
        )
    if url := _attribute(_attribute(error, "request"), "url"):
        # The openai client raises an error event with no response.
        return next(
            (failed for failed in errors if failed.came_from(url) and failed.is_quoted_in(str(error))), None
        )
    if (document := _attribute(error, "doc")) is not None and isinstance(error, ValueError):
        return next((failed for failed in errors if failed.exchange.outcome_text == document), None)
    statement = _Statement.that_raised(error)
    if isinstance(error, KeyError):
        is_missing_answer = str(error).strip("'") in _FIELDS_OF_GOOD_REPLIES
        used = statement.replies(statement.values(), answered) if statement else []
        return next(
            (
                candidate
                for candidate in used or answered[:1]
                if candidate and candidate.is_error and is_missing_answer
            ),
            None,
        )
    if (
        statement
        and isinstance(statement.node, ast.Assert | ast.Raise)
        and (found := statement.blame(answered))
    ):
        return found
    return _behind(error.__cause__, answered) if error.__cause__ else None


@dataclass(frozen=True)
class _Reply:
    """A response object of any client library."""

    url: object
    status: int
    content: object

    def among(self, answered: Sequence[_Answered]) -> _Answered | None:
        """Return the recorded exchange of this response, if that is an error reply."""
        for candidate in answered:
            exchange = candidate.exchange
            if exchange.status == self.status and candidate.came_from(self.url):
                is_comparable = isinstance(self.content, bytes) and not exchange.reply.startswith(b"\x1f\x8b")
                if not is_comparable or exchange.reply.startswith(self.content[:_COMPARED_BYTES]):  # type: ignore[index]
                    return candidate if candidate.is_error else None
        return None


def _as_reply(value: object) -> _Reply | None:
    status = next((code for name in _STATUS_NAMES if isinstance(code := _attribute(value, name), int)), None)
    url = status and (_attribute(value, "url") or _attribute(_attribute(value, "request_info"), "url"))
    return _Reply(url, status, _attribute(value, "_content")) if status and url else None


def _attribute(value: object, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # A property of the test's own objects may raise anything.
        return None


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    frame: FrameType
    earlier: Sequence[ast.Assert]
    """The assertions above it in its function, which have passed."""
    message: str = ""

    @classmethod
    def that_raised(cls, error: BaseException) -> "_Statement | None":
        for frame, line in list(traceback.walk_tb(error.__traceback__))[-1:]:
            with suppress(SyntaxError, ValueError):
                tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
                nodes = [part for part in ast.walk(tree) if isinstance(part, ast.stmt)]
                node = [
                    statement
                    for statement in nodes
                    if statement.lineno <= line <= (statement.end_lineno or 0)
                ][-1:]
                above = range(frame.f_code.co_firstlineno, node[0].lineno if node else 0)
                earlier = [
                    statement
                    for statement in nodes
                    if isinstance(statement, ast.Assert) and statement.lineno in above
                ]
                return cls(node[0], frame, earlier, str(error)) if node else None
        return None

    def values(self, node: ast.AST | None = None) -> list[object]:
        """Return the values of the variables that the statement names, and the items of lists among them."""
        names = [part.id for part in ast.walk(node or self.node) if isinstance(part, ast.Name)]
        return list(_flat(self.frame.f_locals[name] for name in names if name in self.frame.f_locals))

    def replies(self, values: Iterable[object], answered: Sequence[_Answered]) -> list[_Answered | None]:
        """Map each response among the values to its exchange, or to None if it is no error of this engine."""
        replies = (_as_reply(value) or _as_reply(_attribute(value, "response")) for value in values)
        return [reply.among(answered) for reply in replies if reply]

    def blame(self, answered: Sequence[_Answered]) -> _Answered | None:
        # pytest keeps the operands of a failed assertion in variables of these names.
        operands = list(
            _flat(value for name, value in self.frame.f_locals.items() if name.startswith("@py_assert"))
        )
        named = self.values()
        used = self.replies([*operands, *named], answered)
        texts = [
            str(operand) for operand in (*operands, *named) if isinstance(operand, str | bytes | Mapping)
        ]
        source, literals = ast.unparse(self.node), _literals(self.node)
        speaks_of_status = 200 in literals or re.search(r"(?i)status|code", source)
        reads_status = any(_attribute(part, "attr") in _STATUS_READERS for part in ast.walk(self.node))
        # After a failed subtest the function has run on, and only the message still shows the operands.
        shown = [] if operands else re.findall(r"<Response \[(\d+)", self.message)
        for candidate in answered:
            status = candidate.exchange.outcome or 0
            if not candidate.is_error or _accepts(self.node, status):
                continue
            numbers = [[value for value in values if isinstance(value, int)] for values in (named, operands)]
            has_number = status in numbers[0] or numbers[1].count(status) > literals.count(status)
            if (candidate in used and reads_status) or (not used and has_number and speaks_of_status):
                return candidate
            is_used = candidate in used or str(status) in shown or any(map(candidate.is_quoted_in, texts))
            if is_used and not self._has_accepted(candidate, answered):
                return candidate
        return None

    def _has_accepted(self, reply: _Answered, answered: Sequence[_Answered]) -> bool:
        return any(
            _accepts(node, reply.exchange.outcome or 0)
            and reply in (self.replies(self.values(node), answered) or [reply])
            for node in self.earlier
        )


def _accepts(statement: ast.stmt, status: int) -> bool:
    """Return whether it is an assertion that this status satisfies, such as `== 400` or `.is_error`."""
    if not isinstance(statement, ast.Assert):
        return False
    negations = (part for part in ast.walk(statement.test) if isinstance(_attribute(part, "op"), ast.Not))
    negated = {inner for negation in negations for inner in ast.walk(negation)}
    for node in set(ast.walk(statement.test)) - negated:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.In):
            if status in _literals(node):
                return True
        elif isinstance(node, ast.Attribute) and status in _ERROR_TESTS.get(node.attr, ()):
            return True
    return False


def _literals(node: ast.AST) -> list[object]:
    return [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]


def _flat(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from islice(value, _MOST_ITEMS) if isinstance(value, list | tuple | set) else [value]
