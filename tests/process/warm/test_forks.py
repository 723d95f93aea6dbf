"""A forked engine must pass for one that was just started."""

import os
import signal
import time

import psutil
import pytest

from pytest_vllm_repro.guest import procfs
from pytest_vllm_repro.guest.journal import TOKEN_VARIABLE
from pytest_vllm_repro.process.warm.fork_servers import cold_children
from tests.process.warm.conftest import answers, eventually, finished

WHO = "tell([vllm.IMPORTED_BY, os.getpid(), vllm.SETTING, os.environ.get('VLLM_LATER')])"


def test_engines_share_the_imports_and_nothing_else(ask):
    code = """
        import random, tempfile
        vllm.state.append(1)
        own = [os.getpid(), os.getsid(0), tempfile.gettempdir(), random.random()]
        tell([vllm.IMPORTED_BY, vllm.state, *own])
    """
    on_import = "import random, tempfile; tempfile.gettempdir()"
    [first], [second] = ask(code, ON_IMPORT=on_import), ask(code, ON_IMPORT=on_import)
    assert first[:2] == second[:2] == [first[0], [1]]
    assert all(one != other for one, other in zip(first[2:], second[2:], strict=True))


def test_a_setting_read_at_import_gets_another_parent_and_a_later_one_does_not(ask):
    [plain], [later], [early] = (
        ask(WHO),
        ask(WHO, VLLM_LATER="x", CUDA_LAUNCH_BLOCKING="1"),
        ask(WHO, VLLM_AT_IMPORT="y"),
    )
    assert (later[0], later[2:]) == (plain[0], [None, "x"])
    assert early[0] != plain[0]
    assert early[2:] == ["y", None]
    assert ask(WHO)[0][0] == plain[0]


def test_copying_the_environment_at_import_is_not_reading_a_setting(ask):
    scans = "dict(os.environ), list(os.environ.items())"
    [one], [other] = (ask(WHO, ON_IMPORT=scans, VLLM_LATER=value) for value in "ab")
    assert (one[0], one[3], other[3]) == (other[0], "a", "b")


def test_a_variable_that_native_code_might_read_gets_another_parent_and_the_oldest_goes(ask, launcher):
    parents = [ask(WHO, MALLOC_ARENA_MAX=str(count))[0][0] for count in range(1, 6)]
    assert len(set(parents)) == 5
    eventually(lambda: not psutil.pid_exists(parents[0]))
    assert len(launcher.fork_servers.pool.servers()) == 4


@pytest.mark.parametrize(
    "code",
    [
        "import atexit; atexit.register(print, 'bye'); raise KeyError('layer')",
        "import threading; threading.Timer(0.1, print, ['late']).start(); sys.exit(7)",
        "import signal; os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
        "print(sys.argv[0], sys.path, 'guest' in sys.modules, __name__)",
        "print(sorted(set(os.environ) - {'LC_CTYPE'}), os.getcwd(), repr(sys.stdin.read()))",
    ],
)
def test_output_and_exit_status_are_those_of_a_cold_start(code, start, launcher):
    def run():
        running = start(code, ON_IMPORT="print('imported')", PYTHONSAFEPATH="1")
        status = finished(running)
        lines = [line for line in running.log.read_text().splitlines() if "_run_module_as_main(" not in line]
        return running.is_warm, status, [line for line in lines if '"<string>"' not in line]

    warm = run()
    launcher.fork_servers = None
    cold = run()
    assert (warm[0], cold[0]) == (True, False)
    assert warm[1:] == cold[1:]


def test_spawned_children_are_real_children_without_the_servers_state(ask):
    answered = ask("""
        vllm.state.append("the server's")
        held = open(os.__file__)
        os.environ["FOR_CHILD"] = "yes"
        report = '''
        files = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
        has_file = os.path.realpath(os.__file__) in files
        tell([vllm.IMPORTED_BY, os.getppid(), vllm.state, has_file, os.environ["FOR_CHILD"], vllm.TUNING])
        '''
        for code in (report + "sys.exit(5)", f"spawn({report!r}).join()"):
            child = spawn(code)
            child.join()
            tell([vllm.IMPORTED_BY, os.getpid(), child.pid, child.exitcode])
    """)
    child, (parent, server, _, status), grandchild, (_, _, between, _) = answered
    assert child == [parent, server, [], False, "yes", "1"]
    assert grandchild == [parent, between, [], False, "yes", "1"]
    assert status == 5


def test_a_child_is_not_forked_if_the_imports_added_a_folder_of_libraries(ask, tmp_path):
    code = "spawn('tell(vllm.IMPORTED_BY == os.getpid())').join()"
    for folder, is_executed_afresh in ((tmp_path / "absent", False), (tmp_path, True)):
        adds = f"os.environ['LD_LIBRARY_PATH'] = {str(folder)!r}"
        assert ask(code, ON_IMPORT=adds) == [is_executed_afresh]


def test_a_killed_child_is_noticed_by_its_parent_and_by_the_supervisor(start):
    running = start("""
        from multiprocessing.connection import wait
        child = spawn("tell(os.getpid()); time.sleep(600)")
        wait([child.sentinel])
        child.join()
        tell(child.exitcode)
    """)
    [child] = eventually(lambda: answers(running))
    eventually(lambda: child in [process.pid for process in running.tree.processes()])
    assert "--multiprocessing-fork" in psutil.Process(child).cmdline()
    assert procfs.variable(child, TOKEN_VARIABLE).startswith(running.tree._lease.folder.name)
    os.kill(child, signal.SIGKILL)
    assert finished(running) == 0
    assert answers(running) == [child, -signal.SIGKILL]
    eventually(lambda: child in [end.pid for end in running.tree.exits()])


@pytest.mark.parametrize("name", ["VLLM_AT_IMPORT", "OMP_PROC_BIND", "TORCHINDUCTOR_TUNING"])
def test_a_child_that_needs_another_setting_at_import_starts_cold_and_says_why(name, start):
    running = start(f"os.environ[{name!r}] = 'true'; spawn({WHO!r}).join()")
    finished(running)
    [[imported_by, child, *_]] = answers(running)
    assert imported_by == child
    [note] = cold_children(running.log)
    assert note.startswith(f"a child process starts cold: it needs {name}")


def test_the_model_inspector_is_forked_too(ask):
    [[parent, output, status]] = ask("""
        import subprocess
        command = [sys.executable, "-m", "vllm.model_executor.models.registry"]
        done = subprocess.run(command, input=b"asked", capture_output=True)
        tell([vllm.IMPORTED_BY, done.stdout.decode(), done.returncode])
    """)
    assert (output, status) == (f"asked {parent}\n", 3)


CUDA = "import sys, types; sys.modules['torch.cuda'] = types.SimpleNamespace(is_initialized=lambda: True)"
THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[60], daemon=True).start()"
ONLY_WARM = "import sys\nif sys.argv[0] == '-c': "


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"ON_IMPORT": CUDA}, "initialised CUDA"),
        ({"ON_IMPORT": THREAD}, "started a thread"),
        ({"ON_IMPORT": ONLY_WARM + "import missing_library"}, "No module named 'missing_library'"),
        ({"ON_IMPORT": ONLY_WARM + "os._exit(1)"}, "ended while it imported"),
    ],
)
def test_where_a_fork_would_not_be_faithful_the_engine_starts_cold_and_says_why(env, why, start, launcher):
    running = start(WHO, **env)
    finished(running)
    [[imported_by, engine, *_]] = answers(running)
    assert imported_by == engine
    assert not running.is_warm
    [note] = launcher.notes
    assert note.startswith("started cold: ")
    assert why in note


def test_a_pool_that_others_can_write_to_is_not_used(start, launcher):
    folder = launcher.fork_servers.pool.folder
    folder.mkdir()
    folder.chmod(0o777)
    assert not start(WHO).is_warm
    folder.rmdir()


def test_an_engine_outlives_its_parent_and_the_next_gets_a_new_one(start, ask):
    running = start(WHO + "; time.sleep(600)")
    [[parent, engine, *_]] = eventually(lambda: answers(running))
    os.kill(parent, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(parent))
    [[other, second, *_]] = ask(WHO)
    assert other not in (parent, second)
    time.sleep(0.1)
    assert not running.tree.supervisor_lost
    assert not running.tree.exits()
    running.tree.stop()
    assert not psutil.pid_exists(engine)
