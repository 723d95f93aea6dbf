"""Splits off the options of a program that starts another one, such as `sudo`, `srun` or `docker run`."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

# Docker's and Podman's options that take no value.
_DOCKER_SWITCHES = """-d -i -t -P -q --detach --disable-content-trust --env-host --help --http-proxy --init
    --interactive --no-healthcheck --no-hostname --no-hosts --oom-kill-disable --passwd --privileged
    --publish-all --quiet --read-only --read-only-tmpfs --replace --rm --rmi --rootfs --sig-proxy --tls-verify
    --tty --unsetenv-all --use-api-socket""".split()


def leading_options(
    words: Sequence[str], switches: Collection[str]
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return each leading option with its value, and the words that follow them.

    An option takes a value unless it is among `switches` or a long option follows it.
    """
    options: list[tuple[str, str]] = []
    rest = list(reversed(words))
    while rest and rest[-1].startswith("-") and (word := rest.pop()) != "--":
        if word.startswith("--"):
            name, is_joined, value = word.partition("=")
        else:
            at = 1
            while f"-{word[at : at + 1]}" in switches and word[at + 1 : at + 2] not in ("", "="):
                options.append((f"-{word[at]}", ""))
                at += 1
            name, is_joined = f"-{word[at : at + 1]}", word[at + 1 :]
            value = is_joined.removeprefix("=")
        if not is_joined and name not in switches and rest and not re.match(r"--\w[\w-]*(?:=|$)", rest[-1]):
            value = rest.pop()
        options.append((name, value))
    return options, rest[::-1]


def docker_run_options(words: Sequence[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Split the words after `docker run` into its options, and the image with its command."""
    return leading_options(words, _DOCKER_SWITCHES)
