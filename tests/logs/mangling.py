"""What happens to a log between an engine and a bug report. Each function takes text and returns text."""

import html
import json
import re

_PROCESS = re.compile(r"^\(\w+ pid=\d+\)", re.MULTILINE)
_LOGGER = r"[A-Z]+ \d\d-\d\d \d\d:\d\d:\d\d \[?[\w./]+:\d+\]"


def _each_line(change):
    return lambda text: "".join(f"{change(number, line)}\n" for number, line in enumerate(text.split("\n")))


def _prefixed(prefix):
    return _each_line(lambda number, line: prefix.format(s=number // 50 % 60, n=number) + line)


def _coloured(escape):
    def mangle(text):
        plain = re.sub(r"\x1b\[[\d;]*m", "", text)
        return _PROCESS.sub(lambda found: f"{escape}[1;36m{found[0]}{escape}[0;0m", plain)

    return mangle


def lose_indentation(text):
    return "\n".join(re.sub(r" +", " ", line).strip(" ") for line in text.split("\n"))


def lose_newlines(text):
    return re.sub(r"\s+", " ", text)


def lose_prefixes(text):
    return re.sub(rf"(?m)^(?:\S*\(\w+ pid=\d+\)\S* )?(?:(?=ERROR){_LOGGER} ?)?", "", text)


def typographic(text):
    text = re.sub(r'"([^"\n]*)"', "\u201c\\1\u201d", text)
    text = re.sub(r"(?<!\w)'", "\u2018", text).replace("'", "\u2019")
    return text.replace(" --", " \u2013").replace("...", "\u2026")


def markdown_escapes(text):
    return re.sub(r"([_*\[\]])", r"\\\1", text)


def rendered_markdown(text):
    """A forum shows `__init__` in bold and takes `<module>` for a tag."""
    return re.sub(r"<[a-z][a-z ]*>", "", re.sub(r"\b__([a-z]+)__\b", r"**\1**", text))


def prose_around(text):
    return (
        "Hi all, it's been failing since we upgraded and I don't see why. Here's what I get:\n\n"
        f"```\n{text}\n```\n\nAny ideas? I've seen people mention a ValueError but that isn't it. Thanks!\n"
    )


def docker_json(text):
    lines = text.split("\n")
    return "\n".join(json.dumps({"log": f"{line}\n", "stream": "stderr", "time": "2026"}) for line in lines)


PREFIXES = {
    "compose": _prefixed("vllm-server-1  | "),
    "compose-timestamps": _prefixed("vllm_1 | 2026-03-05T17:47:{s:02}.{n:09}Z "),
    "kubectl": _prefixed("[pod/llm-7d9c5b6f4-x2x8q/vllm] "),
    "kubectl-timestamps": _prefixed("[pod/llm-0/vllm] 2026-03-05T17:47:{s:02}.{n:09}+01:00 "),
    "cri": _prefixed("2026-03-05T17:47:{s:02}.{n:09}Z stderr F "),
    "stern": _prefixed("llm-7d9c5b6f4-x2x8q server "),
    "journald": _prefixed("Mar 05 17:47:{s:02} gpu-node-3 vllm[4121]: "),
    "journald-iso": _prefixed("2026-03-05T17:47:{s:02}+0000 node3 python3[4121]: "),
    "actions": _prefixed("2026-03-05T17:47:{s:02}.{n:07}Z "),
    "gh-run-view": _prefixed("gpu tests\tRun server\t2026-03-05T17:47:{s:02}.{n:07}Z "),
    "buildkite": _prefixed("[2026-03-05T17:47:{s:02}Z] "),
    "srun": _prefixed(" 0: "),
    "ray": _prefixed("\x1b[36m(ServeReplica:llm:Server pid=771, ip=192.0.2.7)\x1b[0m "),
    "quoted-reply": _prefixed("> "),
    "indented": _prefixed("    "),
}
MANGLES = {
    **PREFIXES,
    "colour": _coloured("\x1b"),
    "colour-caret": _coloured("^["),
    "colour-forum": _coloured("e"),
    "colour-lost-escape": _coloured(""),
    "colour-replacement": _coloured("\ufffd"),
    "colour-syslog": _coloured("#033"),
    "colour-spelled": _coloured("\\x1b"),
    "lost-indentation": lose_indentation,
    "lost-newlines": lose_newlines,
    "lost-prefixes": lose_prefixes,
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "typographic": typographic,
    "markdown-escapes": markdown_escapes,
    "rendered-markdown": rendered_markdown,
    "html": html.escape,
    "prose": prose_around,
    "crlf": lambda text: text.replace("\r\n", "\n").replace("\n", "\r\n"),
    "docker-json": docker_json,
    "forum": lambda text: prose_around(lose_newlines(markdown_escapes(typographic(rendered_markdown(text))))),
    "compose-lost-newlines": lambda text: lose_newlines(PREFIXES["compose"](text)),
    "journald-lost-newlines": lambda text: lose_newlines(PREFIXES["journald"](text)),
    "bare-lost-newlines": lambda text: lose_newlines(lose_prefixes(text)),
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
