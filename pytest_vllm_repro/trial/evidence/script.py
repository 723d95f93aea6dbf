"""`repro.sh`: the same processes and requests, as a shell script that needs no install of this plugin."""

import importlib.metadata
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from pytest_vllm_repro.builds.build import Image
from pytest_vllm_repro.builds.container_engine import NO_GPUS, SHARING, mount
from pytest_vllm_repro.builds.installer.extras import image_target
from pytest_vllm_repro.clusters.private import BOOTSTRAP_CONFIG, STARTED
from pytest_vllm_repro.guest.replay.player import EVIDENCE
from pytest_vllm_repro.process.container.devices import KFD, UNFILTERED
from pytest_vllm_repro.process.container.files import needed_paths, working_directory
from pytest_vllm_repro.process.environment import SEARCH_PATHS, merge
from pytest_vllm_repro.process.launcher import Command, Launcher
from pytest_vllm_repro.scenario.given_files import GivenFiles
from pytest_vllm_repro.scenario.scenario import Scenario
from pytest_vllm_repro.support.command_line import split_options
from pytest_vllm_repro.support.redact import REDACTED, is_secret_name, redact_words
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.trial import Trial

# These describe the host and its lease, not the bug. A Ray node's share of the devices is kept, renumbered.
_HOST_VARIABLES = re.compile(r"XDG_CACHE_HOME|TRITON_HOME|PYTEST_.*")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
# As in the script of any build, all GPUs are there and the visibility variables choose.
_DEVICES = {
    "cpu": {"docker": [*NO_GPUS, UNFILTERED], "podman": [*NO_GPUS, UNFILTERED]},
    "cuda": {"docker": ["--gpus=all"], "podman": ["--device=nvidia.com/gpu=all"]},
    "rocm": {name: [f"--device={KFD}", "--device=/dev/dri", UNFILTERED] for name in ("docker", "podman")},
}


def repro_script(
    scenario: Scenario, trial: Trial, engines: TrialEngines, given: GivenFiles, *, runs_test: bool
) -> str:
    plan, bug = trial.plan, trial.plan.role.bug
    about = f"{bug.title} {bug.url}".strip() + ": " if bug else ""
    title = f"{about}{plan.test} was {trial.judgement.verdict} on {plan.target.label}"
    # The only way to replay it on simulated cards.
    pytest_command = shlex.join(["pytest", plan.node_id.partition("[")[0], *plan.target.options()])
    withheld = {
        name
        for launch in scenario.engines.values()
        for name, value in launch.env.items()
        if value == REDACTED
    }
    shell = _Shell(engines, given, withheld)
    image = engines.launcher.build.image
    return _template("repro.sh.j2").render(
        image_setup=image
        and _template("repro_image.sh.j2").render(_image_values(engines.launcher, image)).rstrip(),
        title=" ".join(title.split()),
        pytest_command=" ".join(pytest_command.splitlines()),
        engines=engines,
        deadlines=scenario.deadlines,
        install=engines.launcher.build.install_script().rstrip(),
        packages=shlex.join(engines.launcher.packages),
        start=shell.start,
        runs_test=runs_test,
        withheld={name: is_secret_name(name) for name in sorted(withheld)},
        left_in_place=[*map(shlex.quote, given.left_in_place)],
        bootstrap_config=shlex.quote(BOOTSTRAP_CONFIG),
        ray_started=shlex.quote(STARTED),
    )


def _template(name: str) -> jinja2.Template:
    return jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
        comment_start_string="{##",
    ).from_string(Path(__file__).with_name(name).read_text(encoding="utf-8"))


class _Shell:
    """Spells commands with this run's temporary paths replaced by the script's own."""

    def __init__(self, engines: TrialEngines, given: GivenFiles, withheld: set[str]) -> None:
        self._given, self._withheld = given, withheld
        # A pair's KV files must not outlive a run, or the next would find them.
        self._places = {EVIDENCE: '"$HERE"', f"{engines.launcher.folder}/kv": '"$WORK"/kv'}
        for cluster in engines.clusters:
            if cluster.plugin:
                self._places[str(cluster.plugin)] = f'"$HERE"/{cluster.name}/plugin'
            self._places[str(cluster.folder)] = f'"$WORK"/{cluster.name}'
        for server in engines.servers:
            self._places[f"{engines.launcher.folder}/{server.name}/progress"] = f'"$WORK"/{server.name}'
            self._places |= {
                str(source): f'"$HERE"/{name}' for name, source in server.program.own_files().items()
            }
        self._places[str(engines.launcher.folder)] = '"$HERE"'
        self._launcher = engines.launcher
        if engines.launcher.extras:
            self._places[str(engines.launcher.extras)] = '"$HERE"/extras'
        self._place = re.compile(f"({'|'.join(map(re.escape, self._places))})")
        leased = engines.launcher.lease.env().get(_VISIBILITY[0], "")
        self._renumbered = {device: str(index) for index, device in enumerate(leased.split(",")) if device}

    def start(self, command: Command) -> str:
        image = self._launcher.build.image
        args, own = self._given.pointing_at_copies([redact_words(command.args), command.env])
        command = replace(command, args=args, env=own)
        env = _image_env(self._launcher, image, command) if image else command.env
        settings = [
            f"{name}={self._value(name, value)}"
            for name, value in env.items()
            if not _HOST_VARIABLES.fullmatch(name)
        ]
        lines = [
            f"start {command.name} env",
            *settings,
            f'"$PYTHON" -m {command.module}' if command.module else "",
        ]
        if image:
            lines[1:] = _image_run_lines(image, command, settings)
        for option in split_options(command.args, has_model=True):
            spelled = " ".join(map(self._quote, option.words))
            lines[-1:] = [lines[-1], spelled] if option.name else [f"{lines[-1]} {spelled}".lstrip()]
        if not command.module:
            program = self._quote(command.args[0])
            lacking = f'{{ echo "Cannot tell: this host lacks the program" {program}; exit 2; }}'
            lines[0] = f"command -v {program} >/dev/null || {lacking}\n{lines[0]}"
        return " \\\n    ".join(lines)

    def _value(self, name: str, value: str) -> str:
        if name == "RAY_AUTH_TOKEN":
            return '"$RAY_TOKEN"'
        if name == "VLLM_API_KEY":
            return REDACTED
        if name in self._withheld:
            return f'"$GIVEN_{name}"'
        if is_secret_name(name):
            return f'"${{{name}:-}}"'
        if name in SEARCH_PATHS and self._launcher.simulation:
            return f'"${{{name}:+${name}:}}"{self._quote(value)}'
        if name in _VISIBILITY:
            value = ",".join(self._renumbered.get(device, device) for device in value.split(","))
        return self._quote(value)

    def _quote(self, word: str) -> str:
        pieces = filter(None, self._place.split(word))
        return "".join(self._places.get(piece) or shlex.quote(piece) for piece in pieces) or "''"


def _image_values(launcher: Launcher, image: Image) -> dict[str, str]:
    """Return the values that repro_image.sh.j2 needs."""
    added = importlib.metadata.distributions(path=[str(launcher.extras)]) if launcher.extras else ()
    pins = sorted(f"{package.name}=={package.version}" for package in added)
    return {
        "engine": image.engine.name,
        "image": shlex.quote(image.digest or image.name),
        "image_id": image.id,
        "options": shlex.join(
            [
                *SHARING,
                "--security-opt=label=disable",
                f"--entrypoint={launcher.build.python}",
                *image.writable_mounts,
            ]
        ),
        "extras": shlex.join([*image_target(launcher.build), *pins]) if pins else "",
        **{f"{name}_devices": shlex.join(words) for name, words in _DEVICES[launcher.build.platform].items()},
    }


def _image_env(launcher: Launcher, image: Image, command: Command) -> dict[str, str]:
    """`--env` replaces a search path of the image's, so the script spells that out again."""
    wanted = merge({"PYTHONPATH": str(launcher.extras)} if launcher.extras else {}, command.env)
    return merge(
        {name: image.env[name] for name in SEARCH_PATHS if name in wanted and name in image.env}, wanted
    )


def _image_run_lines(image: Image, command: Command, settings: Sequence[str]) -> list[str]:
    """Return what comes between `start NAME env` and the module. `settings` are quoted NAME=VALUE."""
    secrets = [setting for setting in settings if is_secret_name(setting.partition("=")[0])]
    options = [
        f"--env {setting.partition('=')[0] if setting in secrets else setting}" for setting in settings
    ]
    options += ['--workdir="$HERE"'] if "--config" in command.args else []
    return [*secrets, '"${RUN[@]}"', *_host_files(image, command), *options, f'"$IMAGE" -m {command.module}']


def _host_files(image: Image, command: Command) -> Iterable[str]:
    cwd = working_directory(image, command.args)
    paths = needed_paths(image, [*command.args, *command.env.values(), str(cwd or "")])
    return map(shlex.quote, [*map(mount, paths), *([f"--workdir={cwd}"] if cwd else [])])
