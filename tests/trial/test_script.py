"""`repro.sh`, from a copy of its folder, on an affected and on a fixed build."""

import os
import shutil
import subprocess

import pytest

from tests.standin import add_package, make_build, replay, with_httpx

HEADER = """
import httpx, math, threading
from pytest_vllm_repro import Garbage, Leak, Load, assert_memory_released, assert_no_garbage, assert_no_leak

def bug(symptom):
    return pytest.mark.bug(Bug(id="b", title="t", url="u", symptom=symptom))
"""
OLD, NEW = "0.19.0+cpu", "0.25.1+cpu"


@pytest.fixture
def script_of(run_cases, standin, tmp_path):
    def record(source, verdict="reproduced"):
        ran = run_cases(HEADER + source, "--vllm-hang-timeout=2")
        assert ran.verdicts == {"test_it": verdict}, ran.output
        folder = shutil.move(ran.evidence("test_it"), tmp_path / "a copy")

        def run(version=OLD, **env):
            env = {**os.environ, "PYTHON": f"{standin(version)}/bin/python", **env}
            done = subprocess.run([folder / "repro.sh"], env=env, capture_output=True, text=True, timeout=120)
            return done.returncode, done.stdout + done.stderr

        run.folder = folder
        return run

    return record


FAILURES = {
    "a disconnect": """
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    engine = vllm_serve(MODEL)
    with httpx.stream("POST", engine.url, json={"prompt": "fragile;events:40"}, trust_env=False) as reply:
        next(reply.iter_lines())
    engine.complete("sleep:1")
""",
    "overlap": """
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    engine = vllm_serve(MODEL)
    threading.Timer(0.1, engine.complete, ["alone"]).start()
    engine.complete("alone")
""",
    "a hang": """
@bug(Hang())
def test_it(vllm_serve):
    vllm_serve(MODEL).complete("hang")
""",
    "an error event": """
@bug(HttpError(400, match="handled"))
def test_it(vllm_serve):
    assert "code" not in vllm_serve(MODEL).complete("events:1;status:400").text
""",
    "growth": """
@bug(Leak())
def test_it(vllm_serve):
    engine = vllm_serve(MODEL, env={"STANDIN_LOAD": "leak:512"})
    assert_no_leak(engine, Load(rate=math.inf, count=2, input_tokens=2, output_tokens=1))
""",
    "held memory": """
@bug(Leak())
def test_it(vllm_serve):
    engine = vllm_serve(MODEL)
    engine.complete("sleep:0.5")  # The stand-in starts so fast that its core may not have been seen yet.
    assert_memory_released(engine, seconds=1)
""",
}


@pytest.mark.parametrize("kind", FAILURES)
def test_the_script_shows(script_of, kind):
    status, output = script_of(FAILURES[kind])()
    assert (status, "FAILED" in output) == (1, True), output


def test_a_memory_check_that_passes_is_no_failure(script_of):
    status, output = script_of(FAILURES["held memory"])(STANDIN_START="tidy")
    assert (status, "No failure" in output) == (0, True), output


def test_garbage_flips_and_an_accepted_error_is_no_failure(script_of):
    script = script_of("""
@bug(Garbage())
def test_it(vllm_serve):
    engine = vllm_serve(MODEL)
    engine.complete("status:500")
    assert_no_garbage(engine.complete("answer-below:0.21:!!!!!!!!!!!!!!!!"))
""")
    assert [script(version)[0] for version in (OLD, NEW)] == [1, 0]


def test_a_pair_gets_its_kv_passed_on_as_the_proxy_did(script_of):
    script = script_of("""
@pytest.mark.gpu(count=2, cpu=True)
@pytest.mark.bug(BUG)
def test_it(vllm_pair):
    pair = vllm_pair(MODEL, connector="NixlConnector")
    pair.complete([1, 2], max_tokens=3)
    pair.complete("crash-below:0.21")
""")
    assert [script(version)[0] for version in (OLD, NEW)] == [1, 0]


def test_given_files_travel_with_the_folder(script_of, tmp_path):
    (given := tmp_path / "given").mkdir()
    (given / "chat.jinja").write_text("crash-below:0.21")
    (given / "c.yaml").write_text(
        f"model: org/name\napi-key: k3y\nchat-template: {given}/chat.jinja\nport: 1\n"
    )
    script = script_of(f"""
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    assert vllm_serve(config="{given}/c.yaml").complete("fine").is_success
""")
    shutil.rmtree(given)
    assert [script(version)[0] for version in (OLD, NEW)] == [1, 0]
    assert "k3y" not in (script.folder / "files/c.yaml").read_text()
    report = (script.folder / "report.md").read_text()
    for words in ("vLLM 0.19.0", "--config files/c.yaml", '"prompt": "fine"', "KeyError: 'model.layers"):
        assert words in report


def test_a_failure_that_it_cannot_show_is_not_called_absent(script_of):
    script = script_of(
        """
def test_it(vllm_serve):
    assert vllm_serve(MODEL, env={"OUR_MODE": "unheard-of"}).complete("fine").json()["choices"] == []
""",
        "failed",
    )
    for env, why in (({}, "the test set OUR_MODE"), ({"OUR_MODE": "x"}, "failed in its own code")):
        status, output = script(**env)
        assert (status, why in output, "No failure" in output) == (2, True, False), output


@pytest.mark.parametrize(
    ("fixtures", "check", "status", "said"),
    [
        ("", "assert reply.status_code == 200", 2, "Verdict: failed"),
        ("", "assert reply.status_code in (200, 500)", 0, "Verdict: clean"),
        (", tmp_path", "pass", 2, "only the test can tell"),
    ],
)
def test_the_test_judges_an_error_in_place_of_the_crash(script_of, standin, fixtures, check, status, said):
    script = script_of(f"""
@pytest.mark.bug(BUG)
def test_it(vllm_serve{fixtures}):
    reply = vllm_serve(MODEL).complete("crash-below:0.21;status:500")
    {check}
""")
    exited, output = script(PYTHON=f"{with_httpx(standin, NEW)}/bin/python")
    assert (exited, said in output) == (status, True), output


def test_another_crash_does_not_pass_for_the_bug(script_of):
    script = script_of("""
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    vllm_serve(MODEL).complete("crash-below:0.21;crash:ValueError:other")
""")
    status, output = script(NEW)
    assert (status, "not the recorded failure" in output) == (2, True), output


@pytest.mark.parametrize(
    ("symptom", "shown", "other", "verdict"),
    [
        ('Crash("SIGSEGV")', "segfault", "crash", "failed"),
        ('Crash("SIGSEGV")', "segfault", "kill", "blocked"),
        ('Crash("OSError")', "crash:OSError:odd", "crash:OSError:No space left on device", "blocked"),
        ('Crash("ValueError")', "crash:ValueError:x", "status:400;crash", "failed"),
    ],
    ids=["another crash", "a kill from outside", "a full disk", "an error that was survived"],
)
def test_the_verdict_is_the_plugins(script_of, symptom, shown, other, verdict):
    script = script_of(f"""
@bug({symptom})
def test_it(vllm_serve):
    vllm_serve(MODEL).complete("{shown}")
""")
    assert script()[0] == 1
    scenario = script.folder / "scenario.json"
    scenario.write_text(scenario.read_text().replace(f'"{shown}"', f'"{other}"'))
    status, output = script()
    assert (status, f"Verdict: {verdict}" in output) == (2, True), output


def test_an_engine_is_stopped_before_the_one_that_replaced_it_starts(script_of):
    script = script_of("""
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    first = vllm_serve(MODEL)
    first.complete("fine")
    first.stop()
    vllm_serve(MODEL).complete("crash")
""")
    status, output = script()
    assert status == 1, output
    assert output.index("POST /v1/completions: 200") < output.index("Starting engine-2")


def test_no_secret_reaches_the_evidence(script_of):
    names = "HF_TOKEN_READ API_KEYS PGPASSWORD AZURE_STORAGE_CONNECTION_STRING OTEL_EXPORTER_OTLP_HEADERS ODD"
    env = {name: f"k={name.lower()}-s3cr3t;other=1" for name in names.split()}
    script = script_of(f"""
@pytest.mark.bug(BUG)
def test_it(vllm_serve):
    nested = {{"s3_secret_access_key": "in-a-dict-s3cr3t"}}
    engine = vllm_serve(MODEL, api_key="s3cr3t'\\"quoted-s3cr3t", speculative_config=nested, env={env})
    for name in {list(env)}:
        engine.complete(f"show:{{name}}")
    headers = {{"x-api-key": "header-s3cr3t", "x-odd": "s3cr3t"}}
    engine.post("/v1/completions", json={{"prompt": "crash"}}, headers=headers)
""")
    files = (path for path in script.folder.rglob("*") if path.is_file())
    assert [path.name for path in files if b"s3cr3t" in path.read_bytes()] == []
    assert script(**env)[0] == 1


def test_a_ray_cluster_is_started_and_watched(run_cases, tmp_path):
    build = make_build(tmp_path / "build", OLD)
    add_package(next(build.glob("lib/*/site-packages")), "ray", "2.54.1")
    source = """
        @pytest.mark.gpu(count=2, cpu=True)
        @pytest.mark.bug(BUG)
        def test_it(vllm_serve, vllm_cluster):
            vllm_serve(MODEL, cluster=vllm_cluster(2), env={"STANDIN_START": "ray"}).complete("crash")
    """
    done = replay(run_cases(source, f"--vllm={build}", builds=()).evidence("test_it"), build)
    assert (done.returncode, "Verdict: reproduced" in done.stdout) == (1, True), done
