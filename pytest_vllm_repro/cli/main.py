"""The `vllm-repro` command. Exit status: 0 done, 1 a finding or a blocked test, 2 bad usage or input."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from pytest_vllm_repro.cli.bisect import bisect
from pytest_vllm_repro.cli.builds import builds
from pytest_vllm_repro.cli.cases import cases
from pytest_vllm_repro.cli.doctor import doctor
from pytest_vllm_repro.cli.exec import exec_command
from pytest_vllm_repro.cli.hunt import hunt
from pytest_vllm_repro.cli.matrix import matrix
from pytest_vllm_repro.cli.qualify import qualify
from pytest_vllm_repro.cli.reduce import reduce
from pytest_vllm_repro.cli.run import run
from pytest_vllm_repro.cli.triage import triage
from pytest_vllm_repro.cli.verify import verify
from pytest_vllm_repro.support.errors import BadInput, ReproError
from pytest_vllm_repro.support.output import redacted_streams, say

app = typer.Typer(
    help="Reproduce vLLM bugs on real engines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(run)
for command in (cases, doctor, matrix, bisect, verify, triage, reduce, qualify, hunt):
    app.command()(command)
app.command("exec", context_settings={"allow_interspersed_args": False})(exec_command)
app.add_typer(builds, name="builds")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"vllm-repro {importlib.metadata.version('pytest-vllm-repro')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="vllm-repro")
    except ReproError as error:
        say(f"vllm-repro: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__":
    with redacted_streams():
        main()
