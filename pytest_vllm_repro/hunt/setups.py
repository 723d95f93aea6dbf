"""The options that a hunt starts engines with. The build's own parser supplies them."""

import itertools
import json
import random
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hunt.subjects import plain
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import GUEST_DIR, cache_dir, replace_file
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.questions import ask

Flags = dict[str, Any]

# Whatever an option names, nothing is fetched.
OFFLINE = {"HF_HUB_OFFLINE": "1"}
_OPTIONS_AT_ONCE = 5
_QUESTION = GUEST_DIR / "preflight" / "vllm_repro_options.py"


def accepted_options(build: Build, hardware: str, lease: Callable[[], TrialEngines]) -> list[Flags]:
    """Return each option with a value that passes the build's checks. A build is asked once."""
    cached = cache_dir() / "options" / digest(build.id, hardware, _QUESTION.read_text(encoding="utf-8"))
    with suppress(OSError, ValueError):
        return list(json.loads(cached.read_bytes()))
    engines = lease()
    engines.launcher.progress(f"{build.spec.label}: asking which options it accepts")
    command, _ = engines.command(VllmServe(Launch(plain(), env=OFFLINE)), "options", None, ())
    try:
        options: list[Flags] = ask(engines, command, "options")
    except Blocked as error:
        engines.launcher.progress(f"No options are drawn, since {error}")
        return []
    with suppress(OSError):
        replace_file(cached, json.dumps(options).encode())
    return options


def combinations(options: list[Flags], key: str) -> list[Flags]:
    """Every option once, a few together. The flags take turns, so one with many values holds up no other."""
    chance, by_flag = random.Random(key), defaultdict(list)
    for option in chance.sample(options, len(options)):
        by_flag[next(iter(option))].append(option)
    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_flag.values())))
    setups: list[Flags] = []
    # A flag that takes a whole config turns on a feature, which is where start-up bugs gather.
    for option in sorted(in_turns, key=lambda option: not isinstance(next(iter(option.values())), dict)):
        room = (
            earlier
            for earlier in setups
            if len(earlier) < _OPTIONS_AT_ONCE and earlier.keys().isdisjoint(option)
        )
        if (setup := next(room, None)) is None:
            setups.append(setup := {})
        setup |= option
    return setups
