"""Image and audio processors: the tokens and files with which a family's real processor loads."""

import functools
import tomllib
from importlib import resources
from typing import Any

from pytest_vllm_repro.models import tokenizer
from pytest_vllm_repro.models.generated import GeneratedModel


def with_processor(config: dict[str, Any]) -> GeneratedModel:
    """A family that `processors.toml` does not list gets none, and serves text only."""
    family = _family_of(config)
    if family is None or family.get("only_full_size"):
        return GeneratedModel(config)
    ids = tokenizer.vocabulary(family["tokens"])
    fields = {field: ids[token] for token, field in family["tokens"].items() if field}
    return GeneratedModel(
        config | fields, tokens=list(_special(family).items()), files=_filled(family["files"], config)
    )


def full_size_processor(config: dict[str, Any]) -> tuple[dict[str, bool], dict[str, int], dict[str, Any]]:
    """Return whether each of its tokens is special, the ids that the config gives them, and its files."""
    if (family := _family_of(config)) is None:
        return {}, {}, {}
    files = _filled(family["files"], config)
    for sizes in family.get("real_sizes", ()):
        if config["model_type"] in sizes["model_types"]:
            files = {name: content | sizes.get(name, {}) for name, content in files.items()}
    ids = {token: config[field] for token, field in family["tokens"].items() if field in config}
    return _special(family), ids, files


def _family_of(config: dict[str, Any]) -> dict[str, Any] | None:
    listing = (family for family in _families() if config.get("model_type") in family["model_types"])
    return next((family for family in listing if config.get(family["needs"])), None)


def _special(family: dict[str, Any]) -> dict[str, bool]:
    return {token: not token.isspace() for token in family["tokens"]}


@functools.cache
def _families() -> list[dict[str, Any]]:
    text = resources.files(__package__).joinpath("processors.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text).values())


def _filled(data: Any, config: dict[str, Any]) -> Any:
    if not isinstance(data, dict):
        return data
    if "field" not in data:
        return {name: _filled(value, config) for name, value in data.items()}
    part, _, name = data["field"].rpartition(".")
    return (config[part] if part else config).get(name, data["default"])
