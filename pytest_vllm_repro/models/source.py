"""Finds a real model's `config.json`, and the part of it that describes the language model."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.reading import read_json

Source = str | os.PathLike[str] | Mapping[str, Any]

_HUB_NAME = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?:@[\w./-]+)?")
_SAVE_IT = "or save its config.json and give that file's path"


def read_config(source: Source) -> dict[str, Any]:
    """Return a copy of the config at a hub name, in a folder or a file, or given as data."""
    if isinstance(source, Mapping):
        return dict(json.loads(json.dumps(dict(source))))
    path = Path(source).expanduser()
    if is_hub_name(source):
        path = hub_file(str(source), "config.json") or _refuse_without_config(str(source))
    path = path / "config.json" if path.is_dir() else path
    if not path.exists():
        raise BadInput(
            f"cannot read {path}: No such file. Give a hub name, a model's folder or its config.json"
        )
    config = read_json(path)
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput(f"{path} has no model_type; give the config.json of a Hugging Face model")
    return config


def is_hub_name(source: Source) -> bool:
    return isinstance(source, str) and bool(_HUB_NAME.fullmatch(source)) and not os.path.exists(source)


def hub_file(model: str, name: str) -> Path | None:
    """Return the file in the hub's cache, or None if the model, `NAME` or `NAME@REVISION`, has none such."""
    # It is slow to import, and most runs need no hub.
    from huggingface_hub import constants, errors, get_token, hf_hub_download, try_to_load_from_cache

    repository, _, revision = model.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except errors.GatedRepoError:
        problem = "your token has no access to it" if get_token() else "no token is set"
        raise BadInput(
            f"{model} is gated, and {problem}. Accept its terms on the hub and set HF_TOKEN, {_SAVE_IT}"
        ) from None
    except (errors.LocalEntryNotFoundError, ConnectionError) as error:
        # A mirror may refuse a file that it lacks without saying why.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        is_absent = status in (403, 404) or try_to_load_from_cache(
            repository, name, revision=revision or None
        )
        if name != "config.json" and (is_absent or constants.HF_HUB_OFFLINE):
            return None
        raise Blocked(
            f"the hub gave no {name} for {model}. Check the name, the network and HF_ENDPOINT, "
            f"set HF_HUB_OFFLINE=1 to use the hub's cache alone, {_SAVE_IT}"
        ) from None
    except errors.EntryNotFoundError:
        return None
    except (errors.HfHubHTTPError, errors.HFValidationError):
        _refuse_without_config(model)


def _refuse_without_config(model: str) -> NoReturn:
    raise BadInput(
        f"{model} is no folder here, and the hub does not give its config.json. "
        f"Check the name, set HF_TOKEN if it is private or gated, {_SAVE_IT}"
    ) from None


def language_part(config: dict[str, Any]) -> dict[str, Any]:
    """Multimodal families keep the language model's settings further down."""
    for name in ("thinker_config", "text_config", "llm_config", "language_config"):
        if isinstance(config.get(name), dict):
            return language_part(config[name])
    return config
