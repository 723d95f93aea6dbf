"""Processes that begin or end between two looks of the supervisor, which is held still to make it so."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from pytest_vllm_repro.clusters.cluster import NoCluster
from pytest_vllm_repro.engine.death import DeathWatch
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.process.tree import ProcessTree
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.verdict.faults import FaultKind
from tests.hardware.helpers import eventually

# The root has a vital title, which its forks inherit, and never reaps them.
ROOT = """
import ctypes, os, sys, time
def name_self(name):
    ctypes.CDLL(None).prctl(15, name.encode())
def wait_for(file):
    while not os.path.exists(file):
        time.sleep(0.01)
name_self("VLLM::APIServer")
wait_for("go")
if os.fork() == 0:
    {child}
time.sleep(600)
"""
NAMES_ITSELF = "import ctypes, os; ctypes.CDLL(None).prctl(15, b{!r}); os.kill(os.getpid(), 9)"


@pytest.fixture
def start(gpu_host, take, tmp_path):
    gpu_host("H100")

    def start(child):
        (tmp_path / "root.py").write_text(ROOT.format(child=child))
        argv = ["bash", "-c", 'exec -a VLLM::APIServer "$0" -S root.py', os.path.realpath(sys.executable)]
        env, log = {**os.environ, "PYTHONHOME": sys.base_prefix}, tmp_path / "log"
        tree = ProcessTree(argv, env=env, log=log, lease=take(), scratch=None, cwd=tmp_path)
        running = SimpleNamespace(tree=tree, log=log, command=SimpleNamespace(name="engine-1"))
        return tree, DeathWatch(VllmServe(Launch("model")).signs, running, NoCluster())

    return start


def end_unseen(tree, signal_file):
    root = psutil.Process(tree.pid)
    supervisor, reported = root.parent(), len(tree.exits())
    supervisor.suspend()
    try:
        eventually(lambda: supervisor.status() == psutil.STATUS_STOPPED)
        signal_file.touch()
        eventually(lambda: [child for child in root.children() if child.status() == psutil.STATUS_ZOMBIE])
    finally:
        supervisor.resume()
    eventually(lambda: len(tree.exits()) > reported)


@pytest.mark.parametrize("title", ["VLLM::EngineCore", "VLLM::DPCoordinator", "VLLM::VllmWorker"])
def test_a_vital_process_that_was_never_seen_alive_is_a_death(start, tmp_path, title):
    tree, watch = start(f"os.execv('/proc/self/exe', ['python', '-Sc', {NAMES_ITSELF.format(title)!r}])")
    end_unseen(tree, tmp_path / "go")
    assert watch.is_dead()
    fault = watch.diagnose("serving")
    assert fault.kind == FaultKind.INTERFERENCE
    assert fault.summary.startswith(f"{title[:15]} (pid {tree.exits()[0].pid}) got SIGKILL")


def test_a_fork_that_was_never_seen_alive_is_no_death(start, tmp_path):
    tree, watch = start("os._exit(1)")
    end_unseen(tree, tmp_path / "go")
    assert tree.exits()[0].name == "VLLM::APIServer"
    assert not watch.is_dead()


def test_a_helper_that_was_last_seen_before_its_exec_is_no_death(start, tmp_path):
    # A fork from a thread has that thread's short name, which can be the helper's own.
    tree, watch = start("name_self('false'); wait_for('exec'); os.execvp('false', ['false'])")
    (tmp_path / "go").touch()
    eventually(lambda: [process for process in tree.processes() if process.name() == "false"])
    end_unseen(tree, tmp_path / "exec")
    assert tree.exits()[0].code == 1
    assert not watch.is_dead()
