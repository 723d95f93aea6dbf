"""Lists the options of `vllm serve` that a hunt may draw, each with the values that this build accepts.

Only switches, choices and whole numbers are drawn, so no value can name code, a file or an address.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import io
import json
import logging
import re
import typing
from collections.abc import Callable, Iterator
from typing import Any

# These groups start more processes, open ports, write files or take minutes.
SKIPPED_GROUPS = re.compile(r"Parallel|Load|Observab|Compil|Offload|Profil|Frontend|options|positional")
SKIPPED = re.compile(
    r"remote|trust|port$|transfer|events|ray|parallel|offload|load|profil|compil|graph|optimization|eager"
    r"|bytes|memory|_gb|_mb|size_m|swap|sleep|cumem|tokenizer|hf_|config_format|timeout|log_|dump|seed|thread|worker"
)
NUMBERS = (3, 64)


def accepted_options(
    parser: argparse.ArgumentParser, accept: Callable[[list[str]], object]
) -> list[dict[str, Any]]:
    """Return the options that the build accepts. `accept` raises if it refuses some further words."""
    logging.disable(logging.CRITICAL)

    def refusal(name: str, value: object) -> str:
        flag = name.replace("_", "-")
        words = [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                accept([f"--{'' if value else 'no-'}{flag}"] if isinstance(value, bool) else words)
        except (Exception, SystemExit) as error:
            return repr(error)
        return ""

    found, with_own_flag = [], {action.dest for action in parser._actions}
    groups = (group for group in parser._action_groups if not SKIPPED_GROUPS.search(group.title or ""))
    for action in (action for group in groups for action in group._group_actions):
        if SKIPPED.search(action.dest) or f"--{action.dest.replace('_', '-')}" not in action.option_strings:
            continue
        fields = {name: values for name, values in config_fields(action.dest) if name not in with_own_flag}
        # Of a config, only the choices: its numbers and switches mean nothing until one is made.
        configs = [
            {name: value} for name, values in fields.items() for value in values if isinstance(value, str)
        ]
        for value in configs or flag_values(action):
            problem = refusal(action.dest, value)
            if problem and configs:  # A refusal names what else the choice needs.
                value = {**{name: values[0] for name, values in fields.items() if name in problem}, **value}
                problem = refusal(action.dest, value)
            if not problem:
                found.append({action.dest: value})
    return found


def flag_values(action: argparse.Action) -> list[Any]:
    if isinstance(action, argparse.BooleanOptionalAction):
        return [True, False] if action.default is None else [not action.default]
    if action.choices:
        return [choice for choice in action.choices if choice not in (action.default, "None", None)]
    with contextlib.suppress(Exception):
        if action.nargs is None and callable(action.type) and type(action.type("3")) is int:
            return list(NUMBERS)
    return []


def config_fields(name: str) -> Iterator[tuple[str, list[Any]]]:
    from vllm.config import VllmConfig

    declared = {field.name: field.type for field in dataclasses.fields(VllmConfig)}
    for config in filter(dataclasses.is_dataclass, leaves(declared.get(name))):
        for field in dataclasses.fields(config):
            types = list(leaves(field.type))
            choices = [leaf for leaf in types if isinstance(leaf, str) and leaf != field.default]
            values = choices if "Literal" in str(field.type) else list(NUMBERS) if int in types else []
            if values and field.init and not SKIPPED.search(field.name):
                yield field.name, values


def leaves(annotation: Any) -> Iterator[Any]:
    arguments = () if typing.get_origin(annotation) in (list, dict, tuple) else typing.get_args(annotation)
    if not arguments:
        yield annotation
    for argument in arguments:
        yield from leaves(argument)
