import json
import os
import re
import signal
import socket
import stat

import psutil
import pytest
from packaging.version import Version

from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.leases import ports, recovery, waiting
from pytest_vllm_repro.hardware.leases.tickets import read_tickets
from pytest_vllm_repro.support.errors import Blocked, Unavailable
from tests.hardware.helpers import eventually, indices


def waiters():
    return [ticket for ticket in read_tickets() if not ticket.claim.held]


def test_leases_are_exclusive_until_released(gpu_host, take):
    host = gpu_host("4xA30")
    first, second = take(3), take(1)
    assert (indices(first), indices(second)) == ([0, 1, 2], [3])
    assert first.env(first.devices[1:]) == {"CUDA_VISIBLE_DEVICES": "1,2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    with pytest.raises(Blocked, match=r"waited 0 s for 1 GPU: GPU 0, GPU 1, GPU 2.* held by this-test \("):
        take(timeout=0)
    first.release()
    first.release()
    assert indices(take(2)) == [0, 1]
    assert (host.locks / f"{host.uuids[0]}.lock").exists()


def test_the_lock_holds_even_if_its_ticket_is_damaged(gpu_host, take):
    gpu_host("H100")
    (take().folder / "ticket.json").write_text('{"holder": ')
    with pytest.raises(Blocked, match="another process has the lock"):
        take(timeout=0)


def test_a_gpu_is_the_same_under_any_name(gpu_host, take, monkeypatch):
    host = gpu_host("4xA30")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2")
    assert indices(take()) == [2]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{host.uuids[2]},{host.uuids[1]}")
    assert take().env()["CUDA_VISIBLE_DEVICES"] == "1"


def test_waiting_says_who_holds_what_since_when(gpu_host, take, other_run, monkeypatch):
    monkeypatch.setattr(waiting, "_FIRST_REPORT_SECONDS", 0)
    gpu_host("H100")
    other = other_run("take(); print('held')")
    other.stdout.readline()
    said = []
    assert indices(take(on_wait=lambda message: (said.append(message), other.kill()))) == [0]
    pattern = rf"waiting up to \d+ s for 1 GPU: GPU 0 held by other-run \(.+, pid {other.pid}\) since [\d:]+"
    assert re.fullmatch(pattern, said[0])


def test_a_waiter_holds_nothing_and_is_not_starved(gpu_host, take, other_run):
    gpu_host("4xA30")
    held = take()
    large = other_run("take(4); print('got them')")
    eventually(waiters)
    # Small tests overlap, so that all four are never free at once unless one is refused.
    for overtakes in range(1, 5):
        following = take(timeout=0)
        held.release()
        held = following
        eventually(lambda n=overtakes: waiters()[0].claim.overtaken == n)
    eventually(lambda: waiters()[0].claim.insists)
    with pytest.raises(Blocked, match="1 ahead in the queue, first other-run"):
        take(timeout=0)
    held.release()
    assert large.stdout.readline() == "got them\n"


def test_a_suspended_waiter_loses_its_turn(gpu_host, take, other_run, monkeypatch):
    gpu_host("H100")
    held = take()
    other = other_run("take()")
    eventually(waiters)
    other.send_signal(signal.SIGSTOP)
    held.release()
    monkeypatch.setattr(waiting, "_SILENT_SECONDS", 0.2)
    assert indices(take()) == [0]


def test_identical_devices_are_preferred_even_if_that_means_waiting(gpu_host, take):
    gpu_host("mixed")
    one = take(capability="==9.0")
    with pytest.raises(Blocked):
        take(2, timeout=0)
    one.release()
    with take(2) as pair:
        assert (indices(pair), pair.notes) == ([1, 3], [])
    assert "mixed GPUs" in take(3).notes[0]


@pytest.mark.parametrize(("name", "platform"), [("H100", "cuda"), ("GB10", "cuda"), ("8xMI300X", "rocm")])
def test_a_gpu_in_outside_use_is_not_handed_out(gpu_host, take, name, platform):
    host = gpu_host(name)
    host.use(0, 600, pid=os.getppid())
    with pytest.raises(Blocked, match=rf"in use outside any lease \(pid {os.getppid()}"):
        take(len(host.uuids), platform=platform, timeout=0)


def test_memory_of_an_unlisted_process_counts_as_use(gpu_host, take):
    gpu_host("4xA30").use(0, 9000)
    assert indices(take()) == [1]


def test_the_desktop_and_pytest_itself_do_not_count(gpu_host, take):
    host = gpu_host("H100")
    host.use(0, 2000, pid=os.getppid(), kind="graphics")
    host.use(0, 2000, pid=os.getpid())
    assert indices(take(timeout=0)) == [0]


def test_a_lease_lasts_until_its_memory_is_back(gpu_host, take, monkeypatch):
    monkeypatch.setattr("pytest_vllm_repro.hardware.leases.lease._RELEASE_SECONDS", 0)
    host = gpu_host("4xA30")
    with take(2) as lease:
        host.use(0, 700)  # too little to pass for outside use
    assert lease.notes == ["GPU 0 stays taken until it has recovered"]
    with pytest.raises(Blocked, match="4 GPUs: GPU 0 recovering from this-test"):
        take(4, timeout=0)

    monkeypatch.setattr(recovery, "RECOVERY_SECONDS", 0)
    with pytest.raises(Blocked, match="needs 4 GPUs, but GPU 0 is set aside: it did not recover"):
        take(4)
    with take(3) as rest:
        assert indices(rest) == [1, 2, 3]
        assert rest.notes[0].startswith("GPU 0 is set aside")
    host.use(0, 0)
    assert indices(take(4, timeout=0)) == [0, 1, 2, 3]


def test_a_lost_gpu_blocks_only_the_tests_that_need_it(gpu_host, take):
    gpu_host("lost")
    with pytest.raises(Blocked, match="GPU 1 is set aside"):
        take(4)
    with pytest.raises(Unavailable):
        take(5)
    with pytest.raises(Blocked, match="after a lost one"):
        take(2, release=Version("0.19.0"))
    lease = take(3)
    assert indices(lease) == [0, 2, 3]
    assert lease.env()["CUDA_VISIBLE_DEVICES"].split(",") == [device.uuid for device in lease.devices]


@pytest.mark.parametrize(("name", "platform"), [("8xH100", "cuda"), ("8xMI300X", "rocm")])
def test_a_gpu_lost_during_a_test_is_trouble(gpu_host, take, name, platform):
    host = gpu_host(name)
    with take(platform=platform) as lease:
        assert lease.trouble() is None
        host.lose(host.uuids.index(lease.devices[0].uuid))
        assert re.match(r"GPU 0 \(.*\) was lost", lease.trouble())
    assert indices(take(platform=platform)) == [1]


def test_only_the_mig_slices_that_vllm_can_find_are_leased_by_uuid(gpu_host, take):
    host = gpu_host("MIG")
    with pytest.raises(Unavailable, match="cannot address MIG slices"):
        take(release=Version("0.19.0"))
    assert take().env()["CUDA_VISIBLE_DEVICES"] == host.uuids[1]
    with pytest.raises(Blocked, match="waited"):
        take(timeout=0)


def test_more_gpus_let_vllm_find_more_slices(gpu_host, take):
    host = gpu_host("MIG-and-2xH100")  # The slices have the indices 0, 2 and 4.
    assert {take().env()["CUDA_VISIBLE_DEVICES"] for _ in range(4)} == {"1", "2", *host.uuids[3:5]}


def test_the_only_slice_of_a_pod_needs_no_name_on_any_release(gpu_host, take, monkeypatch):
    host = gpu_host("one-slice")
    lease = take(release=Version("0.19.0"))
    assert lease.env() == {}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", host.uuids[1])
    assert lease.env()["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.fixture
def small_cpu_host(gpu_host, monkeypatch):
    gpu_host("none")
    monkeypatch.delenv("PYTEST_XDIST_WORKER_COUNT", raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 9)
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.cores", lambda: list(range(9)))
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.total_ram_gib", lambda: 10)
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.available_ram_gib", lambda: 9)


def test_cpu_engines_share_ram_and_cores(small_cpu_host, take):
    with take(0, platform="cpu") as first, take(platform="cpu") as second:
        assert first.env() == {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "8"}
        assert second.env()["OMP_NUM_THREADS"] == "4"
        with pytest.raises(Blocked, match="1 of 2 CPU slots"):
            take(platform="cpu", timeout=0)
    large = take(4, platform="cpu", release=Version("0.10.2"))
    assert indices(large) == [0, 1, 2, 3]
    assert large.env()["VLLM_CPU_OMP_THREADS_BIND"].split("|")[3] == "all"
    assert cpu.for_workers(large.env(), 2) == large.env()


def test_engines_that_cannot_be_unpinned_get_cores_of_their_own(small_cpu_host, take):
    leases = [take(platform="cpu", release=Version("0.20.2")) for _ in range(2)]
    assert [lease.env()["VLLM_CPU_OMP_THREADS_BIND"] for lease in leases] == ["0,2,4,6,8", "1,3,5,7"]
    assert cpu.for_workers(leases[1].env(), 2)["VLLM_CPU_OMP_THREADS_BIND"] == "1,3,5,7|1,3,5,7"


def test_cpu_engines_wait_for_ram_that_others_use(small_cpu_host, take, monkeypatch):
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.available_ram_gib", lambda: 1.5)
    with pytest.raises(Blocked, match=r"short of RAM \(1.5 GiB available, 3 needed\)"):
        take(platform="cpu", timeout=0)


def test_the_lease_folder_is_open_to_all_whatever_the_umask(gpu_host, take):
    host = gpu_host("H100")
    before = os.umask(0o077)
    try:
        take()
    finally:
        os.umask(before)
    assert stat.S_IMODE(host.locks.stat().st_mode) == 0o1777
    assert {stat.S_IMODE(path.stat().st_mode) for path in host.locks.rglob("*")} == {0o644, 0o755}


def test_an_unusable_lease_folder_names_the_fix(gpu_host, take):
    gpu_host("H100").locks.write_text("a file")
    with pytest.raises(Blocked, match=r"cannot use the lease folder .* PYTEST_VLLM_REPRO_LOCKS"):
        take()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become two other users")
def test_leases_hold_between_users(gpu_host, other_run):
    host = gpu_host("H100")
    # The users cannot enter pytest's private folders, so they start inside the host's.
    code = f"""
        import pytest_vllm_repro.hardware.inventory as hardware
        hardware.inventory()
        os.chdir({str(host.folder)!r}); os.chmod(".", 0o777); os.umask(0o077); os.setuid({{}})
        os.environ.update(STANDIN_GPU_HOST=".", PYTEST_VLLM_REPRO_LOCKS="/proc/self/cwd/locks")
        try:
            take(timeout=0); print("held")
        except Exception as error:
            print(error)
    """
    first = other_run(code.format(61001))
    assert first.stdout.readline() == "held\n"
    assert "held by other-run (uid 61001" in other_run(code.format(61002)).stdout.readline()
    for process in [*psutil.Process(first.pid).children(), first]:
        process.kill()
    first.wait()
    assert other_run(code.format(61002)).stdout.readline() == "held\n"


def test_a_ticket_of_a_later_version_is_understood(gpu_host, take):
    gpu_host("H100")
    file = take().folder / "ticket.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "holder": "a\x1b[2Jb", "new": 1}))
    with pytest.raises(Blocked, match=r"held by a\?\[2Jb"):
        take(timeout=0)


def test_ports_are_free_and_exclusive_until_the_lease_ends(gpu_host, take, monkeypatch):
    gpu_host("4xA30")
    first, second = take(), take()
    reserved = ports.reserve_ports(first, 40)
    assert len(reserved) == 40
    assert not set(reserved) & set(ports._ephemeral_range())
    block = reserved[-1] - (reserved[-1] - ports._FIRST) % ports._BLOCK
    monkeypatch.setattr(ports, "_starts", lambda count: [block])
    monkeypatch.setattr(ports.secrets, "randbelow", lambda limit: 0)
    with pytest.raises(Blocked, match="no 1 consecutive free"):
        ports.reserve_ports(second)
    first.release()
    with socket.create_server(("127.0.0.2", block)), pytest.raises(Blocked):
        ports.reserve_ports(second)
    assert ports.reserve_ports(second)[0] == block
