"""A container image as a build. What is in it is found out once for each digest."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from pytest_vllm_repro.builds import probe
from pytest_vllm_repro.builds.build import Build, Image
from pytest_vllm_repro.builds.container_engine import NO_GPUS, SAME_HOST, ContainerEngine, find_image
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.guest.contained import place
from pytest_vllm_repro.support.commands import capture
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import cache_dir, replace_file
from pytest_vllm_repro.support.redact import learn_secrets
from pytest_vllm_repro.support.times import iso

_PROBE_SECONDS = 900
# These say where an image came from; they do not change what vLLM does.
_PROVENANCE = re.compile(r"VLLM_(USAGE_SOURCE|IMAGE_TAG|BUILD_\w+)")
# The import is checked before any GPU is leased.
_NEEDS_GPU = re.compile(r"libcuda\.so|libnvidia|NVML|NVIDIA driver|No (HIP|CUDA) GPUs|amdsmi|/dev/kfd")


def image_build(spec: Spec, progress: Callable[[str], None]) -> Build:
    engine, details = find_image(spec.target, progress)
    config = details.get("Config") or {}
    env = dict(setting.partition("=")[::2] for setting in config.get("Env") or ())
    learn_secrets(env)
    image_id = f"sha256:{details['Id'].removeprefix('sha256:')}"
    image = Image(engine, spec.target, image_id, _digest(spec.target, details), env)
    python = _find_python(image, config.get("Entrypoint") or ())
    known = cache_dir() / "images" / f"{image.id.removeprefix('sha256:')}.json"
    try:
        found = probe.Description(**json.loads(known.read_text()))
    except (OSError, ValueError, TypeError):
        progress("checking that it imports")
        found = _examine(image, python)
        with contextlib.suppress(OSError):
            replace_file(known, json.dumps(vars(found)).encode())
    image = replace(image, own_folders=(found.prefix, found.folder or found.prefix))
    image = replace(image, entry_modules=tuple(found.entry_modules))
    if "flashinfer-cubin" in found.packages and found.folder:
        # FlashInfer links the headers of its TRT-LLM kernels here before it compiles them.
        headers = Path(found.folder).with_name("flashinfer_cubin") / "cubins" / "flashinfer"
        image = replace(image, written_folders=(str(headers),))
    build, created = (
        found.as_build(image.id.removeprefix("sha256:")[:12], spec, Path(python)),
        _created(details),
    )
    own = [f"{name}={value}" for name, value in image.settings.items() if not _PROVENANCE.fullmatch(name)]
    labelled = re.fullmatch(r"[0-9a-f]{40}", env.get("VLLM_BUILD_COMMIT", ""))
    # ROCm images build torch from source, so no version says "rocm".
    is_rocm = found.platform == "cuda" and ("ROCM_PATH" in env or "PYTORCH_ROCM_ARCH" in env)
    return replace(
        build,
        platform="rocm" if is_rocm else found.platform,
        commit=labelled[0] if labelled else build.commit,
        notes=build.notes + ((f"The image sets {shlex.join(own)}.",) if own else ()),
        published=created,
        dependencies_as_of=created,
        image=image,
    )


def _digest(name: str, details: dict[str, Any]) -> str | None:
    """The name under which anyone can pull exactly this image."""
    repository = re.sub(r"(:[\w.-]+)?(@.*)?$", "", name, count=1)
    digests = [pinned for pinned in details.get("RepoDigests") or () if not pinned.startswith("localhost/")]
    return next((pinned for pinned in digests if pinned.partition("@")[0].endswith(repository)), None)


def _created(details: dict[str, Any]) -> str | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        # Reproducible builds give the epoch.
        if (moment := datetime.fromisoformat(details["Created"])).year > 2020:
            return iso(moment)
    return None


def _find_python(image: Image, entrypoint: Sequence[str]) -> str:
    """Also proves that the engine can run containers in which the plugin can watch an engine."""
    python = "python3"
    if entrypoint and re.fullmatch(r"/.*/bin/(vllm|python[\d.]*)", first := entrypoint[0]):
        # A script in /usr/local/bin has no interpreter beside it.
        is_script = first.endswith("/vllm")
        if not (is_script and first.startswith("/usr/")):
            python = f"{os.path.dirname(first)}/python3" if is_script else first
    output = _run(image.engine, image.engine.run_guest(image.id, python, ["greet"], NO_GPUS))
    if (greeting := read_greeting(output)) is None:
        raise image.engine.failure(
            f"run {image.name}", output, f"Make `{image.engine.name} run` work with it"
        )
    if greeting["place"] != place():
        raise Blocked(f"{image.engine.name} runs {image.name} out of the plugin's sight. {SAME_HOST}.")
    return str(greeting["python"])


def read_greeting(output: str) -> dict[str, Any] | None:
    """What guest/contained.py prints first."""
    found = re.search(r'^\{"pid": .*\}$', output, re.MULTILINE)
    return json.loads(found[0]) if found else None


def _examine(image: Image, python: str) -> probe.Description:
    found = probe.Description(**_probe(image, python, "describe")[0])
    if found.folder is None:
        raise Blocked(f"The {python} of {image.name} has no vLLM. Name an image such as vllm/vllm-openai.")
    failure = probe.import_failure(*_probe(image, python, "import"))
    if failure and (found.platform == "cpu" or not _NEEDS_GPU.search(failure[1])):
        raise Blocked(
            f"The vLLM of {image.name} does not import: {failure[0]}. Name another image. To see it: "
            f"{image.engine.name} run --rm --entrypoint {shlex.quote(python)} {image.name} "
            "-c 'import vllm.entrypoints.cli.serve'"
        )
    return found


def _probe(image: Image, python: str, action: str) -> tuple[dict[str, Any], str]:
    engine = image.engine
    with tempfile.TemporaryDirectory(prefix="vllm-probe-", dir="/tmp") as folder:
        answer = Path(folder, "answer.json")
        env = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", **image.identity(Path(folder))}
        options = [*NO_GPUS, *(f"--env={name}={value}" for name, value in env.items())]
        words = ["probe", action, str(answer)]
        output = _run(engine, engine.run_guest(image.id, python, words, options, isolated=False))
        try:
            return json.loads(answer.read_text()), output
        except (OSError, ValueError):
            said = output.partition("}\n")[2] if read_greeting(output) else output
            raise engine.failure(f"examine the vLLM of {image.name}", said, "Name another image") from None


def _run(engine: ContainerEngine, command: list[str]) -> str:
    # The container ends when this pipe closes, however this process ends.
    reader, writer = os.pipe()
    try:
        return capture(
            command, _PROBE_SECONDS, stdin=reader, stderr=subprocess.STDOUT, start_new_session=True
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        why = getattr(error, "strerror", None) or f"nothing came in {_PROBE_SECONDS} s"
        raise engine.failure("run a container", why, "Restart it") from None
    finally:
        os.close(reader)
        os.close(writer)
