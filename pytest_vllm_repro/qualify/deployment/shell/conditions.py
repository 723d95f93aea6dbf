"""Decides `test`, `[ ]` and `[[ ]]` where their operands are known."""

import operator
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pytest_vllm_repro.qualify.deployment.service import Service
from pytest_vllm_repro.qualify.deployment.shell.words import Word
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FILE_TESTS = {"-e": os.path.exists, "-f": os.path.isfile, "-r": os.path.exists, "-d": os.path.isdir}


def decide(words: Sequence[Word], service: Service, *, has_patterns: bool) -> bool | None:
    """Return None for a test that only the real host can decide."""
    texts = [word.text for word in words]
    if len(texts) > 40 or {"(", ")"} & set(texts):
        return None
    for joiners, deciding in ((("||", "-o"), True), (("&&", "-a"), False)):
        if len(texts) > 2 and (
            at := next((at for at, text in enumerate(texts) if at and text in joiners), 0)
        ):
            sides = [
                decide(side, service, has_patterns=has_patterns) for side in (words[:at], words[at + 1 :])
            ]
            return deciding if deciding in sides else None if None in sides else not deciding
    if texts[:1] == ["!"] and texts[1:]:
        result = decide(words[1:], service, has_patterns=has_patterns)
        return None if result is None else not result
    if any(map(is_unknown, texts)):
        return None
    match texts:
        case [] | [_]:
            return any(texts)
        case ["-n" | "-z" as test, text]:
            return bool(text) == (test == "-n")
        case [test, path] if test in _FILE_TESTS:
            return _file_test(test, path, service)
        case [left, "=" | "==" | "!=" as test, right]:
            is_equal = matches(left, words[2]) if has_patterns else left == right
            return None if is_equal is None else is_equal == (test != "!=")
        case [left, test, right] if test in _COMPARISONS and re.fullmatch(
            r"(?:-?(?:0|[1-9]\d{0,17}) ){2}", f"{left} {right} "
        ):
            return bool(_COMPARISONS[test](int(left), int(right)))
    return None


def matches(text: str, pattern: Word) -> bool | None:
    if pattern.pattern == "*":
        return True
    is_extended = re.search(r"\[[:^]|[?*+@!]\(", pattern.pattern) or len(text + pattern.text) > 1000
    return None if is_unknown(text + pattern.text) or is_extended else fnmatchcase(text, pattern.pattern)


def _file_test(test: str, path: str, service: Service) -> bool | None:
    """Decide a test of a file beside the deployment. Any other path may differ on the real host."""
    if not path:
        return False
    if (written := service.written_to(path)) is not None:
        return None if is_unknown(written) else test != "-d"
    file = service.on_this_host(path)
    if file and file.is_relative_to(service.folder) and service.folder.parent != service.folder:
        return bool(_FILE_TESTS[test](file))
    is_spelled_out = (found := service.mount_over(path)) and found[1] in found[0].files
    return test != "-d" if is_spelled_out or (file and os.path.isfile(file) and found) else None
