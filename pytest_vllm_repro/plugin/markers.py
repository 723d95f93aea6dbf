"""Turns a test's markers into one checked, frozen plan."""

import inspect
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pytest
from packaging.requirements import InvalidRequirement
from packaging.requirements import Requirement as PackageRequirement

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.plugin.digest import source_digest
from pytest_vllm_repro.plugin.fixtures import TRIAL_FIXTURE
from pytest_vllm_repro.scenario.launch import describe_launch
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import shipped_cases_dir
from pytest_vllm_repro.trial.plan import Plan, ReleaseNeed, Role, Target
from pytest_vllm_repro.verdict.bug import Bug, Releases, parse_releases

T = TypeVar("T")

_ANY_ONE_DEVICE = Requirement(cpu=True)
_STARTERS = frozenset({"vllm_serve", "vllm_pair", "vllm_compare", "vllm_script", "vllm_program"})
PLAN = pytest.StashKey[Plan]()


def make_plan(item: pytest.Function) -> Plan:
    named: Target | None = item.callspec.params.get(TRIAL_FIXTURE) if hasattr(item, "callspec") else None  # type: ignore[assignment]
    shared = None
    if "vllm_engine" in item.fixturenames:
        shared = next(iter(_read(item, "vllm", describe_launch)), None)
    role = _role(item)
    is_shipped = item.path.resolve().parent == shipped_cases_dir()
    return Plan(
        test=_test_name(item, named),
        target=named or Target(parse_spec(None)),
        role=role,
        digest=source_digest(item.path, item.originalname, item.fixturenames),
        node_id=item.nodeid,
        path=str(item.path),
        doc=item.module.__doc__ or "",
        folder=None if is_shipped else os.path.relpath(item.path.parent, item.config.rootpath),
        needs=next(iter(_read(item, "gpu", Requirement)), _ANY_ONE_DEVICE),
        releases=tuple(_read(item, "needs_vllm", _needs_vllm)),
        flags=sum(_read(item, "needs_flags", _needs_flags), ()),
        packages=sum(_read(item, "needs_packages", _needs_packages), ()),
        shared=shared,
        parameters=_plain_parameters(item) if role.bug and role.bug.is_in_answers else "{}",
        wants_cluster="vllm_cluster" in item.fixturenames,
        needs_values=any(_read(item, "needs_values", lambda: True)),
        needs_timing=any(_read(item, "needs_timing", lambda: True)),
        starts_engines=role.bug is not None or not _STARTERS.isdisjoint(item.fixturenames),
    )


def _plain_parameters(item: pytest.Function) -> str:
    plain = {}
    for name, value in item.callspec.params.items() if hasattr(item, "callspec") else ():
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(value)) == value:
                plain[name] = value
    return json.dumps(plain)


def _read(item: pytest.Item, name: str, parse: Callable[..., T]) -> list[T]:
    """Return the test's markers of this name, nearest first, as `parse` reads their arguments."""
    parsed = []
    for mark in item.iter_markers(name):
        try:
            parsed.append(parse(*mark.args, **mark.kwargs))
        except BadInput as error:
            raise BadInput(f"@pytest.mark.{name}: {error}") from None
        except TypeError as error:
            accepted = ", ".join(inspect.signature(parse).parameters)
            problem = re.sub(r"^\S+\(\) ", "", str(error))
            raise BadInput(f"@pytest.mark.{name} {problem}; it takes ({accepted})") from None
    return parsed


def _role(item: pytest.Item) -> Role:
    roles = [
        *_read(item, "bug", _trigger),
        *_read(item, "control", _control),
        *_read(item, "workaround", _workaround),
    ]
    if len(roles) > 1:
        raise BadInput("a test has one bug, control or workaround marker; write a test for each")
    return roles[0] if roles else Role()


def _trigger(bug: Bug, affects: Releases | None = None, flaky: bool = False) -> Role:
    ranges = _checked(bug).affects if affects is None else parse_releases(affects)
    return Role("trigger", _checked(bug), ranges, flaky=bool(flaky) or bug.flaky)


def _control(bug: Bug) -> Role:
    return Role("control", _checked(bug))


def _workaround(bug: Bug, advice: str) -> Role:
    if not (isinstance(advice, str) and advice.strip()):
        raise BadInput(f"the advice is a sentence that tells a user what to do, not {advice!r}")
    return Role("workaround", _checked(bug), advice=advice)


def _checked(bug: object) -> Bug:
    if not isinstance(bug, Bug):
        raise BadInput(f"give the Bug(...) itself, not {bug!r}")
    return bug


def _needs_vllm(releases: Releases, reason: str | None = None) -> ReleaseNeed:
    return ReleaseNeed(parse_releases(releases), reason)


def _needs_flags(*flags: str) -> tuple[str, ...]:
    if not flags or not all(isinstance(flag, str) and re.fullmatch(r"--\w[\w-]*", flag) for flag in flags):
        raise BadInput(f"give options as they are typed, such as '--mxfp4-layers', not {flags!r}")
    return flags


def _needs_packages(*requirements: str) -> tuple[str, ...]:
    try:
        return tuple(str(PackageRequirement(requirement)) for requirement in requirements)
    except (InvalidRequirement, TypeError):
        raise BadInput(f"give pip requirements, such as 'nixl>=0.7', not {requirements!r}") from None


def _test_name(item: pytest.Function, target: Target | None) -> str:
    name = item.name
    if target is not None:
        # The target's id comes last. pytest may escape its characters, but not its hyphens.
        own_ids = item.callspec.id.split("-")[: -1 - target.id.count("-")]
        name = f"{item.originalname}[{'-'.join(own_ids)}]" if own_ids else item.originalname
    classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([item.path.name, *classes, name])
