"""Reads the lengths of the fatal batch from the scheduler's state, which vLLM dumps as its engine dies."""

import re

from pytest_vllm_repro.facts import failures

_MOST_REQUESTS = 1024
_NEW = re.compile(failures.NEW_PROMPT_LENGTH + r"(\d{1,7})\b")
_RUNNING = re.compile(failures.RUNNING_LENGTHS + r"\[([\d, ]{1,9000})")


def lengths_in(dump: str) -> tuple[int, ...]:
    """Return the prompt length of each new request, and how far each running one had come."""
    running = (number for found in _RUNNING.findall(dump) for number in re.findall(r"\b\d{1,7}\b", found))
    return tuple(filter(None, map(int, [*_NEW.findall(dump), *running])))[:_MOST_REQUESTS]
