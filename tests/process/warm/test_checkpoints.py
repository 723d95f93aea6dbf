"""A checkout's imports are kept between runs, up to the file that is being edited and no further."""

import os
import shutil
from dataclasses import replace

import pytest

from pytest_vllm_repro.builds.build import Edit
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.fork_server import LOG
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.process.warm.checkpoints import lasting_pool
from pytest_vllm_repro.process.warm.fork_servers import ForkServers
from pytest_vllm_repro.process.warm.pool import ForkServerPool
from tests.process.warm.conftest import answers, eventually, finished

PRELOADED, IMPORTED_LATER = "vllm/entrypoints/llm.py", "vllm/late.py"
WHO = """
import vllm.entrypoints.llm as preloaded, vllm.late as late
tell({"start": vllm.IMPORTED_BY, "preloaded": preloaded.VALUE, "late": late.VALUE, "setting": vllm.SETTING})
"""


@pytest.fixture
def run(launcher, tmp_path_factory):
    """Each call is a run of its own, on a new copy of the package."""

    def run(values, in_progress, settled="wheel", **env):
        site = tmp_path_factory.mktemp("edit") / "site"
        shutil.copytree(launcher.build.vllm_site / "vllm", site / "vllm")
        for name in (PRELOADED, IMPORTED_LATER):
            (site / name).write_text(f"print('imported {name}'); VALUE = {values.get(name, 0)}")
        edit = Edit(launcher.build.id, "0.19.0", None, site, None, None, tuple(in_progress), settled)
        build = replace(launcher.build, id=site.parent.name, env={"PYTHONPATH": str(site)}, edit=edit)
        pool = ForkServerPool.create()
        own = Launcher(build, launcher.lease, fork_servers=ForkServers(pool, 60, print))
        running = own.start(own.command(build.id, VllmServe.module, [WHO], {**own.lease.env(), **env}))
        finished(running)
        running.tree.stop()
        pool.close()
        assert not pool.folder.exists()
        return {"log": running.log.read_text(), **next(iter(answers(running)), {})}

    yield run
    lasting_pool().close()


@pytest.mark.parametrize(("edited", "key"), [(PRELOADED, "preloaded"), (IMPORTED_LATER, "late")])
def test_the_next_run_keeps_the_earlier_imports_and_gets_the_new_edit(run, edited, key):
    first, second = run({edited: 1}, [edited]), run({edited: 2}, [edited])
    assert (first[key], second[key], second["start"]) == (1, 2, first["start"])
    assert second["log"].count(f"imported {PRELOADED}") == 1


def test_another_file_or_setting_ends_the_checkpoint(run):
    first = run({IMPORTED_LATER: 1}, [IMPORTED_LATER])
    both = run({IMPORTED_LATER: 1, PRELOADED: 5}, [IMPORTED_LATER, PRELOADED])
    committed = run({IMPORTED_LATER: 1, PRELOADED: 6}, [IMPORTED_LATER], settled="another commit")
    tuned = run({IMPORTED_LATER: 1, PRELOADED: 6}, [IMPORTED_LATER], "another commit", VLLM_AT_IMPORT="x")
    assert (both["preloaded"], committed["preloaded"], tuned["setting"]) == (5, 6, "x")
    assert len({each["start"] for each in (first, both, committed, tuned)}) == 4
    assert len(lasting_pool().servers()) == 1


def test_a_change_to_other_loaded_code_ends_the_checkpoint(run, tmp_path):
    plugin, starts = tmp_path / "own_plugin.py", []
    loads = f"import sys; sys.path.append({str(tmp_path)!r}); import own_plugin"
    plugin.touch()
    for changed_at in (1, 1, 2):
        os.utime(plugin, (changed_at, changed_at))
        starts.append(run({}, [PRELOADED], ON_IMPORT=loads)["start"])
    assert starts[0] == starts[1] != starts[2]


def test_an_edit_that_does_not_import_fails_as_it_would_cold_and_its_repair_is_warm(run):
    first, broken, repaired = (run({PRELOADED: value}, [PRELOADED]) for value in (1, "1 / 0", 3))
    assert "ZeroDivisionError" in broken["log"]
    assert (repaired["preloaded"], repaired["start"]) == (3, first["start"])


def test_nothing_is_kept_without_an_edit_or_once_it_has_been_idle(run):
    run({}, [])
    assert not lasting_pool().servers()
    run({}, [PRELOADED])
    [checkpoint] = lasting_pool().servers()
    os.utime(checkpoint / LOG, (0, 0))
    eventually(lambda: not lasting_pool().folder.exists())
