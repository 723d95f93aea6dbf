"""Real Ray and real vLLM on two hosts. Run them with `make test-cluster`."""

import contextlib
import re
import shutil
import time

import psutil
import pytest

from pytest_vllm_repro.support.paths import shipped_cases_dir
from tests.driver_standins import GpuHost
from tests.standin import make_build
from tests.two_hosts.conftest import CLUSTER_RAY, PytestRun
from tests.two_hosts.hosts import ADDRESS, HEAD_IP, RAYLET_PORT, WORKER_IP, wait_for

CASE = shipped_cases_dir() / "test_ray_pp.py"
TRIGGER, CONTROL = f"{CASE}::test_workers_placed_out_of_order", f"{CASE}::test_workers_placed_in_order"
ENDLESS = """
import pathlib, pytest
from pytest_vllm_repro import Bug, Crash, Hang, models

# Without the guard, whatever follows the loss of a node would count as this bug.
BUG = Bug(id="any", title="Any", url="https://example.org/1", symptom=[Crash(match="."), Hang()])

@pytest.mark.gpu(count=2, cpu=True)
@pytest.mark.bug(BUG)
def test_endless(vllm_serve, vllm_cluster):
    engine = vllm_serve(models.llama(), pipeline_parallel_size=2, cluster=vllm_cluster(nodes=2))
    while engine.complete("Hello", max_tokens=8).status_code == 200:
        pathlib.Path(__file__).with_name("serving").touch()
    pytest.fail("a request failed")
"""
DEVICES = """
import pytest

@pytest.mark.gpu(count=4, capability="==8.0")
def test_fits(vllm_cluster, vllm_gpus):
    vllm_cluster(nodes=2)
    assert [gpu.name for gpu in vllm_gpus] == ["NVIDIA A30"] * 4

@pytest.mark.gpu(count=2, capability="==12.1")
def test_other_card(vllm_cluster):
    vllm_cluster(nodes=2)
"""
NEIGHBOUR = f"""
import ray, time
ray.init({ADDRESS!r})
ray.get(ray.util.placement_group([{{"GPU": 1, "node:{WORKER_IP}": 0.001}}]).ready())
print("holding", flush=True)
time.sleep(3600)
"""


def serve_endlessly(hosts):
    (hosts.head.folder / "test_endless.py").write_text(ENDLESS)
    run = PytestRun(hosts, hosts.head.folder / "test_endless.py")
    wait_for(
        lambda: (hosts.head.folder / "serving").exists() or run.process.poll() is not None, 900, "a token"
    )
    assert run.process.poll() is None, run.output
    return run


def leftovers(hosts):
    both = (hosts.head, hosts.worker)
    ours = re.compile(r"VLLM::|vllm\.entrypoints|ray::(Agent|RayWorker)|ray_link")
    running = [command for host in both for command in host.commands() if ours.search(command)]
    return [*running, *(name for host in both for name in host.scratch())]


def assert_as_it_was(hosts):
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not leftovers(hosts), 60, "the clean-up")
    assert leftovers(hosts) == []
    assert hosts.use() == {"nodes": 2, "actors": [], "groups": 0}


def test_the_keyerror_is_reproduced_across_hosts_and_its_control_is_clean(hosts):
    run = PytestRun(hosts, TRIGGER, CONTROL)
    trigger, control = run.records()

    assert (trigger["verdict"], control["verdict"]) == ("reproduced", "clean")
    assert trigger["cause"]["exception"] == "KeyError"
    logs = "".join(log.read_text() for log in run.evidence(trigger).glob(f"ray-1/{WORKER_IP}-worker-*"))
    assert "KeyError: 'model.layers." in logs
    assert "worker-cache/node-builds/" in logs
    token = hosts.head.env["RAY_AUTH_TOKEN"].encode()
    assert not [file for file in run.results.rglob("*") if file.is_file() and token in file.read_bytes()]
    assert_as_it_was(hosts)


def test_the_clusters_own_vllm_works_as_it_is_and_so_does_the_script(make_hosts, build):
    hosts = make_hosts()
    # With two devices on pytest's node, vLLM alone would put both workers there and miss the bug.
    hosts.start_ray(build.python, gpus=2)
    run = PytestRun(hosts, TRIGGER, build=build.python)

    [record] = run.records()
    assert record["verdict"] == "reproduced"
    assert "installing" not in run.output
    hosts.power_off()

    # A cluster that is prepared as the script's comment says.
    evidence, hosts = run.evidence(record), make_hosts()
    [settings] = re.findall(r"^#   (.*RAY_ON_CPU.*)$", (evidence / "repro.sh").read_text(), re.MULTILINE)
    env = dict(word.split("=") for word in settings.replace("$HERE", str(evidence)).split())
    hosts.start_ray(build.python, env={**env, "GLOO_SOCKET_IFNAME": "eth0"}, host_ip=True)

    def script(**env):
        log = hosts.head.folder / "script.log"
        log.unlink(missing_ok=True)
        started = hosts.head.start(evidence / "repro.sh", env={"PYTHON": build.python, **env}, log=log.name)
        return started.wait(900), log.read_text()

    status, output = script(RAY_AUTH_TOKEN="0" * 64)
    assert (status, "Cannot join the Ray cluster" in output) == (2, True), output
    status, output = script()
    assert (status, "KeyError: 'model.layers." in output) == (1, True), output
    assert f"ip={WORKER_IP}" in (evidence / "repro-logs" / "engine-1.log").read_text()
    assert_as_it_was(hosts)


@pytest.mark.parametrize("loss", ["dies", "is cut off"])
def test_losing_a_node_midway_is_blocked(hosts, loss):
    run = serve_endlessly(hosts)
    if loss == "dies":
        hosts.worker.power_off()
    else:
        hosts.worker.run("ip", "link", "set", "eth0", "down")
    [record] = run.records()

    assert record["verdict"] == "blocked"
    assert f"Ray node {WORKER_IP} died or was cut off" in record["reason"]
    assert list(run.evidence(record).glob(f"ray-1/{WORKER_IP}-worker-*"))


def test_killing_pytest_leaves_nothing_on_any_node(hosts):
    run = serve_endlessly(hosts)
    assert any("RayWorker" in command for command in hosts.worker.commands())
    assert hosts.worker.scratch()
    assert hosts.use()["groups"] == 1

    [inner] = psutil.Process(run.process.pid).children()
    inner.kill()

    assert_as_it_was(hosts)


def test_a_wrong_token_or_port_is_named_before_anything_is_installed(hosts):
    def refusal(env=None, **changes):
        began = time.monotonic()
        run = PytestRun(hosts, TRIGGER, env={"PYTEST_VLLM_REPRO_CACHE": str(empty), **(env or {})}, **changes)
        assert run.process.wait(60) == pytest.ExitCode.USAGE_ERROR
        print(f"{time.monotonic() - began:.1f} s: {run.output.strip()}")
        return run.output

    empty = hosts.head.folder / "cache"
    assert "did not accept the token" in refusal({"RAY_AUTH_TOKEN": "0" * 64})
    assert "asks for a token" in refusal({"RAY_AUTH_TOKEN": "", "HOME": str(empty)})
    assert "nothing answers there" in refusal(address=f"{WORKER_IP}:6379")
    assert "another gRPC service" in refusal(address=f"{HEAD_IP}:{RAYLET_PORT}")
    assert not empty.exists()


def test_what_stands_in_the_way_is_named(hosts, build):
    def reason(*options, **changes):
        began = time.monotonic()
        [record] = PytestRun(hosts, *options, **changes).records()
        print(f"{time.monotonic() - began:.1f} s")
        return f"{record['verdict']}: {record['reason']}"

    assert re.match(
        f"blocked: .* Ray {CLUSTER_RAY} on Python .* has Ray {build.packages['ray']} on Python",
        reason(TRIGGER, build=build.python),
    )
    assert re.match(
        "skipped: needs 4 logical GPUs .* has 2 nodes with 1 logical GPU",
        reason(f"{CASE}::test_four_nodes_as_reported"),
    )

    neighbour = hosts.head.start(hosts.python, "-c", NEIGHBOUR, log="neighbour.log")
    wait_for(lambda: "holding" in (hosts.head.folder / "neighbour.log").read_text(), 120, "the other job")
    busy = reason(TRIGGER, "--vllm-lease-timeout=4")
    assert busy.startswith(f"blocked: Ray did not grant 1 GPU on each of {HEAD_IP}, {WORKER_IP}")
    assert neighbour.poll() is None
    assert hosts.use()["groups"] == 1


def test_the_gpu_marker_is_judged_by_what_the_nodes_have(make_hosts, bare_ray, outside_tmp):
    """On stand-in GPUs that only Ray's nodes see, and a stand-in CUDA build."""
    venv = make_build(outside_tmp / "cuda", "0.19.0")
    [site] = venv.glob("lib/*/site-packages")
    (site / "ray.pth").write_text(str(next(bare_ray.parent.parent.glob("lib/*/site-packages"))))
    gpus = GpuHost("4xA30", outside_tmp / "gpus")
    shutil.copy(gpus.library, gpus.folder)
    hosts = make_hosts()
    hosts.start_ray(venv / "bin" / "python", gpus=4, env=gpus.env | {"LD_LIBRARY_PATH": str(gpus.folder)})
    (hosts.head.folder / "test_devices.py").write_text(DEVICES)

    fits, other = PytestRun(hosts, hosts.head.folder / "test_devices.py", build=venv).records()

    assert (fits["verdict"], fits["hardware"]["label"]) == ("clean", "A30 (sm_80)")
    assert other["verdict"] == "skipped"
    assert other["reason"] == (
        "needs 2 GPUs with capability ==12.1; "
        f"the Ray cluster at {ADDRESS} has 2 nodes with 4 x NVIDIA A30 (8.0)"
    )
