"""Recognises errors that only say that something else failed first."""

import re
from enum import StrEnum
from typing import NamedTuple

from pytest_vllm_repro.facts import failures, names
from pytest_vllm_repro.logs.tracebacks import Raised


class Aftermath(StrEnum):
    ENGINE_DEAD = "engine-dead"
    WORKER_DEAD = "worker-dead"
    RAY_ACTOR_DEAD = "ray-actor-dead"
    PEER_GONE = "peer-gone"
    UNREACHABLE = "unreachable"
    STOPPED = "stopped"


class Sign(NamedTuple):
    order: int
    kind: Aftermath
    text: str

    @property
    def port(self) -> str | None:
        found = re.search(r"(?:[\w\]]:|port[= ]|', )(\d{2,5})\b", self.text)
        return found[1] if found else None


# Searched in "Class: message".
_SIGNS = {
    Aftermath.ENGINE_DEAD: (
        rf"^\w*Engine(?:Dead|Generate)Error|^MQClientClosedError|{failures.ENGINE_IS_DEAD}"
        r"|(?:See|check the) (?:stack trace|root cause)[^.]{0,30}(?:above|root cause|actual cause)"
        r"|^RuntimeError: Server (?:exited unexpectedly|failed to start)|exited with code 1[34]\d"
    ),
    Aftermath.RAY_ACTOR_DEAD: (
        r"^(?:ActorDied|RayActor|ActorUnavailable|WorkerCrashed|NodeDied|OwnerDied|RayChannel|LocalRayletDied)Error"
        r"|A worker died or was killed|Ray subprocesses exited unexpectedly"
    ),
    Aftermath.WORKER_DEAD: (
        rf"{failures.WORKER_IS_DEAD}|^RuntimeError: cancelled"
        r"|^ChildProcessError: worker died|^BrokenProcessPool|^ChildFailedError"
    ),
    Aftermath.PEER_GONE: (
        r"Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|^BrokenPipeError|^EOFError:? ?$"
        r"|remote process exited|ncclRemoteError|[Ff]ailed to recv, got 0 bytes|Connection was likely closed"
        r"|TCPStore server has shut down|NCCL communicator was aborted|gloo.{0,200}(?:Read|Write) error"
    ),
    Aftermath.STOPPED: (
        r"^(?:KeyboardInterrupt|SystemExit|GeneratorExit|CancelledError|ContextTerminated)\b"
        r"|Event loop is closed|cannot schedule new futures after|Socket operation on non-socket"
    ),
    Aftermath.UNREACHABLE: (
        r"Connection refused|Connect call failed|Cannot connect to host|All connection attempts failed"
        r"|^(?:APIConnection|ServerDisconnected|RemoteProtocol|ClientPayload|ChunkedEncoding|TransferEncoding)Error"
        r"|Remote end closed connection|Max retries exceeded|Response ended prematurely"
        r"|^(?:Read|Connect)(?:Error|Timeout)|^APITimeoutError"
        r"|Failed to connect to \S+ port|^ConnectionRefusedError"
        r"|^InternalServerError|50[023] Server Error|Server error '50[023]"
    ),
}
_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _SIGNS.items()}
_ANY_SIGN = re.compile(
    r"died|dead|exited|refused|Failed to connect|encountered an issue|initialization failed"
)
_CLEANING_UP = {"shutdown", "_shutdown", "__del__", "_exitfunc", "_run_finalizers", names.CLEAN_UP}
_FETCHES_FILES = re.compile(r"huggingface_hub|transformers|modelscope")
_INSIDE_ENGINE = re.compile(
    r"vllm[/\\](?:(?:v1|engine|worker|executor|distributed|model_executor)[/\\]|entrypoints\S{1,20}api_server)"
)


def aftermath_of(raised: Raised, files: str) -> Aftermath | None:
    """Return what kind of aftermath `raised` is, if any. `files` are those of every frame in its chain."""
    headline = f"{raised.name}: " + raised.message.strip().partition("\n")[0]
    for kind, pattern in _PATTERNS.items():
        if not pattern.search(headline):
            continue
        # A connection that the engine itself needs, to a model hub or a cache, can be what kills it.
        if kind in (Aftermath.PEER_GONE, Aftermath.UNREACHABLE) and _FETCHES_FILES.search(files):
            if not re.search("gloo|NCCL|nccl|TCPStore", headline):
                continue
        elif kind is Aftermath.UNREACHABLE and _INSIDE_ENGINE.search(files):
            continue
        return kind
    if any(frame.function in _CLEANING_UP for frame in raised.frames):
        return Aftermath.STOPPED
    return None


def aftermath_in(text: str) -> Aftermath | None:
    """Return what kind of aftermath a plain log line reports, if any."""
    if not _ANY_SIGN.search(text):
        return None
    kinds = (Aftermath.RAY_ACTOR_DEAD, Aftermath.ENGINE_DEAD, Aftermath.WORKER_DEAD, Aftermath.UNREACHABLE)
    return next((kind for kind in kinds if _PATTERNS[kind].search(text, 0, 1000)), None)
