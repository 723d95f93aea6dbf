"""Offline scripts, in a case and on their own, on the stand-in engine."""

import json

import pytest

from pytest_vllm_repro.plugin.digest import source_digest
from pytest_vllm_repro.scenario.script_file import is_script, read_script
from pytest_vllm_repro.support.errors import BadInput
from tests.standin import COMMAND, replay

OLD, NEW = "0.19.0+cpu", "0.25.1+cpu"
IMPORTS = "import os, sys\nfrom vllm.offline import LLM\n"
SCRIPTS = {
    "unguarded": "N = 1\ndef call(): print('in a worker', N)\nLLM(call).generate('x')\nprint(sys.argv[1:])",
    "guarded": "N = int('1')\ndef call(): print(N)\nif __name__ == '__main__': LLM(call).generate('x')",
    "slow": "LLM().generate('slow:3')",
    "crash": "LLM().generate('crash-below:0.21')",
    "swallowed": "try: LLM().generate('crash-below:0.21')\nexcept Exception: pass",
    "raises": "LLM().generate('x')\nassert False, 'mine'",
    "exits": "LLM().generate('x')\nsys.exit(3)",
    "segfault": "os.kill(os.getpid(), 11)",
    "hang": "LLM().generate('hang')",
    "exits_slowly": "import atexit, time\natexit.register(time.sleep, 3)",
    "killed": "os.kill(os.getpid(), 9)",
    "reads": "try: input()\nexcept EOFError: pass",
    "arguments": "import argparse\np = argparse.ArgumentParser()\np.add_argument('model')\np.parse_args()",
    "lacks": "import no_such_package",
}


def test_each_ending_gets_its_verdict(run_cases, pytester, standin):
    pytester.makepyfile(**{name: IMPORTS + source for name, source in SCRIPTS.items()})
    pytester.makepyfile(unused="print('vllm')")
    others = [*list(SCRIPTS)[1:], "unused", "missing"]
    ran = run_cases(
        f"""
        pytestmark = pytest.mark.bug(BUG, affects="<0.1")

        def test_output(vllm_script):
            output = vllm_script("unguarded.py", MODEL, 7).stdout
            assert "in a worker 1" in output and f"/{{MODEL.name}}', '7']" in output

        @pytest.mark.parametrize("name", {others})
        def test(vllm_script, name):
            vllm_script(f"{{name}}.py")
        """,
        "--vllm-hang-timeout=2",
    )
    assert ran["test_output"]["verdict"] == "clean", ran.output
    found = {name: (ran[f"test[{name}]"]["verdict"], ran[f"test[{name}]"]["reason"] or "") for name in others}
    expected = {
        "guarded": ("clean", ""),
        "slow": ("clean", ""),
        "crash": ("reproduced", "crash.py died: KeyError"),
        "swallowed": ("reproduced", "KeyError"),
        "raises": ("failed", "AssertionError: mine"),
        "exits": ("failed", "SystemExit: 3"),
        "segfault": ("failed", "SIGSEGV"),
        "hang": ("failed", "no token for 2 s"),
        "exits_slowly": ("clean", ""),
        "killed": ("blocked", "something outside"),
        "reads": ("blocked", "waits for input"),
        "arguments": ("blocked", "refused its arguments"),
        "lacks": ("blocked", "needs_packages"),
        "unused": ("blocked", "before it imported vLLM"),
        "missing": ("blocked", "cannot read missing.py"),
    }
    for name, (verdict, words) in expected.items():
        assert (found[name][0], words in found[name][1]) == (verdict, True), (name, found[name])
    statuses = {
        ("crash", OLD): 1,
        ("crash", NEW): 0,
        ("swallowed", OLD): 1,
        ("hang", OLD): 1,
        ("reads", OLD): 2,
    }
    for (name, version), status in statuses.items():
        replayed = replay(ran.evidence(f"test[{name}]"), standin(version))
        assert replayed.returncode == status, (name, replayed.stdout, replayed.stderr)


def test_a_script_that_never_exits_is_a_hang(run_cases, pytester):
    pytester.makepyfile(stays=IMPORTS + "import atexit, time\natexit.register(time.sleep, 100)")
    ran = run_cases(
        "def test(vllm_script): vllm_script('stays.py')", "--vllm-hang-timeout=1", "--vllm-start-timeout=8"
    )
    assert (ran["test"]["verdict"], "8 s after its code" in ran["test"]["reason"]) == ("failed", True)


def test_a_bare_script_is_run_drafted_and_bisected(pytester, standin, own_host):
    pytester.makeconftest("raise SystemExit('the surrounding project is none of its business')")
    pytester.makepyfile(bug=IMPORTS + SCRIPTS["crash"])
    old, new = standin(OLD), standin(NEW)
    result = pytester.run(*COMMAND, "run", "bug.py", f"--vllm={old}", "--new-case", "cases/test_new.py")
    assert result.ret == 1
    result = pytester.run(*COMMAND, "bisect", "bug.py", old, new, "--confidence=0.5", "--vllm-cold")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*KeyError*"])
    (pytester.path / "conftest.py").unlink()
    result = pytester.run(*COMMAND, "run", "cases/test_new.py", f"--vllm={old}", f"--vllm={new}", "--json")
    assert [record["verdict"] for record in json.loads(result.stdout.str())] == ["reproduced", "clean"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"```python\nimport vllm\n```", "does not parse at line 1"),
        ("import vllm".encode("utf-16"), "save it as UTF-8"),
        (b"import vllm\nawait main()", "does not parse at line 2"),
        (b"# for vllm\nimport openai", "never uses vLLM"),
        (b"", "never uses vLLM"),
        (b"import vllm\ndef main(): pass", "nothing would run"),
    ],
)
def test_a_file_that_can_show_nothing_is_refused(tmp_path, content, words):
    (tmp_path / "bug.py").write_bytes(content)
    assert is_script(tmp_path / "bug.py")
    with pytest.raises(BadInput, match=words):
        read_script(tmp_path / "bug.py")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from vllm import LLM\nLLM()", True),
        ("import vllm\ndef test_it(): pass\nif __name__ == '__main__': test_it()", True),
        ("import vllm\ndef test_it(): pass", False),
        ("def test_it(vllm_serve): pass", False),
        ("from other_tests import *", False),
    ],
)
def test_tests_are_not_taken_for_scripts(tmp_path, source, expected):
    (tmp_path / "test_it.py").write_text(source)
    assert is_script(tmp_path / "test_it.py") is expected


def test_what_the_text_of_a_script_tells(tmp_path):
    (tmp_path / "helper.py").write_text("import os\nos.environ['VLLM_USE_V1'] = '0'")
    source = (
        "\ufeffimport helper\r\nimport vllm\r\nvllm.LLM(tensor_parallel_size=2, pipeline_parallel_size=2)"
    )
    (tmp_path / "bug.py").write_bytes(source.encode())
    script = read_script(tmp_path / "bug.py")
    assert (script.devices, script.helpers) == (4, (tmp_path / "helper.py",))
    assert "variables" in script.why_not_warm


def test_editing_its_script_outdates_a_case(tmp_path):
    digests = set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        (folder / "bug.py").write_text(f"import vllm\nvllm.LLM({folder.name!r})")
        (folder / "test_it.py").write_text("def test_it(vllm_script): vllm_script('bug.py')")
        digests.add(source_digest(folder / "test_it.py", "test_it", ["vllm_script"]))
    assert len(digests) == 2


def test_a_build_whose_tokens_cannot_be_counted_is_named(run_cases, pytester, standin):
    [file] = standin(f"{OLD}.renamed").glob("lib/*/site-packages/vllm/v1/engine/output_processor.py")
    file.write_text(file.read_text().replace("abort_requests", "cancel_requests"))
    pytester.makepyfile(script=f"{IMPORTS}LLM().generate('x')")
    ran = run_cases("def test_it(vllm_script): vllm_script('script.py')", builds=[f"{OLD}.renamed"])
    assert ran["test_it"]["verdict"] == "blocked"
    assert "OutputProcessor.abort_requests" in ran["test_it"]["reason"]
