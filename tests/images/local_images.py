"""Podman with a store of its own, and images that are made from this host's files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

VENV = "/opt/venv"
# crun and the default limits fail on some virtual machines.
CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=20000:20000", "nproc=4096:4096"]
[engine]
runtime = "runc"
events_logger = "none"
"""
# A shell, a compiler for Inductor, and the libraries of both.
SYSTEM = ["/bin", "/lib", "/lib64", "/usr/bin", "/usr/include", "/usr/lib/gcc", "/usr/lib64"]
SYSTEM += [f"/usr/lib/{os.uname().machine}-linux-gnu", "/etc/alternatives", "/etc/ld.so.cache"]
UNUSED = [
    "idlelib",
    "ensurepip",
    f"config-{sysconfig.get_config_var('LDVERSION')}-{os.uname().machine}-linux-gnu",
]


def podman_env(folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "containers.conf").write_text(CONTAINERS_CONF)
    (folder / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/store"\nrunroot = "{folder}/run"\n'
        '[storage.options.overlay]\nskip_mount_home = "true"\n'  # The mount would outlive the tests.
    )
    return {
        "CONTAINERS_CONF": str(folder / "containers.conf"),
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "PYTEST_VLLM_REPRO_CONTAINER_ENGINE": shutil.which("podman"),
    }


def podman(*args):
    return subprocess.run(["podman", *args], capture_output=True, text=True, check=True).stdout


def shared_libraries():
    """All that the stand-in vLLM needs of the system."""
    modules = Path(os.__file__).with_name("lib-dynload").glob("*.so")
    listed = subprocess.run(["ldd", sys.executable, *modules], capture_output=True, text=True).stdout
    paths = {*re.findall(r"(/\S+) \(0x", listed), "/usr/bin/sleep"}
    in_folder = {
        os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)) for path in paths
    }
    # The loader's link leads through /lib.
    return ["/lib", "/lib64", *sorted({*in_folder, *map(os.path.realpath, paths)})]


def import_image(name, venv, env=(), system=SYSTEM):
    """Like vLLM's own images, it has an entry point that serves, settings of its own, and no Ray."""
    base = Path(sys.base_prefix)
    settings = [f"PATH={VENV}/bin:/usr/bin:/bin", "VLLM_USAGE_SOURCE=production-docker-image", *env]
    changes = [*(f"ENV {setting}" for setting in settings), 'ENTRYPOINT ["vllm", "serve"]']
    command = ["podman", "import", "--quiet", *(f"--change={change}" for change in changes), "-", name]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as importer:
        with tarfile.open(fileobj=importer.stdin, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar:
            python = [base / "bin", base / "include", *base.glob("lib/libpython*"), Path(os.__file__).parent]
            for path in filter(os.path.lexists, dict.fromkeys(map(str, [*system, *python]))):
                tar.add(path, filter=_without("site-packages", "test", *UNUSED))
            tar.add(venv, VENV, filter=_without("site-packages/ray"))
        importer.stdin.close()
        said = importer.stdout.read().decode()
    assert importer.returncode == 0, said
    return f"docker://{name}"


def with_setting(spec, setting, name):
    """The same files, and one more variable."""
    container = podman("create", "--pull=never", "--network=host", spec.removeprefix("docker://")).strip()
    try:
        podman("commit", f"--change=ENV {setting}", container, name)
    finally:
        podman("rm", container)
    return f"docker://{name}"


def _without(*endings):
    def keep(member):
        is_ray = member.name.rpartition("site-packages/")[2].startswith("ray-")
        return None if is_ray or member.name.endswith(tuple(f"/{ending}" for ending in endings)) else member

    return keep
