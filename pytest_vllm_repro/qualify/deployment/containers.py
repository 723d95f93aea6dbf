"""What `docker run`, Apptainer and `srun` make of a command: its image, mounts and variables."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.qualify.deployment.service import (
    Mount,
    Service,
    mount_of,
    not_set,
    own_settings,
    short_mount,
)
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, known, refusal
from pytest_vllm_repro.qualify.deployment.variables import docker_variables
from pytest_vllm_repro.support.program_options import docker_run_options, leading_options

_IMAGE = re.compile(r"[\w\0][\w\0.:/@-]*")
_APPTAINER_SWITCHES = """-c -C -e -f -i -n -p -u -w --nv --nvccli --rocm --cleanenv --compat --contain
    --containall --fakeroot --ipc --net --no-home --no-init --no-eval --no-privs --no-umask --pid --userns
    --uts --unsquash --writable --writable-tmpfs --disable-cache --no-https""".split()
_SRUN_SWITCHES = """-E -H -I -K -k -l -O -Q -s -u -v -X -Z --contiguous --exact --exclusive --kill-on-bad-exit
    --label --no-kill --overcommit --overlap --oversubscribe --preserve-env --pty --quiet --unbuffered
    --verbose --container-mount-home --no-container-mount-home --container-remap-root
    --no-container-remap-root --container-writable --container-readonly --no-container-entrypoint""".split()
_SBATCH_LINE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)


def running(service: Service, words: list[str]) -> Service:
    """Return `service` with `words` as the program that it runs."""
    return replace(service, entrypoint=words[:1], command=words[1:])


def docker_container(host: Service, words: list[str]) -> Service:
    """Read the words after `docker run`."""
    options, rest = docker_run_options(words)
    container = Service(host.context, host.folder, in_container=True, written=host.written, where=host.where)
    given: dict[str, str | None] = {}
    from_files: dict[str, str | None] = {}
    others = []
    for option, value in options:
        match known(option, f"an option of the container on {host.where}"):
            case "-e" | "--env":
                given |= _assignments([value], host)
            case "--env-file":
                from_files |= docker_variables(_file_of_variables(value, host))
            case "-v" | "--volume":
                container.mounts.append(_as_host_sees(short_mount(value, Path(host.absolute("."))), host))
            case "--mount":
                container.mounts.append(_long_mount(value, host))
            case "--gpus":
                container.gpus = str(value.count(",") + 1) if "device=" in value else value
            case "--entrypoint":
                container.entrypoint = [value] if value else []
            case "-w" | "--workdir":
                container.workdir = value
            case "--name" if not is_unknown(value):
                container.name = value
            case "--env-host" | "--env-merge" | "--unsetenv" | "--secret" | "--volumes-from":
                raise refusal(f"{option} on {host.where} is not followed", "Give each variable with -e")
            case _:
                others.append(option)
    image = "".join(rest[:1])
    if is_unknown(image) and any(map(_is_vllm_image, rest[1:])):
        known(image, f"an option of the container on {host.where}")
    if not _IMAGE.fullmatch(image) or any(_is_vllm_image(value) for name, value in options if name in others):
        raise refusal(
            f"the container's image on {host.where} is not clear", "Write each option as --name=value"
        )
    passed = {
        name: _variable(host, name) if value is None else value
        for name, value in (from_files | given).items()
    }
    container.env = {name: value for name, value in passed.items() if value is not None}
    container.image, container.command = image, rest[1:]
    unset = [name for name, value in passed.items() if value is None]
    container.left_out = [*host.left_out, *own_settings(others), *not_set(unset)]
    # A bare `-e NAME` takes its value from the variables of whoever starts the container.
    container.unread = host.unread if None in (from_files | given).values() else {}
    return container


def apptainer_container(host: Service, verb: str, words: list[str]) -> Service:
    """Read the words after `apptainer exec` or `run`. It passes on the host's variables and files."""
    options, rest = leading_options(words, _APPTAINER_SWITCHES)
    is_clean = any(option in ("-e", "-C", "--cleanenv", "--containall", "--compat") for option, _ in options)
    container = replace(
        host, mounts=list(host.mounts), env={}, inherits_env=host.inherits_env and not is_clean
    )
    prefixed = {
        name.partition("ENV_")[2]: host.env[name]
        for name in host.env
        if re.match("(?:APPTAINER|SINGULARITY)ENV_", name)
    }
    if not is_clean:
        container.env = {
            name: value for name, value in host.env.items() if not re.match("APPTAINER|SINGULARITY", name)
        }
    container.env |= prefixed
    binds = [
        value
        for name, value in host.env.items()
        if re.fullmatch("(?:APPTAINER|SINGULARITY)_BIND(?:PATH)?", name)
    ]
    for option, value in options:
        match known(option, f"an option of the container on {host.where}"):
            case "--env":
                container.env |= _stated(re.split(r",(?=\w+=)", value), host)
            case "-B" | "--bind":
                binds.append(value)
            case "--mount":
                container.mounts.append(_long_mount(value, host))
            case "--pwd" | "--cwd":
                container.workdir = value
            case "--env-file":
                raise refusal(f"--env-file on {host.where} is not followed", "Give each variable with --env")
    container.mounts += _bind_mounts(",".join(binds), host)
    image = "".join(rest[:1])
    container.image = image.removeprefix("docker://") if image.startswith("docker://") else None
    container.left_out = [*host.left_out, *([] if container.image else [f"the image {image}"])]
    starts_server = verb == "run" and "vllm" in image and not {"vllm", "python", "python3"} & set(rest[1:2])
    return running(container, ["vllm", "serve"] * starts_server + rest[1:])


def slurm_step(job: Service, words: list[str]) -> Service:
    """Read the words after `srun`."""
    options, rest = leading_options(words, _SRUN_SWITCHES)
    step = running(_with_slurm_options(job, options), rest)
    for option, value in options:
        if option == "--container-image":
            step.image, step.in_container, step.workdir = (
                None if ".sqsh" in value else value.replace("#", "/"),
                True,
                "",
            )
        elif option == "--container-mounts":
            step.mounts = [*step.mounts, *_bind_mounts(value, job)]
    step.workdir = dict(options).get("--container-workdir", step.workdir)
    return step


def slurm_job(service: Service, script: str) -> Service:
    """Apply the `#SBATCH` lines of `script`. Slurm reads them up to the first command."""
    head = re.match(r"(?:[ \t]*(?:#.*)?\n)*+", script)
    if not (lines := _SBATCH_LINE.findall(head[0] if head else "")):
        return service
    words = [[word.strip("\"'") for word in line.split()] for line in lines]
    options = [option for line in words for option in leading_options(line, _SRUN_SWITCHES)[0]]
    return _with_slurm_options(replace(service, where="an #SBATCH line"), options)


def _with_slurm_options(job: Service, options: list[tuple[str, str]]) -> Service:
    job = replace(job, left_out=list(job.left_out))
    for option, value in options:
        match known(option, f"an option of Slurm on {job.where}"):
            case "--export":
                items = known(value, f"--export on {job.where}").split(",")
                listed = _stated([item for item in items if item not in ("ALL", "NONE", "NIL")], job)
                job.env = (job.env if "ALL" in items else {}) | listed
                job.inherits_env = job.inherits_env and "ALL" in items
            case "--export-file" | "--multi-prog" | "--task-prolog":
                raise refusal(f"{option} on {job.where} is not followed", "Write the command out")
            case "-D" | "--chdir":
                job.workdir = os.path.join(job.workdir, value)
            case "-G" | "--gpus" | "--gpus-per-node" | "--gpus-per-task" | "--gres" if (
                "gpu" in option + value or option == "-G"
            ):
                job.gpus = value.rpartition(":")[2]
            case "-N" | "--nodes" if value != "1":
                job.left_out.append(f"the job's nodes ({value}): all devices are on one host")
    return job


def _is_vllm_image(word: str) -> bool:
    return bool(re.search(r"/vllm[\w-]*(?::[\w\0]|@)|^vllm/", word) and _IMAGE.fullmatch(word))


def _variable(host: Service, name: str) -> str | None:
    return host.env.get(name, os.environ.get(name) if host.inherits_env else None)


def _assignments(words: Iterable[str], host: Service) -> dict[str, str | None]:
    entries = (word.partition("=") for word in words)
    what = f"the name of a variable on {host.where}"
    return {known(name, what): value if equals else None for name, equals, value in entries}


def _stated(words: Iterable[str], host: Service) -> dict[str, str]:
    values = {
        name: _variable(host, name) if value is None else value
        for name, value in _assignments(words, host).items()
    }
    return {name: value for name, value in values.items() if value is not None}


def _file_of_variables(path: str, host: Service) -> str:
    if (text := host.text_of(known(path, f"the file of variables on {host.where}"))) is None:
        raise refusal(
            f"this host lacks {host.absolute(path)}, the file of variables on {host.where}",
            f"Supply it with --mount ./COPY:{host.absolute(path)}",
        )
    return known(text, path)


def _as_host_sees(mount: Mount, host: Service) -> Mount:
    """Return a container's mount with its source on this host, for which a `--mount` can stand in."""
    if mount.source and is_unknown(str(mount.source)):
        return mount_of(str(mount.source), mount.target, host.folder, is_path=True)
    return replace(mount, source=host.on_this_host(str(mount.source))) if mount.source else mount


def _long_mount(text: str, host: Service) -> Mount:
    parts = dict(part.partition("=")[::2] for part in text.split(","))
    target = parts.get("target") or parts.get("dst") or parts.get("destination") or text
    source = parts.get("source") or parts.get("src", "")
    return _as_host_sees(
        mount_of(source, target, Path(host.absolute(".")), is_path=parts.get("type") == "bind"), host
    )


def _bind_mounts(text: str, host: Service) -> list[Mount]:
    """Read `SOURCE[:TARGET[:MODE]]` with commas between."""
    binds = [[*bind.split(":"), bind] for bind in text.split(",") if bind]
    folder = Path(host.absolute("."))
    return [mount_of(source, target, folder, is_path=True) for source, target, *_ in binds]
