"""Where the user's cluster is, and how to be let in."""

import os
import re
import socket
from pathlib import Path

import httpx
from h2.exceptions import H2Error

from pytest_vllm_repro.process.environment import RAY_CREDENTIALS
from pytest_vllm_repro.support.errors import BadInput

TOKEN_FIX = "Set RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the one that the cluster was started with."
PORT_FIX = (
    "Give the port of `ray start --head --port`, usually 6379, "
    "and for a cluster with TLS set RAY_USE_TLS and RAY_TLS_*."
)

_ADDRESS = re.compile(r"[A-Za-z0-9][\w.-]*:(\d{1,5})", re.ASCII)
_CONNECT_SECONDS = 3
_ANSWER_SECONDS = 5
# Only a head serves this call, and it takes an empty message in every version of Ray.
_QUESTION, _EMPTY_MESSAGE = "ray.rpc.NodeInfoGcsService/GetClusterId", bytes(5)
_UNIMPLEMENTED, _UNAUTHENTICATED = "12", "16"
_WHICH = "give the head's HOST:PORT, as in `ray start --address=10.0.0.1:6379`"


def check_form(text: str) -> None:
    if "://" in text:
        raise BadInput(f"that is an address for Ray Client or the dashboard; {_WHICH}")
    found = _ADDRESS.fullmatch(text)
    if not found or not 0 < int(found[1]) < 2**16:
        raise BadInput(_WHICH)


def check_reachable(address: str) -> None:
    """Fail at once if no head answers. Ray would try for minutes, and may not be installed yet."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise BadInput(f"nothing answers there ({why}). Start the cluster, or {_WHICH}") from None
    if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
        return
    # The token is shown only to a server that asks for one.
    if _ask_head(address, {}) == _UNAUTHENTICATED:
        _check_token(address)


def _check_token(address: str) -> None:
    env = client_env(address)
    file = Path(env.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token"))
    source, token = "RAY_AUTH_TOKEN", env.get("RAY_AUTH_TOKEN", "").strip()
    if not token:
        try:
            source, token = str(file), file.read_text(errors="replace").strip()
        except OSError as error:
            raise BadInput(
                f"the cluster asks for a token, and {file} gives none ({error.strerror}). {TOKEN_FIX}"
            ) from None
    sendable = re.fullmatch(r"[ -~]+", token)
    if not sendable or _ask_head(address, {"authorization": f"Bearer {token}"}) == _UNAUTHENTICATED:
        raise BadInput(f"the cluster did not accept the token in {source}. {TOKEN_FIX}")


def _ask_head(address: str, headers: dict[str, str]) -> str | None:
    """Call the head, and return gRPC's status if it refuses the call."""
    try:
        with (
            httpx.Client(http1=False, http2=True, trust_env=False, timeout=_ANSWER_SECONDS) as client,
            client.stream(
                "POST",
                f"http://{address}/{_QUESTION}",
                content=_EMPTY_MESSAGE,
                headers={"content-type": "application/grpc", "te": "trailers", **headers},
            ) as reply,
        ):
            is_grpc = reply.headers.get("content-type", "").startswith("application/grpc")
            status: str | None = reply.headers.get("grpc-status")
    except httpx.TimeoutException:
        why = f"it gave no answer in {_ANSWER_SECONDS} s"
    except (httpx.HTTPError, H2Error):
        why = "it does not speak gRPC"
    else:
        if is_grpc and status != _UNIMPLEMENTED:
            return status
        why = "it is another gRPC service" if is_grpc else "it does not speak gRPC"
    raise BadInput(f"what listens there is not a Ray head: {why}. {PORT_FIX}")


def client_env(address: str) -> dict[str, str]:
    """Return the environment for joining the cluster. Of the caller's Ray settings it has the credentials."""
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
