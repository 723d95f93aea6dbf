"""Values that a file computes or takes from elsewhere.

A mark with the reason stands in the text for such a value. It is refused only if it reaches the server.
"""

import re

from pytest_vllm_repro.support.errors import BadInput

USE_THE_LOG = "give the running server's start-up log in place of the file"

# The reason is in hexadecimal, so that no splitting or quoting rule applies to it.
_MARK = re.compile("\0([0-9a-f]*)\0")


def unknown(why: str) -> str:
    return f"\0{why.encode(errors='replace').hex()}\0"


def unset(name: str, where: str = "") -> str:
    return unknown(f"the variable {name}{f' on {where}' if where else ''} is not set")


def is_unknown(text: str) -> bool:
    return "\0" in text


def is_wholly_unknown(text: str) -> bool:
    return bool(_MARK.fullmatch(text))


def why_unknown(text: str) -> str:
    found = _MARK.search(text)
    return bytes.fromhex(found[1]).decode() if found else "the file computes it"


def with_reasons(text: str) -> str:
    """Return `text` with each unknown part in words."""
    return _MARK.sub(lambda found: f"({why_unknown(found[0])})", text).replace("\0", "")


def known(text: str, what: str) -> str:
    """Return `text`, or refuse it if a part is unknown."""
    if is_unknown(text):
        why = why_unknown(text)
        raise refusal(f"{what} is not known: {why}", "Export it" if "variable" in why else "Write it out")
    return text


def refusal(problem: str, fix: str) -> BadInput:
    return BadInput(f"{with_reasons(problem)}. {fix}, or {USE_THE_LOG}.")
