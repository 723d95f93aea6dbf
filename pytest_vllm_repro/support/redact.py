"""Keeps tokens and keys out of everything that is printed or stored.

Readers of users' input *learn* its secrets, so that an echo of one is found under any name. Output passes
through `redact`, by way of `output.py`.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote, unquote

from pytest_vllm_repro.support.command_line import split_options, typed
from pytest_vllm_repro.support.secret_search import is_everyday_name, looks_random, secrets_in
from pytest_vllm_repro.support.secret_search import is_secret_name as is_secret_name
from pytest_vllm_repro.support.secret_search import may_name_secret as may_name_secret

REDACTED = "REDACTED"
PUBLIC_SETTING = "PYTEST_VLLM_REPRO_PUBLIC"
"""Names of further variables and headers whose values may be kept, with commas between; `*` is a wildcard."""
READ_BY_ENGINES = re.compile(
    r"VLLM_|RAY_|CU(DA|BLAS|DNN)|NVIDIA_|NCCL_|RCCL_|UCX_|NIXL_|GLOO_|(PY)?TORCH|TRITON_|FLASHINFER_|HIP_|HSA_"
    r"|ROC|HF_|TRANSFORMERS_|TOKENIZERS_|OMP_|MKL_|KMP_|LD_|PYTHON|PATH$|LANG$|LC_"
)

# Replacing a shorter value wherever it occurs would mangle ordinary words.
_SHORTEST_SECRET = 6
# What is merely not known to be safe is looked for in free text only if it is no ordinary word.
_SHORTEST_UNKNOWN = 12
# Each secret costs a pass over every text, and a log or a load can hold a new one in every request.
_MOST_FROM_TRAFFIC = 1000
_MOST_PLACES = 2000
_PUBLIC_HEADER = re.compile(
    r"content-(?:type|encoding)|x-request-id|x-data-parallel-rank|trace(?:parent|state)|anthropic-version"
    r"|origin|upgrade|access-control-request-\w+|endpoint-load-metrics-format"
)
_learned: set[str] = set()
_longest_first: list[str] = []
_words: dict[str, re.Pattern[str]] = {}


def is_public_variable(name: str, value: str) -> bool:
    """Return whether the value is known to be safe: a switch, a number, a path or a library's setting."""
    if _is_declared_public(name):
        return True
    if is_secret_name(name) or secrets_in(value):
        return False
    if len(value) < _SHORTEST_SECRET or re.fullmatch(r"[\d.]{1,11}", value):
        return True
    is_path = os.path.isabs(value) and os.path.exists(value)
    return is_path or (bool(READ_BY_ENGINES.match(name)) and not may_name_secret(name))


def public_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value if is_public_variable(name, value) else REDACTED for name, value in variables.items()}


def public_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with all but the harmless values hidden, and learn the credentials among those."""
    public = dict(headers)
    for name, value in headers.items():
        if not (_PUBLIC_HEADER.fullmatch(name) or _is_declared_public(name)):
            public[name] = REDACTED
            if may_name_secret(name) and len(_learned) < _MOST_FROM_TRAFFIC:
                _learn_unknown(value)
    return public


def _is_declared_public(name: str) -> bool:
    patterns = os.environ.get(PUBLIC_SETTING, "").lower().split(",")
    return any(fnmatchcase(name.lower(), pattern.strip()) for pattern in patterns)


def learn_secret(value: str) -> None:
    """Redact `value` from now on, everywhere, also as JSON, Python, a URL and the shell escape it."""
    if len(value) >= _SHORTEST_SECRET and value not in REDACTED and value not in _learned:
        in_json, in_url = json.dumps(value)[1:-1], quote(value, safe="", errors="replace")
        for spelling in (value, in_json, json.dumps(in_json)[1:-1], repr(value)[1:-1], in_url):
            _learned.update((spelling, shlex.quote(f" {spelling}")[2:-1]))


def learn_secrets_in(text: str) -> None:
    """Learn the credentials that `text` names or shows by their shape."""
    for start, end in secrets_in(text, _MOST_PLACES):
        _learn_if_distinct(text[start:end])


def learn_secrets_of_request(headers: Mapping[str, str], path: str, body: str) -> None:
    """Learn a request's credentials, however short or ordinary, since vLLM's errors repeat what was sent."""
    public_headers(headers)
    with suppress(ValueError, RecursionError):
        redact_data(json.loads(body))
    named = [value.rpartition(" ")[2] for name, value in headers.items() if is_secret_name(name)]
    for text in (unquote(path), path, body):
        named += [text[start:end] for start, end in secrets_in(text, _MOST_PLACES)]
    in_the_open = redact(body) if named else ""
    for value in dict.fromkeys(named):
        _learn_if_distinct(value)
        # A word that the request also uses openly, as in `"role": "user"`, cannot be kept secret.
        if f'"{value}"' not in in_the_open:
            _learn_word(value)


def _learn_word(value: str) -> None:
    """Learn a value that can be part of other words. It is hidden only where it stands alone."""
    if value in _learned or value in REDACTED or len(_words) >= _MOST_FROM_TRAFFIC:
        return
    word = re.escape(value)
    # The shortest are hidden only in the quotes that Python and vLLM put around a value.
    alone = (
        rf"(?<![\w-]){word}(?![\w-])" if len(value) >= _SHORTEST_SECRET else rf"(?<=['`]){word}(?=\\*['`])"
    )
    _words[value] = re.compile(alone)


def _learn_if_distinct(value: str) -> None:
    """Learn a value and its parts, as of `user:password`, unless ordinary text could hold them too."""
    password = value.partition(":")[2]
    for part in (value, password, unquote(password), *re.split(r"[\s:/=]", value)[:10]):
        is_distinct = looks_random(part) or (
            len(part) >= _SHORTEST_UNKNOWN and not re.search(r"[\s_./]", part)
        )
        if is_distinct and len(_learned) < _MOST_FROM_TRAFFIC:
            learn_secret(part)


def _learn_unknown(value: str) -> None:
    """Learn a value that may be a list of secrets, or settings among which one is."""
    for part in (value, *re.split(r"[;,\s]|(?<=\w)=(?=\w)", value)[:100]):
        if len(part) >= _SHORTEST_UNKNOWN and not part.isalpha():
            learn_secret(part)


def learn_secrets(named: Mapping[str, str], *, all_unknown: bool = False) -> None:
    """Learn the secrets among variables. With `all_unknown`, any value that is not known to be safe."""
    for name, value in named.items():
        if not (is_public_variable(name, value) or os.path.isdir(value)):
            learn_secrets_in(value)
            if is_secret_name(name):
                learn_secret(value)
            if all_unknown or is_secret_name(name) or (may_name_secret(name) and READ_BY_ENGINES.match(name)):
                _learn_unknown(value)


def redact_words(words: Iterable[str]) -> list[str]:
    """Return a command line without the secret values of its options and of the JSON in them. Learn those."""
    redacted: list[str] = []
    for option in split_options(words, has_model=True):
        name = ".".join([option.name, *option.keys])
        values = [_redact_value(name, value) for value in option.values]
        flag, is_joined, _ = option.words[0].partition("=")
        if values == list(option.values):
            redacted += option.words
        elif not option.name:
            redacted += values
        else:
            redacted += [f"{flag}={values[0]}", *values[1:]] if is_joined else [flag, *values]
    return [redact(word) for word in redacted]


def _redact_value(name: str, word: str) -> str:
    data = typed(word) if word.lstrip().startswith(("{", "[")) and not is_secret_name(name) else word
    hidden = redact_data({name: data}, learn=True)[name]
    return word if hidden == data else hidden if isinstance(hidden, str) else json.dumps(hidden)


def redact(text: str) -> str:
    text = redact_learned(text)
    parts, position = [], 0
    for start, end in secrets_in(text):
        parts += [text[position:start], REDACTED]
        position = end
    return "".join([*parts, text[position:]])


def redact_learned(text: str) -> str:
    """Hide only the values that are known to be secrets."""
    if len(_longest_first) != len(_learned):
        _longest_first[:] = sorted(_learned, key=len, reverse=True)
    for secret in _longest_first:
        text = text.replace(secret, REDACTED)
    for word, pattern in list(_words.items()):
        text = pattern.sub(REDACTED, text) if word in text else text
    return text


def redact_data(data: Any, *, learn: bool = False) -> Any:
    """Return a copy of JSON-like `data` without its secrets, and learn the ones that can be told from words.

    `learn` is for an engine's options. vLLM logs those, so even a secret that is an ordinary word is learned.
    """
    known = len(_learned)
    data = _redacted(data, "", is_doubtful=False, is_option=learn)
    # A field can name a secret that an earlier field repeats.
    return data if len(_learned) == known else _redacted(data, "", is_doubtful=False, is_option=learn)


def _redacted(data: Any, name: str, *, is_doubtful: bool, is_option: bool) -> Any:
    """Redact one value. `is_doubtful` says that it lies below a name such as `credentials` or `headers`."""
    if isinstance(data, list | tuple):
        # In `["Cookie", "..."]`, the first item names the second.
        is_doubtful = is_doubtful or (len(data) == 2 and isinstance(data[0], str) and is_secret_name(data[0]))
        return [
            item
            if isinstance(item, int | float)
            else _redacted(item, name, is_doubtful=is_doubtful, is_option=is_option)
            for item in data
        ]
    is_secret, is_everyday = is_secret_name(name), is_everyday_name(name)
    is_doubtful = is_doubtful or is_secret or is_everyday
    if isinstance(data, Mapping):
        return {
            redact(key) if isinstance(key, str) else key: _redacted(
                value,
                str(data.get("name", key) if key == "value" else key),
                is_doubtful=is_doubtful,
                is_option=is_option,
            )
            for key, value in data.items()
        }
    if not (isinstance(data, str) or (is_secret and type(data) is int and (is_option or data >= 10**5))):
        return data
    if re.fullmatch(r"<[^<>]{1,40}>|\[[A-Z]{1,9}\]", text := str(data)):  # A model's special token.
        return redact_learned(text)
    if is_option and (is_secret or (is_everyday and name.endswith("token"))):
        learn_secret(text)
    elif (is_secret and text) or (is_doubtful and looks_random(text)):
        _learn_if_distinct(text)
    elif not secrets_in(text):
        return redact_learned(text)
    else:
        learn_secrets_in(text)
        return redact(text)
    return text and REDACTED


def redact_bytes(data: bytes) -> bytes:
    """Redact a file's contents. Binary data can have a secret's shape by chance, so there none is sought."""
    try:
        return redact(data.decode()).encode()
    except UnicodeDecodeError:
        return redact_learned(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


learn_secrets(os.environ)
