"""Hands a `vllm serve` command line to vLLM's own parser and config loader, and starts nothing.

Usage: python -m vllm_repro_preflight REPORT.json {cpu,gpu} serve MODEL [OPTIONS...]
"""

import contextlib
import io
import json
import sys
from collections.abc import Callable
from typing import Any


def main() -> None:
    report, device, *words = sys.argv[1:]
    stage, problem = "import", None
    complaints = io.StringIO()
    try:
        parse, load_config = import_vllm(for_gpu=device == "gpu")
        stage = "arguments"
        with contextlib.redirect_stderr(complaints):
            args = parse(words)
        stage = "config"
        load_config(args)
    except SystemExit:
        problem = complaints.getvalue().rpartition(" error: ")[2].strip() or "the parser exited"
    except Exception as error:
        if isinstance(error, ImportError):  # The build lacks something; that says nothing about the case.
            stage = "import"
        problem = f"{type(error).__name__}: {error}"
    with open(report, "w", encoding="utf-8") as file:
        json.dump({"stage": stage, "problem": problem}, file)


def import_vllm(for_gpu: bool) -> tuple[Callable[[list[str]], Any], Callable[[Any], object]]:
    from vllm import platforms

    if not platforms.current_platform.device_type:  # A GPU wheel, on a host with no GPU.
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()
    if for_gpu and platforms.current_platform.is_cpu():
        # What only a CPU cannot do is no fault of a case that is meant for GPUs.
        type(platforms.current_platform).check_and_update_config = staticmethod(accept_for_gpu)

    from vllm.engine.arg_utils import AsyncEngineArgs, FlexibleArgumentParser
    from vllm.entrypoints.cli.serve import cmd_init
    from vllm.usage.usage_lib import UsageContext

    parser = FlexibleArgumentParser(prog="vllm")
    [serve] = cmd_init()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(words: list[str]) -> Any:
        args = parser.parse_args(words)
        serve.validate(args)
        args.model = args.model_tag or args.model
        return args

    def load_config(args: Any) -> object:
        return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)

    return parse, load_config


def accept_for_gpu(config: Any) -> None:
    # Older releases leave the block size to the platform.
    config.cache_config.block_size = config.cache_config.block_size or 16


if __name__ == "__main__":
    main()
