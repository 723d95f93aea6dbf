"""Hands a `vllm serve` command line to vLLM's own parser and config loader, and starts nothing.

Usage: python -m vllm_repro_preflight REPORT.json {cpu,gpu,flags,options} serve MODEL [OPTIONS...]

`cpu` and `gpu` ask whether the command line is accepted for that device; `flags` asks for all options,
and `options` for those that a hunt may add to this command line.
"""

import argparse
import contextlib
import importlib
import io
import json
import runpy
import sys
from collections.abc import Callable
from typing import Any

# The API server checks the names of parsers only as it starts. Releases keep that check in different places.
SERVER_MODULES = ("vllm.entrypoints.common.cli_args", "vllm.entrypoints.openai.api_server")


class FoundFlags(BaseException):
    """Ends vLLM's command before it acts."""


def main() -> None:
    report, question, *words = sys.argv[1:]
    lists: dict[str, Callable[[list[str]], object]] = {"flags": list_flags, "options": list_options}
    answer = lists[question](words) if question in lists else check(question, words)
    with open(report, "w", encoding="utf-8") as file:
        json.dump(answer, file)


def list_flags(words: list[str]) -> list[str]:
    """Run vLLM's own command up to its parser. Its `--help` leaves options out."""
    parse = argparse.ArgumentParser.parse_known_args

    def intercept(parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        if "--port" in parser._option_string_actions:
            raise FoundFlags(*parser._option_string_actions)
        return parse(parser, *args, **kwargs)

    with contextlib.suppress(ImportError):
        ensure_platform()
    setattr(argparse.ArgumentParser, "parse_known_args", intercept)  # noqa: B010
    sys.argv[1:] = words
    try:
        runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
    except FoundFlags as found:
        return list(found.args)
    sys.exit("vllm serve ended without parsing its options")


def list_options(words: list[str]) -> object:
    parser, parse, load_config = import_vllm(for_gpu=False)
    options = importlib.import_module("vllm_repro_options")
    return options.accepted_options(parser, lambda more: load_config(parse([*words, *more])))


def check(device: str, words: list[str]) -> dict[str, object]:
    stage, problem = "import", None
    complaints = io.StringIO()
    try:
        _, parse, load_config = import_vllm(for_gpu=device == "gpu")
        stage = "arguments"
        with contextlib.redirect_stderr(complaints):
            args = parse(words)
        stage = "config"
        load_config(args)
        check_parser_names(args)
    except SystemExit:
        problem = complaints.getvalue().rpartition(" error: ")[2].strip() or "the parser exited"
    except Exception as error:
        if isinstance(error, ImportError):  # The build lacks something; that says nothing about the case.
            stage = "import"
        problem = f"{type(error).__name__}: {error}"
    return {"stage": stage, "problem": problem}


def ensure_platform() -> Any:
    from vllm import platforms

    if not platforms.current_platform.device_type:  # A GPU wheel, on a host with no GPU.
        from vllm.platforms.cpu import CpuPlatform

        platforms.current_platform = CpuPlatform()
    return platforms.current_platform


def import_vllm(for_gpu: bool) -> tuple[Any, Callable[[list[str]], Any], Callable[[Any], object]]:
    platform = ensure_platform()
    if for_gpu and platform.is_cpu():
        # What only a CPU cannot do is no fault of a case that is meant for GPUs.
        if not hasattr(platform, "check_and_update_config"):
            raise ImportError(f"vLLM's {type(platform).__name__} has no check_and_update_config")
        type(platform).check_and_update_config = staticmethod(accept_for_gpu)

    from vllm.engine.arg_utils import AsyncEngineArgs, FlexibleArgumentParser
    from vllm.entrypoints.cli.serve import cmd_init
    from vllm.usage.usage_lib import UsageContext

    parser = FlexibleArgumentParser(prog="vllm")
    [serve] = cmd_init()
    serve_parser = serve.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(words: list[str]) -> Any:
        args = parser.parse_args(words)
        serve.validate(args)
        args.model = args.model_tag or args.model
        return args

    def load_config(args: Any) -> object:
        return AsyncEngineArgs.from_cli_args(args).create_engine_config(UsageContext.OPENAI_API_SERVER)

    return serve_parser, parse, load_config


def check_parser_names(args: Any) -> None:
    for name in SERVER_MODULES:
        try:
            server = importlib.import_module(name)
        except ModuleNotFoundError:
            continue
        if hasattr(server, "validate_api_server_args"):
            if hasattr(server, "init_parser_plugin"):
                server.init_parser_plugin(args)
            else:
                if args.tool_parser_plugin:
                    server.ToolParserManager.import_tool_parser(args.tool_parser_plugin)
                if getattr(args, "reasoning_parser_plugin", None):
                    server.ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
            # Without this switch vLLM would ignore a misspelt name.
            args.enable_auto_tool_choice = bool(args.tool_call_parser)
            server.validate_api_server_args(args)
            return
    if any(vars(args).get(name) for name in ("tool_call_parser", "reasoning_parser")):
        raise ImportError(f"none of {', '.join(SERVER_MODULES)} has validate_api_server_args")


def accept_for_gpu(config: Any) -> None:
    # Older releases leave the block size to the platform.
    config.cache_config.block_size = config.cache_config.block_size or 16


if __name__ == "__main__":
    main()
