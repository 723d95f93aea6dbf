"""Keeps tokens and keys out of everything that is printed or stored."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "REDACTED"

# Replacing a shorter value wherever it occurs would mangle ordinary words.
_SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(?:^|[-_])(?:(?:api|access|secret|private|license)[-_]?key(?:[-_]id)?|secret|passw(?:or)?d|pass|pat"
    r"|credentials?|auth(?:orization)?|cookie|token|key)$|(?:^|[-_])(?:secret|password)[-_]",
    re.IGNORECASE,
)
# `token` and `key` are everyday words in requests and model configs.
_HARMLESS_NAME = re.compile(
    r"(?:(?:bos|eos|pad|unk|sep|cls|mask|per|first|batched)[-_])token$|^(?:token|key)$"
)
# Each pattern runs only on text that holds one of its cues, which makes huge logs cheap.
_PATTERNS = (
    (("://",), re.compile(r"(://)[^/\s@'\"]+(?=@)")),
    (
        ("?",),
        re.compile(
            r"(?i)([?&][\w-]{0,40}(?:token|key|signature|sig|secret|password|credential)=)[^&#\s'\"]+"
        ),
    ),
    (("Bearer ",), re.compile(r"(Bearer )[\w.~+/=-]{6,}")),
    (("--api", "--hf"), re.compile(r"(--(?:api|hf)[-_](?:key|token)[= ])(?!-)[^\s'\"]+")),
    (("api_key", "hf_token"), re.compile(r"((?:api_key|hf_token)['\"]?(?:: |=)\[?['\"])[^'\"\n]+")),
    (("hf_",), re.compile(r"\b()hf_[A-Za-z0-9]{20,}")),
    (("ghp_", "ghs_", "gho_", "github_pat_"), re.compile(r"\b()(?:gh[pso]_|github_pat_)\w{20,}")),
    (("sk-",), re.compile(r"(?<![\w-])()sk-[\w-]{20,}")),
)
_learned: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Whether an environment variable, flag, header or field of this name holds a credential."""
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def learn_secret(value: str) -> None:
    """Redact `value` from now on, wherever it appears."""
    if len(value) >= _SHORTEST_SECRET:
        _learned.add(value)


def learn_secrets(named: Mapping[str, str]) -> None:
    for name, value in named.items():
        if is_secret_name(name):
            learn_secret(value)


def redact(text: str) -> str:
    for secret in sorted(_learned, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    for cues, pattern in _PATTERNS:
        if any(cue in text for cue in cues):
            text = pattern.sub(_hide, text)
    return text


def _hide(found: re.Match[str]) -> str:
    # `ssh://git@host` names an account that everyone shares.
    return found[0] if found[0] == "://git" else found[1] + REDACTED


def redact_data(data: Any) -> Any:
    """A copy of JSON-like `data` with every string redacted."""
    if isinstance(data, str):
        return redact(data)
    if isinstance(data, Mapping):
        return {
            name: REDACTED if isinstance(value, str) and is_secret_name(str(name)) else redact_data(value)
            for name, value in data.items()
        }
    if isinstance(data, list | tuple):
        return [redact_data(value) for value in data]
    return data


learn_secrets(os.environ)
