"""Runs a script as `python SCRIPT` would: python -m vllm_repro_script FOLDER SCRIPT [ARGUMENT...]

Each process keeps a file in FOLDER that says what it is doing. `replay/progress.py` reads them.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import io
import json
import os
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

ENDED = "vllm-repro: the script's own code has ended"
_SCRIPT_VARIABLE = "REPRO_SCRIPT"
# Every request and every token of `LLM` and `AsyncLLM` passes through it, in the script's own process.
OUTPUTS_MODULE = "vllm.v1.engine.output_processor"
# Either of these makes an `OutputProcessor`, so by the end of its import that has been loaded.
_FRONT_ENDS = ("vllm.v1.engine.llm_engine", "vllm.v1.engine.async_llm")
COUNTED_METHODS = ("add_request", "process_outputs", "abort_requests")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class _Status:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.facts: dict[str, Any] = {}
        os.makedirs(folder, exist_ok=True)

    def note(self, **facts: object) -> None:
        if any(self.facts.get(name) != value for name, value in facts.items()):
            self.facts.update(facts)
            path = os.path.join(self._folder, f"{os.getpid()}.json")
            with contextlib.suppress(OSError):
                with open(f"{path}.new", "w") as file:
                    json.dump(self.facts, file)
                os.replace(f"{path}.new", path)


class _NoInput(io.RawIOBase):
    def __init__(self, status: _Status) -> None:
        self._status = status

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any) -> int:
        self._status.note(wants_input=True)
        return 0


class _Imports:
    """An import hook that finds nothing of its own."""

    def __init__(self, status: _Status) -> None:
        self._status = status
        self._is_finding = False

    def find_spec(self, name: str, *_: object) -> Any:
        if name == "vllm":
            self._status.note(uses_vllm=True)
        if name != OUTPUTS_MODULE or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec:
            spec.loader.exec_module = functools.partial(self._load, spec.loader.exec_module)
        return spec

    def _load(self, execute: Callable[[object], None], module: object) -> None:
        execute(module)
        _count_outputs(module, self._status)


def _count_outputs(module: Any, status: _Status) -> None:
    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(processor: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(processor, *args, **kwargs)
            # Each of the three takes first what has come: a request, outputs, or the ids to abort.
            steps = status.facts.get("steps", 0) + bool(next(iter([*args, *kwargs.values()]), None))
            status.note(steps=steps, pending=bool(processor.has_unfinished_requests()))
            return result

        return wrapper

    processor = getattr(module, "OutputProcessor", None)
    # Without these the script could hang unseen, so their absence ends the trial.
    if missing := [
        name for name in (*COUNTED_METHODS, "has_unfinished_requests") if not hasattr(processor, name)
    ]:
        status.note(cannot_count=f"{OUTPUTS_MODULE}.OutputProcessor.{missing[0]}")
        return
    for name in COUNTED_METHODS:
        setattr(processor, name, counting(getattr(processor, name)))


def _parse(path: str) -> ast.Module:
    with open(path, "rb") as file:
        tree = ast.parse(file.read(), path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) and node.value.value:
            key = getattr(node.targets[0], "slice", None)
            if isinstance(key, ast.Constant) and key.value in _DEVICE_VARIABLES and key.value in os.environ:
                # The reporter's card numbers would take it off the devices that it was given.
                key.value = f"IGNORED_{key.value!s}"
    return tree


def _run(path: str) -> None:
    tree = _parse(path)
    script = types.ModuleType("__main__")
    script.__file__ = os.environ[_SCRIPT_VARIABLE] = path
    tests = (node.test for node in tree.body if isinstance(node, ast.If))
    if not any(getattr(node, "id", None) == "__name__" for test in tests for node in ast.walk(test)):
        # A spawned worker would run all of it again. With this, it runs the end of this file.
        script.__spec__ = sys.modules["__main__"].__spec__
    sys.modules["__main__"] = sys.modules["__mp_main__"] = script
    exec(compile(tree, path, "exec", dont_inherit=True), vars(script))


def _define(path: str, names: dict[str, Any]) -> None:
    """Run only the script's definitions, since a worker may be sent one of its classes or functions."""
    for node in _parse(path).body:
        calls = any(isinstance(part, ast.Call) for part in ast.walk(node))
        if isinstance(node, _DEFINITIONS) or (isinstance(node, (ast.Assign, ast.AnnAssign)) and not calls):
            with contextlib.suppress(Exception):
                exec(compile(ast.Module([node], []), path, "exec", dont_inherit=True), names)


def _main() -> None:
    status = _Status(sys.argv[1])
    sys.argv = sys.argv[2:]
    path = os.path.abspath(sys.argv[0])
    # Last, or a vLLM checkout beside the script would stand in for the build.
    sys.path.append(os.path.dirname(path))
    sys.stdin = io.TextIOWrapper(io.BufferedReader(_NoInput(status)))
    sys.meta_path.insert(0, _Imports(status))
    if "vllm" in sys.modules:  # A warm start.
        status.note(uses_vllm=True)
    if OUTPUTS_MODULE in sys.modules:
        _count_outputs(sys.modules[OUTPUTS_MODULE], status)
    try:
        _run(path)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _report(error, status)
            sys.exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
    if OUTPUTS_MODULE not in sys.modules and any(name in sys.modules for name in _FRONT_ENDS):
        status.note(cannot_count=OUTPUTS_MODULE)
    os.write(2, f"\n{ENDED}\n".encode())
    status.note(ended=True)


def _report(error: BaseException, status: _Status) -> None:
    below = error.__traceback__
    while below and below.tb_frame.f_globals is globals():
        below = below.tb_next
    traceback.print_exception(type(error), error, below)
    frames = [(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_tb(below)]
    status.note(raised={"exception": type(error).__name__, "message": str(error), "frames": frames})


if __name__ == "__main__":
    _main()
elif __name__ == "__mp_main__":
    _define(os.environ[_SCRIPT_VARIABLE], globals())
