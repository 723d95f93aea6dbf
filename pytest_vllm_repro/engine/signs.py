"""How a program shows that it is ready, alive, at work or dying. `repro.sh` reads the same signs."""

from __future__ import annotations

import io
import json
import re
import wave
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pytest_vllm_repro.engine import vllm_signs
from pytest_vllm_repro.engine.vllm_signs import Progress
from pytest_vllm_repro.facts import failures, names
from pytest_vllm_repro.guest.replay.player import OWN_MODEL, Reply, Step
from pytest_vllm_repro.guest.replay.rules import metric_samples
from pytest_vllm_repro.guest.script.vllm_repro_script import ENDED

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit

# Anchored to the logger's `file:line] ` or to a line's start, since logged prompts may quote anything.
_LAST_WORDS = re.compile(rf"(?:\d\] |\n){failures.LAST_WORDS}".encode())
_LAST_WORDS_OF_SCRIPT = re.compile(
    rf"(?:\d\] |\n)(?:{failures.LAST_WORDS_OF_CORE}|(?P<ended>{ENDED}))".encode()
)
# Two tokens, so that a decode step runs as well as the prefill.
COMPLETION = {"model": OWN_MODEL, "prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Signs:
    """The base of all programs' signs. The defaults are those of a program that shows nothing."""

    model: str
    """The name by which requests ask for its model."""
    health_path: str | None = None
    """The path that answers 200 once it is ready, or None for a program that takes no requests."""
    runs_to_an_end: ClassVar[bool] = False
    """Whether it is meant to exit. A server's exit is a death."""
    title: ClassVar[str] = "vLLM"
    first_step: ClassVar[str] = "importing vLLM"
    """What it is doing until its log shows another step of the start."""
    counters_advice: ClassVar[str] = ""
    """How to make its `/metrics` show progress."""
    last_words_are_cause: ClassVar[bool] = False
    """Whether their line is the root cause, where the log has no traceback."""

    @property
    def root(self) -> str:
        """What a message calls its first process."""
        return self.model

    @property
    def last_words(self) -> re.Pattern[bytes] | None:
        """What its log says when it is dying."""
        return None

    def is_vital(self, child: Exit) -> bool:
        """Return whether the end of this descendant is the program's death."""
        return False

    def probes(self) -> list[Step]:
        """Return the requests that ask for proof of life. After a 4xx reply the next one is tried."""
        return []

    def shows_life(self, reply: Reply) -> bool:
        return 200 <= (reply.status or 0) < 300

    def lacks(self, reply: Reply) -> str | None:
        """Return what to install, if that is why it refused a probe."""
        return None

    def read_progress(self, get: Callable[[str], str]) -> Progress | None:
        """Return how far its work has got, or None if it does not tell. `get` fetches one of its pages."""
        return None

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}


@dataclass(frozen=True)
class VllmSigns(Signs):
    root = "the API server"
    last_words = _LAST_WORDS
    counters_advice = f"remove any --disable-log-stats, so that it has {' and '.join(names.TOKEN_COUNTERS)}"

    def is_vital(self, child: Exit) -> bool:
        return vllm_signs.is_vital(child)

    def probes(self) -> list[Step]:
        """Return a completion, and then requests for models that do not generate text."""
        return [
            {"path": "/v1/completions", "body": COMPLETION},
            {"path": "/pooling", "body": {"model": OWN_MODEL, "input": "Hello"}},
            _transcription_of_silence(),
        ]

    def shows_life(self, reply: Reply) -> bool:
        try:
            answer = json.loads(reply.text)
            has_output = "text" in answer or answer.get("data") or answer["usage"]["completion_tokens"]
            return super().shows_life(reply) and bool(has_output)
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    def lacks(self, reply: Reply) -> str | None:
        # The probe's audio is valid. This is also what vLLM says when it has no library to read any.
        if reply.is_refusal and "unsupported audio file" in reply.text:
            return 'this build cannot read audio; mark the test with needs_packages("soundfile")'
        return None

    def read_progress(self, get: Callable[[str], str]) -> Progress | None:
        return vllm_signs.progress_in(get("/metrics"))


@dataclass(frozen=True)
class ScriptSigns(Signs):
    runs_to_an_end = True
    last_words = _LAST_WORDS_OF_SCRIPT

    def is_vital(self, child: Exit) -> bool:
        return vllm_signs.is_vital_to_script(child)


@dataclass(frozen=True)
class GivenSigns(Signs):
    """The signs that a test states for a program of its own."""

    probe: Mapping[str, Any] | None = None
    counters: Sequence[str] = ()
    fatal: str | None = None
    title, first_step, last_words_are_cause = "the program", "starting", True
    counters_advice = "name some that it exports in counters="

    @property
    def root(self) -> str:
        return self.title

    @property
    def last_words(self) -> re.Pattern[bytes] | None:
        return re.compile(self.fatal.encode(), re.MULTILINE) if self.fatal else None

    def probes(self) -> list[Step]:
        return [self.probe or {"path": "/v1/completions", "body": COMPLETION}]

    def read_progress(self, get: Callable[[str], str]) -> Progress | None:
        metrics = get("/metrics") if self.counters else ""
        samples = [value for name in self.counters for value in metric_samples(metrics, name)]
        return Progress(sum(samples)) if samples else None


def signs_from_json(data: dict[str, Any]) -> Signs:
    fields, kinds = dict(data), {kind.__name__: kind for kind in Signs.__subclasses__()}
    return kinds[fields.pop("kind")](**fields)


def _transcription_of_silence() -> Step:
    sound = io.BytesIO()
    with wave.open(sound, "wb") as audio:
        audio.setparams((1, 2, 16000, 0, "NONE", ""))
        audio.writeframes(bytes(6400))
    fields = {
        b'"language"': b"en",
        b'"max_completion_tokens"': b"2",
        b'"file"; filename="silence.wav"\r\nContent-Type: audio/x-wav': sound.getvalue(),
    }
    parts = (
        b"--part\r\nContent-Disposition: form-data; name=%b\r\n\r\n%b\r\n" % part for part in fields.items()
    )
    return {
        "path": "/v1/audio/transcriptions",
        "content": b"".join([*parts, b"--part--\r\n"]),
        "headers": {"content-type": "multipart/form-data; boundary=part"},
    }
