"""The half of kernel_tests.py that runs on the simulated card: it draws the sample and runs it.

One process collects the tests. A fork of it runs them, and is replaced after any test that does not pass.
"""

import collections
import contextlib
import gc
import json
import multiprocessing
import os
import random
import resource
import sys
import time
from pathlib import Path

import psutil
import pytest
from _pytest.runner import runtestprotocol

MOST_SKIPS = 30
MOST_BYTES = 10 << 30
# A test that waits for something uses no CPU time, so the clock ends it.
CLOCK_PER_CPU_SECOND = 10
STATE = os.environ["SIMULATED_CARD_STATE"]
REPORT = Path(STATE, "report")


def reported():
    return REPORT.read_text().splitlines() if REPORT.exists() else []


class Worker:
    def __init__(self, tests):
        self.pipe, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            try:
                self.serve(theirs, tests)
            finally:
                os._exit(1)
        theirs.close()
        self.process = psutil.Process(pid)

    def serve(self, pipe, tests):
        import torch

        self.pipe.close()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.environ["SIMULATED_CARD_STATE"] = STATE
        torch.cuda._is_in_bad_fork = lambda: False
        gc.unfreeze = lambda: None  # vLLM would search all collected tests for garbage after each one.
        while True:
            reports = runtestprotocol(tests[pipe.recv()], log=False)
            torch.set_default_device(None)
            torch.set_default_dtype(torch.float32)
            report = next((report for report in reports if not report.passed), reports[0])
            if report.failed:
                print(report.nodeid, report.longreprtext[-2000:], sep="\n", file=sys.stderr, flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            why = (
                f"{crash.message[:300]} ({Path(crash.path).name}:{crash.lineno})"
                if crash
                else report.longreprtext
            )
            pipe.send((report.outcome, why))

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def used(self):
        """Its CPU seconds and its bytes, with those of the compilers that it starts."""
        seconds = size = 0
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                seconds, size = seconds + sum(process.cpu_times()[:4]), size + process.memory_info().rss
        return seconds, size

    def run(self, name, limit):
        before, deadline = self.used()[0], time.monotonic() + limit * CLOCK_PER_CPU_SECOND
        self.pipe.send(name)
        while not self.pipe.poll(0.25):
            seconds, size = self.used()
            if seconds - before > limit or time.monotonic() > deadline or size > MOST_BYTES:
                return "too large", "memory" if size > MOST_BYTES else "time", seconds - before
        try:
            return *self.pipe.recv(), self.used()[0] - before
        except EOFError:
            return "crashed", "the process ended", 0

    def end(self):
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Sample:
    def __init__(self, outcomes, seed, count, limit):
        self.outcomes, self.seed, self.count, self.limit = outcomes, seed, count, limit
        self.lots, self.tests, self.broken, self.worker = {}, {}, {}, None

    @pytest.hookimpl(wrapper=True)
    def pytest_generate_tests(self, metafunc):
        """Each test draws a lot. Only those with the lowest are built, since some files have 100,000."""
        yield
        draw = random.Random(f"{self.seed} {metafunc.definition.nodeid}")
        lots = sorted((draw.random(), place) for place in range(len(metafunc._calls)))[
            : MOST_SKIPS + self.count
        ]
        metafunc._calls = [metafunc._calls[place] for _, place in lots]
        self.lots.update({id(call): lot for call, (lot, _) in zip(metafunc._calls, lots, strict=True)})

    def lot_of(self, test):
        if hasattr(test, "callspec"):
            return self.lots[id(test.callspec)]
        return random.Random(f"{self.seed} {test.nodeid}").random()

    def pytest_collectreport(self, report):
        if report.failed:
            why = report.longreprtext.strip().splitlines()[-1]
            if "ImportError" in why or "No module named" in why:
                self.record(report.nodeid, "does not import", why)
            else:
                self.broken[report.nodeid] = why

    def record(self, name, kind, why, seconds=0):
        outcome = {"test": name, "kind": kind, "why": " ".join(why.split()), "seconds": round(seconds, 1)}
        with open(self.outcomes, "a") as file:
            print(json.dumps(outcome), file=file)
        return kind

    def run(self, name):
        if name in self.broken:
            return self.record(name, "not collected", self.broken[name])
        self.worker = self.worker or Worker(self.tests)
        earlier = len(reported())
        kind, why, seconds = self.worker.run(name, self.limit)
        for line in reversed(reported()[earlier:]):
            if line.startswith(("unrun\t", "gap\t")):
                kind, why = line.split("\t", 1)
        if kind not in ("passed", "skipped"):
            self.worker = self.worker.end()
        return self.record(name, kind, why, seconds)

    def outcomes_of(self, names):
        skips = 0
        for name in names:
            if self.run(name) != "skipped":
                yield name
            elif (skips := skips + 1) == MOST_SKIPS:
                return

    def by_file(self, session):
        files = collections.defaultdict(list, {name: [name] for name in self.broken})
        for test in sorted(session.items, key=self.lot_of):
            if not any(mark.args[:1] == (True,) for mark in test.iter_markers("skipif")):
                self.tests[test.nodeid] = test
                files[test.nodeid.partition("::")[0]].append(test.nodeid)
        return files

    def pytest_runtestloop(self, session):
        files = self.by_file(session)
        gc.freeze()
        order = random.Random(self.seed).sample(sorted(files), len(files))
        turns, done = collections.deque(self.outcomes_of(files[file]) for file in order), 0
        while turns and done < self.count:
            if next(turn := turns.popleft(), None):
                turns.append(turn)
                done += 1
        if self.worker:
            self.worker.end()
        return True


if __name__ == "__main__":
    # Without this variable the collecting process is a fork server, whose forks may still use the card.
    del os.environ["SIMULATED_CARD_STATE"]
    sys.path[0] = os.getcwd()
    # In a folder that is no package, tests import their neighbours by their bare names.
    folders = sorted({path.parent for path in Path("tests/kernels").rglob("test_*.py")})
    sys.path += [str(folder) for folder in folders if not (folder / "__init__.py").exists()]
    gc.set_threshold(200_000)
    sample = Sample(sys.argv[1], *map(int, sys.argv[2:5]))
    flags = [
        "-q",
        "--tb=native",
        "--import-mode=importlib",
        "--disable-warnings",
        "-s",
        "-p",
        "no:cacheprovider",
    ]
    pytest.main([*flags, "--rootdir=.", *sys.argv[5:]], [sample])
