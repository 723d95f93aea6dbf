"""Where the user's cluster is, and how to be let in."""

import os
import re
import socket

from pytest_vllm_repro.engine.environment import RAY_CREDENTIALS
from pytest_vllm_repro.support.errors import BadInput

_ADDRESS = re.compile(r"[A-Za-z0-9][\w.-]*:(\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 3
_WHICH = "give the head's HOST:PORT, as in `ray start --address=10.0.0.1:6379`"


def check_form(text: str) -> None:
    if "://" in text:
        raise BadInput(f"that is an address for Ray Client or the dashboard; {_WHICH}")
    found = _ADDRESS.fullmatch(text)
    if not found or not 0 < int(found[1]) < 2**16:
        raise BadInput(_WHICH)


def check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise BadInput(f"nothing answers there ({why}). Start the cluster, or {_WHICH}") from None


def client_env(address: str) -> dict[str, str]:
    """For a process that joins the cluster: of the caller's settings for Ray, only the credentials."""
    env = {name: value for name, value in os.environ.items() if name.startswith(RAY_CREDENTIALS)}
    if "RAY_AUTH_TOKEN" in env or "RAY_AUTH_TOKEN_PATH" in env:
        env.setdefault("RAY_AUTH_MODE", "token")
    return {
        **env,
        "RAY_ADDRESS": address,
        "RAY_DEDUP_LOGS": "0",
        "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
