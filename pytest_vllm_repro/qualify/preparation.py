"""What is settled before any long work: the old build, the model, and the files that the flags name."""

import os
import re
from dataclasses import replace

from pytest_vllm_repro.builds.spec import Kind, Spec, parse_spec
from pytest_vllm_repro.models.source import is_hub_name, read_config
from pytest_vllm_repro.qualify.deployment.deployment import IN_THE_IMAGE, Deployment, how_to_supply
from pytest_vllm_repro.qualify.deployment.unknown import refusal
from pytest_vllm_repro.support.command_line import flag_of
from pytest_vllm_repro.support.errors import BadInput, ReproError

# These say how to read a checkpoint, and there is none.
_OF_THE_CHECKPOINT = "load_format tokenizer_mode config_format model_loader_extra_config lora_modules".split()
# The figures are read from vLLM's usual log.
_OF_THE_LOG = ("VLLM_LOGGING_LEVEL", "VLLM_CONFIGURE_LOGGING", "VLLM_LOGGING_CONFIG_PATH")


def own_build(deployment: Deployment, to: Spec) -> Spec:
    """Return the build of the file's image, in the same form as `to`, so that only the version differs."""
    if not deployment.image and deployment.version:
        return _in_form_of(to, deployment.version)
    if not deployment.image:
        raise BadInput(
            "The deployment names no image. Say which vLLM it runs now with --from, such as 0.25.1."
        )
    release = re.search(r"(?:^|/)vllm[\w-]*:v(\d+\.\d+\.\d+(?:\.post\d+)?)(?:@|$)", deployment.image)
    is_official = re.search(r"(?:^|/)(?:vllm/vllm-openai|vllm-cpu-release-repo)", deployment.image)
    if release and is_official and to.kind is not Kind.IMAGE:
        return _in_form_of(to, release[1])
    if to.simulated:
        raise BadInput(f"Simulated cards cannot run {deployment.image}. Name its release with --from.")
    return parse_spec(f"docker://{deployment.image}")


def _in_form_of(to: Spec, version: str) -> Spec:
    if to.kind is Kind.IMAGE:
        raise BadInput(f"The deployment runs vLLM {version}. Name the image of that with --from.")
    text = f"{to.package}=={version.partition('+')[0]}" if to.kind is Kind.PACKAGE else version
    return parse_spec(text, simulated=to.simulated)


def for_simulated_cards(deployment: Deployment) -> Deployment:
    """Return the deployment with its own flags, but for those that need the checkpoint."""
    dropped = [name for name in _OF_THE_CHECKPOINT if name in deployment.flags]
    kept, model = deployment.without([*dropped, "revision"]), deployment.model
    if (revision := deployment.flags.get("revision")) and is_hub_name(model):
        model += f"@{revision}"
    hiding = [
        name for name in _OF_THE_LOG if deployment.env.get(name, "INFO").upper() not in ("INFO", "DEBUG")
    ]
    left_out = ["the weights' values: the model has its real size, and dummy weights"]
    left_out += [f"with the checkpoint: {', '.join(map(flag_of, dropped))}"] if dropped else []
    left_out += [f"{name}, which would hide vLLM's figures" for name in hiding]
    needed = " ".join([model, *kept.args])
    return replace(
        kept,
        model=model,
        env={name: value for name, value in kept.env.items() if name not in hiding},
        left_out=kept.left_out + left_out,
        missing={path: why for path, why in kept.missing.items() if path in needed},
    )


def require_files(deployment: Deployment, specs: list[Spec]) -> None:
    if not deployment.model:
        raise BadInput(f"{deployment.name} names no model. Give it with --model.")
    for variables, fix in deployment.unread.items():
        raise refusal(f"{deployment.name} cannot be tried without {variables}", fix)
    in_images = all(spec.kind is Kind.IMAGE for spec in specs)
    missing = {
        path: why for path, why in deployment.missing.items() if not (in_images and why == IN_THE_IMAGE)
    }
    if missing:
        listed = "; ".join(f"{path} {why}" for path, why in missing.items())
        raise BadInput(f"{listed}. {how_to_supply(*next(iter(missing.items())))}")
    is_on_the_hub = is_hub_name(deployment.model) and not in_images
    is_usual = deployment.flags.keys().isdisjoint(("config_format", "hf_config_path", "revision"))
    if is_on_the_hub and is_usual and "VLLM_USE_MODELSCOPE" not in {*deployment.env, *os.environ}:
        # The hub's client reads its token and its cache from there.
        os.environ.update(
            {name: value for name, value in deployment.env.items() if name.startswith(("HF_", "HUGGING"))}
        )
        try:
            read_config(deployment.model)
        except ReproError as error:
            raise BadInput(f"the model {deployment.model} cannot be reached: {error} with --model.") from None
