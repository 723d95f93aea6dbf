"""Lists the public surface, one name to a line. `python -m tests.released.surface` prints it."""

import inspect
import re
from pathlib import Path

import pytest
from typer.main import get_command

import pytest_vllm_repro as package
from pytest_vllm_repro.cli.main import app
from pytest_vllm_repro.guest.replay.endpoint import Stream
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.plugin import fixtures
from pytest_vllm_repro.plugin.options import MARKERS, add_options
from pytest_vllm_repro.trial.comparison import Comparison

PACKAGE = Path(package.__file__).parent


def of_command(name, command):
    yield name
    yield from (f"{name} {option}" for given in command.params for option in given.opts if option[0] == "-")
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {inner}", subcommand)


def of_callable(name, function):
    """A parameter's line has its default, and its place if it can be given by that."""
    yield name
    for place, given in enumerate(inspect.signature(function).parameters.values()):
        if given.name != "self" and not given.name.startswith("_"):
            default = "" if given.default is given.empty else f"={given.default!r}"
            yield f"{name}({'' if given.kind >= given.KEYWORD_ONLY else f'{place}: '}{given.name}{default})"


def of_class(kind):
    yield kind.__name__
    for name in dir(kind):
        member = getattr(kind, name)
        if not name.startswith("_") and name not in dir(Stream.__base__):
            is_method = inspect.isfunction(member)
            yield from (
                of_callable(f"{kind.__name__}.{name}", member) if is_method else [f"{kind.__name__}.{name}"]
            )


def surface():
    yield from of_command("vllm-repro", get_command(app))
    parser = pytest.Parser(_ispytest=True)
    add_options(parser)
    yield from (
        f"pytest {name}" for group in parser._groups for option in group.options for name in option.names()
    )
    yield from (f"ini {name}" for name in parser._inidict)
    yield from (f"marker {re.match(r'[a-z_]+', marker)[0]}" for marker in MARKERS)
    yield from of_callable("marker gpu", Requirement)
    yield from (f"fixture {name}" for name in dir(fixtures) if name.startswith("vllm_"))
    for prefix, module in (("", package), ("models.", package.models)):
        for name in module.__all__:
            if callable(member := getattr(module, name)) and name not in ("Engine", "Pair"):
                yield from of_callable(prefix + name, member)
    for kind in (
        package.Engine,
        package.Pair,
        package.Load,
        package.models.GeneratedModel,
        Stream,
        Comparison,
    ):
        yield from of_class(kind)
    for file in (*PACKAGE.rglob("*.py"), *PACKAGE.parent.glob("cases/*.py")):
        yield from (
            f"variable {name}" for name in re.findall(r"PYTEST_VLLM_REPRO_\w+", file.read_text("utf-8"))
        )


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
