"""The `vllm-repro` command: arguments and printing, one module per subcommand."""

import sys

from pytest_vllm_repro.support.output import emit_json, redacted_streams, say


def start() -> None:
    """Plain triage is answered here, since loading the option parser takes longer than reading a log."""
    with redacted_streams():
        match [word for word in sys.argv[1:] if word != "--json"]:
            case ["triage", log] if log == "-" or not log.startswith("-"):
                _triage(log, as_json="--json" in sys.argv)
            case _:
                from pytest_vllm_repro.cli.main import main

                main()


def _triage(log: str, *, as_json: bool) -> None:
    from pytest_vllm_repro.support.errors import BadInput, ReproError
    from pytest_vllm_repro.triage.answer import TriageAnswer
    from pytest_vllm_repro.triage.inputs import read_logs

    try:
        answer = TriageAnswer(read_logs(log), named=log)
        if as_json:
            emit_json(answer.to_json())
        else:
            print(answer, flush=True)
    except ReproError as error:
        say(f"vllm-repro: {error}")
        sys.exit(2 if isinstance(error, BadInput) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
