"""Replays launches from real cards on simulated ones, and prints the simulator's error for each.

    python -m benchmarks.accuracy [--stored] [NAME...]

Each replay is stored in the package, where `qualify` reads its margin of error. `--stored` only prints those.
"""

import argparse
import shlex
import tempfile
import tomllib
from pathlib import Path

import msgspec
from filelock import FileLock

from benchmarks.full_size import start
from pytest_vllm_repro import models
from pytest_vllm_repro.logs.capacity import read_capacity
from pytest_vllm_repro.simulator.accuracy import (
    REPLAYS_FILE,
    Figures,
    Replay,
    error_of,
    read_replays,
)

FOLDER = Path(__file__).with_name("real_cards")
LAUNCHES = tomllib.loads((FOLDER / "launches.toml").read_text())
MODELS = tomllib.loads((FOLDER / "models.toml").read_text())


def replay(launch, results):
    """Start the launch with its compile cache as it was on the real card, which is cold unless known."""
    model = models.full_size(MODELS[launch["model"]], **launch.get("config", {}))
    cache = launch.get("compile_cache")
    with tempfile.TemporaryDirectory() as empty:
        flags, env = shlex.split(launch["flags"]), {"VLLM_CACHE_ROOT": empty} if cache != "warm" else {}
        for _ in range(2):
            run = start(launch["release"], launch["cards"], model, flags, results, env, warm=True)
            printed = read_capacity(run.log)
            if cache != "warm" or printed.compile_cache != "cold":
                break
    error = launch["outcome"] if launch["outcome"] in run.reason else f"{run.verdict}: {run.reason}"
    outcome = "serves" if run.verdict == "clean" else printed.out_of_memory or error
    simulated = msgspec.convert({**vars(printed), "outcome": outcome}, Figures)
    return Replay(msgspec.convert(launch, Figures), simulated)


def store(name, replayed):
    with FileLock(Path(tempfile.gettempdir(), "vllm-repro-replays.lock")):
        replays = read_replays() | {name: replayed}
        current = {name: replays[name] for name in LAUNCHES if name in replays}
        REPLAYS_FILE.write_bytes(msgspec.json.format(msgspec.json.encode(current)) + b"\n")


def table(replays):
    def percent(error):
        return "" if error is None else f"{error:+.1%}"

    def beside(replay, field):
        real, simulated = getattr(replay.real, field), getattr(replay.simulated, field)
        return "" if real is None else f"{real}" if real == simulated else f"{real}; simulated: {simulated}"

    rows = ["| Launch | Weights | KV cache | Graphs, GiB | Attention | Outcome |", "|---" * 6 + "|"]
    for name, replay in replays.items():
        cells = [f"`{name}`" + "*" * LAUNCHES[name].get("fitted", False)]
        cells += [percent(replay.weights_error), percent(replay.kv_error)]
        cells += [beside(replay, field) for field in ("graph_gib", "attention_backend", "outcome")]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def summary(replays):
    error = error_of(replays.values())
    return (
        f"{error.launches} launches, weights are within {error.weights:.1%}, and the "
        f"KV cache is within {error.kv_mean:.1%} on average and {error.kv_worst:.1%} at worst"
    )


def report(replays):
    unfitted = {name: replay for name, replay in replays.items() if not LAUNCHES[name].get("fitted")}
    waiting = ", ".join(f"`{name}`" for name in LAUNCHES if name not in replays)
    left_out = f"\n\nNot replayed: {waiting}." if waiting else ""
    return (
        f"Over all {summary(replays)}.\n"
        "Those with a star gave the cards their constants.\n"
        f"Over the other {summary(unfitted)}.\n\n"
        f"{table(replays)}{left_out}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a launch of real_cards/launches.toml")
    parser.add_argument("--stored", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(LAUNCHES):
        parser.error(f"there is no launch {', '.join(unknown)}; name one of {', '.join(LAUNCHES)}")
    for name in [] if options.stored else options.names or LAUNCHES:
        store(name, replay(LAUNCHES[name], Path("vllm-results", "accuracy", name)))
    print(report(read_replays()))
