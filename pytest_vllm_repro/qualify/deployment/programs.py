"""Follows a command through the programs that only start another one, down to `vllm serve`.

A program that is not listed here is not followed. It is refused if its words hold the server's command.
"""

import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_vllm_repro.facts.names import OLD_SERVER
from pytest_vllm_repro.qualify.deployment.containers import (
    apptainer_container,
    docker_container,
    running,
    slurm_job,
    slurm_step,
)
from pytest_vllm_repro.qualify.deployment.service import Service
from pytest_vllm_repro.qualify.deployment.shell.interpreter import servers_in_script
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, is_wholly_unknown, known, refusal
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.program_options import leading_options


class _Wrapper(NamedTuple):
    switches: str = ""
    """Its options that take no value."""
    operands: int = 0
    """How many words stand between its options and the command."""


_WRAPPERS = {
    "nohup": _Wrapper(),
    "nice": _Wrapper(),
    "ionice": _Wrapper("-t --ignore"),
    "stdbuf": _Wrapper(),
    "unbuffer": _Wrapper("-p"),
    "setsid": _Wrapper("-c -f -w --ctty --fork --wait"),
    "time": _Wrapper("-a -p -v --append --portability --verbose"),
    "timeout": _Wrapper("-v --foreground --preserve-status --verbose", 1),
    "taskset": _Wrapper("-a -c --all-tasks --cpu-list", 1),
    "numactl": _Wrapper("-a -b -l --all --balancing --localalloc"),
    "tini": _Wrapper("-g -s -v -w"),
    "dumb-init": _Wrapper("-c -v --single-child --verbose"),
    "gosu": _Wrapper("", 1),
    "uv run": _Wrapper("-q --active --frozen --isolated --locked --no-project --no-sync --offline --quiet"),
    "uvx": _Wrapper("-q --isolated --offline --quiet"),
    "poetry run": _Wrapper(),
    "pixi run": _Wrapper("--frozen --locked"),
    **dict.fromkeys(
        ("conda run", "mamba run", "micromamba run"), _Wrapper("--live-stream --no-capture-output")
    ),
}
_CHANGES_THE_SERVER = ("--env-file", "--directory", "--cwd", "--clean-env", "--env")
_SHELLS = ("sh", "bash", "dash", "ash")
_PYTHON = re.compile(r"python[\d.]*")
_STARTS_VLLM = re.compile(
    r"\bvllm\W{1,4}serve\b|vllm[./]entrypoints[./](?:openai[./]api_server|cli)|\brun\b.*vllm/vllm-openai"
)
_ONLY_TALK_OF_IT = "grep egrep pgrep pkill killall ps awk sed logger tee curl wall".split()
# These images have `vllm serve` as their entry point. Routers and proxies are called vllm too.
_SERVER_IMAGE = re.compile(
    r"vllm-openai|(?:^|/)vllm(?:-(?:cpu|gpu|cuda|rocm|xpu|tpu|server)[\w-]*)?(?:[:@]|$)"
)
_A_PROGRAM = re.compile(r"vllm|serve|sleep|tail|ray|python[\d.]*|.*\.(?:sh|py)")


def servers_of(service: Service) -> list[Service]:
    """Return the servers that `service` starts, with the words after `vllm serve` as their commands."""
    with service.context.nested():
        if not service.entrypoint:
            return _from_image(service)
        path, *args = [*service.entrypoint, *service.command]
        program = posixpath.basename(path)
        if (server := _as_server(service, program, args)) is not None:
            return [] if {"-h", "--help"} & set(server.command) else [server]
        if inner := _unwrapped(service, program, args):
            return servers_of(inner) if inner.entrypoint or inner.image != service.image else []
        if program in _SHELLS:
            return _from_shell(service, args)
        if "/" in path or path.endswith(".sh") or program == "sbatch":
            script, rest = (path, args) if program != "sbatch" else ("".join(args[:1]), args[1:])
            if servers := _from_file(service, script, rest):
                return servers
        if path.startswith("-") and service.in_container:
            raise BadInput(
                f"{service.name} has options in place of a program, so it cannot start. "
                "Move them to `args` in a manifest, or to `command` in a compose file."
            )
        if _STARTS_VLLM.search(" ".join([path, *args])) and program not in _ONLY_TALK_OF_IT:
            name = known(program, f"the program that starts the server on {service.where}")
            raise refusal(
                f"{service.where} starts the server through `{name}`, which is not followed",
                "Give the server's command alone",
            )
        return []


def servers_in(text: str, name: str, service: Service, path: str, args: list[str] | None) -> list[Service]:
    """Return the servers that a script starts. `name` is for messages, and empty for the given file."""
    return servers_in_script(text, name, slurm_job(service, text), servers_of, path, args)


def _as_server(service: Service, program: str, args: list[str]) -> Service | None:
    module = None
    if _PYTHON.fullmatch(program) or (is_wholly_unknown(program) and "-m" in args[:2]):
        options, args = leading_options(args, "-B -E -I -O -P -b -m -q -s -u".split())
        if not args:
            return None
        module = (
            args[0].removesuffix(".py").replace("/", ".")
            if args[0].endswith(".py") or ("-m", "") in options
            else ""
        )
        program = "vllm" if module.startswith("vllm.entrypoints.cli") else posixpath.basename(args[0])
        module, args = OLD_SERVER if module.endswith(OLD_SERVER) else None, args[1:]
    if module or (program == "vllm" and args[:1] == ["serve"]):
        return replace(service, entrypoint=["vllm", "serve"], command=args[not module :], module=module)
    return None


def _unwrapped(service: Service, program: str, args: list[str]) -> Service | None:
    """Return the command that a listed program starts, or None for any other program."""
    name, after = (f"{program} run", args[1:]) if args[:1] == ["run"] else (program, args)
    if wrapper := _WRAPPERS.get(name):
        options, rest = leading_options(
            after, [*wrapper.switches.split(), *(f"-{digit}" for digit in range(10))]
        )
        is_plain = not any(is_unknown(option) or option in _CHANGES_THE_SERVER for option, _ in options)
        return running(service, rest[wrapper.operands :]) if is_plain else None
    if program == "env":
        return _through_env(service, args)
    if program == "sudo":
        return _through_sudo(service, args)
    if not any("vllm" in word.lower() or word.endswith(".sh") or word == "--model" for word in args):
        return None
    if program in ("docker", "podman", "nerdctl", "nvidia-docker") and {"run", "create"} & set(args[:2]):
        return docker_container(service, args[2 if args[0] == "container" else 1 :])
    if program in ("apptainer", "singularity") and args[0] in ("exec", "run"):
        return apptainer_container(service, args[0], args[1:])
    return slurm_step(service, args) if program == "srun" else None


def _through_env(service: Service, args: list[str]) -> Service | None:
    options, rest = leading_options(args, ("-", "-i", "--ignore-environment"))
    for option, value in options:
        if option in ("-", "-i", "--ignore-environment"):
            service = replace(service, env={}, inherits_env=False)
        elif option in ("-u", "--unset") and not is_unknown(value):
            service = replace(
                service, env={name: text for name, text in service.env.items() if name != value}
            )
        elif option in ("-C", "--chdir"):
            service = replace(service, workdir=posixpath.join(service.workdir, value))
        else:
            return None
    return _with_assignments(service, rest)


def _through_sudo(service: Service, args: list[str]) -> Service | None:
    """Return what sudo starts. It drops the caller's variables unless it is told to keep them."""
    options, rest = leading_options(
        args, "-E -H -b -k -n -P -S --preserve-env --set-home --background".split()
    )
    if any(
        option in ("-i", "-s", "-D", "--login", "--shell", "--chdir") or is_unknown(option)
        for option, _ in options
    ):
        return None
    lists = [value for option, value in options if option in ("-E", "--preserve-env")]
    if "" not in lists:
        kept = {name: value for name, value in service.env.items() if name in ",".join(lists).split(",")}
        dropped = [name for name in service.env if name not in kept]
        note = [f"the variables that sudo drops without -E: {', '.join(dropped)}"] if dropped else []
        service = replace(service, env=kept, inherits_env=False, left_out=service.left_out + note)
    return _with_assignments(service, rest)


def _with_assignments(service: Service, words: list[str]) -> Service:
    count = next((at for at, word in enumerate(words) if not re.match(r"[A-Za-z_]\w*=", word)), len(words))
    env = service.env | dict(word.split("=", 1) for word in words[:count])
    return running(replace(service, env=env), words[count:])


def _from_shell(service: Service, args: list[str]) -> list[Service]:
    switches = "-a -c -e -i -l -u -v -x --login --noprofile --norc".split()
    options, rest = leading_options(args, switches)
    prologue = "set -a; " * any(option in (("-a", ""), ("-o", "allexport")) for option in options)
    if not rest:
        return []
    if ("-c", "") not in options:
        return _from_file(service, rest[0], rest[1:], prologue)
    if not re.search(r"(?i)vllm|\.sh\b|\$", rest[0]):
        return []
    if any(word.startswith("--") and word[2:] for word in rest[1:]) and not re.search(
        r"\$\{?[@*\d]", rest[0]
    ):
        note = "the options after the script of `sh -c`, which the shell does not pass on"
        service = replace(service, left_out=[*service.left_out, note])
    name = f"the script in {service.where}"
    return servers_in(prologue + rest[0], name, service, "".join(rest[1:2]) or "sh", rest[2:])


def _from_file(service: Service, path: str, args: list[str], prologue: str = "") -> list[Service]:
    file = service.on_this_host(path)
    if file and not path.endswith((".sh", ".sbatch", ".slurm")) and not _is_script(file):
        return []
    text = service.text_of(path)
    if not text or is_wholly_unknown(text) or not re.search(r"(?i)vllm|\.sh\b|\$[@*]", text):
        return []
    if text.startswith("#!") and not re.match(r"#!.*\b(?:ba|da|a)?sh\b", text):
        return []
    return servers_in(prologue + text, path, service, service.absolute(path), args)


def _is_script(file: Path) -> bool:
    with suppress(OSError, ValueError):
        if file.is_file():
            with file.open("rb") as opened:
                return opened.read(2) == b"#!"
    return False


def _from_image(service: Service) -> list[Service]:
    """Follow a container that keeps its image's entry point, which the file does not state."""
    words, image = service.command, service.image or ""
    first = posixpath.basename("".join(words[:1]))
    is_program = _A_PROGRAM.fullmatch(first) or first in (*_SHELLS, *_WRAPPERS, "env", "uv")
    if is_program:
        return servers_of(running(service, ["vllm"] * (first == "serve") + words))
    is_official = "vllm-openai" in image
    names_model = any(word.partition("=")[0] in ("--model", "--config") for word in words)
    is_called_vllm = "vllm" in f"{image} {service.name}".lower()
    if not (
        is_official
        or (_SERVER_IMAGE.search(image) and words)
        or (is_called_vllm and names_model and words[0][:1] == "-")
    ):
        return servers_of(running(service, words)) if words and not first.startswith("-") else []
    note = [] if is_official else ["the image's own entry point, which is taken to be `vllm serve`"]
    return [replace(service, entrypoint=["vllm", "serve"], left_out=service.left_out + note)]
