"""The development environment does not change with a new release of a dependency."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.workflows.runner import ROOT


def test_every_dependency_is_pinned_to_a_version_that_it_allows_and_to_no_address():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["dev"]
    lines = (ROOT / "requirements-dev.lock").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pinned = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}

    assert [pin.name for pin in pins if pin.url] == []
    for requirement in map(Requirement, wanted + settings["build-system"]["requires"]):
        version = pinned.get(canonicalize_name(requirement.name))
        assert version, f"{requirement} is not locked: run `make lock`"
        assert version in requirement.specifier, "run `make lock`"
