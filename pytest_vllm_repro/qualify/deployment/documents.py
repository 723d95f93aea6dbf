"""Reads the YAML of compose files and manifests, where a value is the text that its author typed."""

from typing import Any, NamedTuple

import yaml

from pytest_vllm_repro.support.reading import parse_yaml


class Unquoted(str):
    """A scalar that YAML 1.1 takes for a number, a boolean or a date, such as `OFF` or `12:30`."""


class Replacing(NamedTuple):
    """A value with Compose's `!override` or `!reset`, which is not merged with the one before it."""

    value: Any


class _Loader(yaml.CSafeLoader):
    pass


def _replacing(loader: Any, node: yaml.Node) -> Replacing:
    if node.tag == "!reset":
        return Replacing(None)
    if isinstance(node, yaml.ScalarNode):
        return Replacing(node.value)
    construct = loader.construct_sequence if isinstance(node, yaml.SequenceNode) else loader.construct_mapping
    return Replacing(construct(node, deep=True))


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: Unquoted(node.value))
for _tag in ("!override", "!reset"):
    _Loader.add_constructor(_tag, _replacing)


def yaml_documents(text: str, name: object) -> list[Any]:
    return parse_yaml(text, name, loader=_Loader)


def as_text(value: object) -> str:
    if not isinstance(value, str | None):
        raise TypeError(f"a {type(value).__name__} stands where text belongs")
    return str(value or "")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
