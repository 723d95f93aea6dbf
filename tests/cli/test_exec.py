import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.driver_standins import GpuHost
from tests.standin import COMMAND

pytestmark = pytest.mark.usefixtures("own_host")
LINGERS = "setsid sleep 300 </dev/null >/dev/null 2>&1 & echo $! $TMPDIR"
WITHOUT_SIMULATOR = """
from pytest_vllm_repro.cli.main import main
from pytest_vllm_repro.trial.pools import host
host.simulator_env = lambda build, progress: {}
main()
"""


def is_gone(pid, folder):
    return not psutil.pid_exists(int(pid)) and not Path(folder).exists()


def test_it_has_the_builds_python_the_callers_settings_and_its_own_streams_and_status(standin):
    code = "import os, sys, vllm; print(sys.prefix, os.environ['VLLM_X'], input(), sys.argv[1]); sys.exit(7)"
    done = subprocess.run(
        [*COMMAND, "exec", f"--vllm={standin()}", "--", "python", "-c", code, "--with"],
        env=os.environ | {"VLLM_X": "set"},
        input="typed",
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (7, f"{standin()} set typed --with\n"), done.stderr


@pytest.mark.parametrize(("ending", "status"), [(None, 0), (signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_nothing_is_left_however_it_ends(standin, ending, status):
    script = f"{LINGERS}; exec sleep {300 if ending else 0}"
    words = [*COMMAND, "exec", f"--vllm={standin()}", "sh", "-c", script]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        left = process.stdout.readline().split()
        if ending:
            process.send_signal(ending)
    deadline = time.monotonic() + (60 if ending == signal.SIGKILL else 0)
    while not is_gone(*left) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (process.returncode, is_gone(*left)) == (status, True)


def test_it_has_the_terminal_and_may_outlive_ctrl_c(standin):
    code = "import time\ntry: print('up', flush=True); time.sleep(60)\n"
    code += "except KeyboardInterrupt: print('ask', flush=True); exit(len(open('/dev/tty').readline()))"
    ours, theirs = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *COMMAND, "exec", f"--vllm={standin()}", "python", "-c", code]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        for awaited, typed in ((b"up\r", b"\x03"), (b"ask\r", b"four\n")):
            while awaited not in shown:
                shown += os.read(ours, 4096)
            os.write(ours, typed)
    os.close(ours)
    assert process.returncode == 5


@pytest.mark.parametrize(
    ("line", "options", "status", "setting"),
    [
        ("unrun\tgelu", [], 1, "error"),
        ("unrun\tgelu", ["--allow-unrun"], 0, "allow"),
        ("gap\tgelu", [], 1, "error"),
    ],
)
def test_what_a_simulated_card_did_not_do_is_said(standin, line, options, status, setting):
    script = f'echo "{line}" >$SIMULATED_CARD_STATE/report; echo $SIMULATED_CARD_UNRUN $CUDA_VISIBLE_DEVICES'
    words = ["exec", f"--vllm={standin('0.19.0')}", "--vllm-simulate=2xl4", *options, "sh", "-c", script]
    done = subprocess.run([sys.executable, "-c", WITHOUT_SIMULATOR, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, f"{setting} 0,1\n"), done.stderr
    assert "gelu" in done.stderr


def test_a_program_that_does_not_exist_is_bad_input(standin):
    done = subprocess.run([*COMMAND, "exec", f"--vllm={standin()}", "absent"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "absent is no program" in done.stderr


def test_a_driver_that_is_too_old_is_named_before_anything_starts(standin, tmp_path):
    build = standin("0.36.0+cu132")
    env = os.environ | GpuHost("RTX-PRO-6000", tmp_path).env
    words = [*COMMAND, "exec", f"--vllm={build}", "sh", "-c", "echo on GPU $CUDA_VISIBLE_DEVICES >&2"]
    said = subprocess.run(words, env=env, capture_output=True, text=True).stderr
    assert said.index("default attention does not load") < said.index("on GPU 0")
