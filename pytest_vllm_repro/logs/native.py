"""Deaths that leave no Python traceback: signals, C++ aborts, GPU faults, the OOM killer and argparse."""

import re
from collections.abc import Iterable, Iterator

from pytest_vllm_repro.logs.cause import Frame
from pytest_vllm_repro.logs.text.lines import CLASS_ENDING, FRAME, Line
from pytest_vllm_repro.logs.tracebacks import MESSAGE_CHARS, ExceptionChain, Raised, add_report

REJECTED = "SystemExit"
KERNEL_ASSERTION = "CUDA error"
"""Stands for the exception's class where the text has only the line that the kernel printed."""

_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Killed": "SIGKILL",
    "Illegal hardware instruction": "SIGILL",  # zsh's words
    "Abort": "SIGABRT",
}
_SIGNAL = "|".join(_SIGNALS)
_ENGINE_PROCESS = r"(?i:vllm|python|pt_main|ray)"
_OOM_KILLS = (
    r"(?:Memory cgroup o|O)ut of memory: Kill(?:ed)? process \d+",
    r"(?:Reason: +|\"reason\": ?\"|reason: |\d/\d +)OOMKilled|OOMKilled\"?[:=] ?true|^OOMKilled$",
    r"A process of this unit has been killed by the OOM killer|Failed with result 'oom-kill'",
    rf"Detected \d+ oom[-_]kill event|oom-kill:constraint=\S*task={_ENGINE_PROCESS}",
)
# The class or signal, and the pattern whose match begins the message.
_DEATHS = [
    (name, re.compile(pattern))
    for name, pattern in (
        ("SIGSEGV", r"(?:!+ )?Segfault encountered"),
        ("DistBackendError", r"Watchdog caught collective operation timeout"),
        ("DistBackendError", r"(?:Process group|NCCL) watchdog thread terminated with exception"),
        ("DistBackendError", r"ProcessGroupNCCL's watchdog got stuck"),
        ("SIGABRT", r"Memory access fault by GPU|HW Exception by GPU|Queue \S+ aborting with error"),
        (
            "SIGABRT",
            r"^(?:double free or corruption|(?:free|malloc|munmap_chunk)\(\): |corrupted (?:size|double))",
        ),
        ("SIGABRT", r"^LLVM ERROR: |^terminate called without an active exception"),
        ("SIGABRT", r"(?<=: )(?<!\] )Assertion `.{1,1000}' failed\.|^Assertion failed: .+ \(\S+:\d+\)$"),
        ("SIGABRT", r"\*\*\* (?:stack smashing|buffer overflow) detected \*\*\*"),
        ("SIGSEGV", rf"{_ENGINE_PROCESS}\S{{0,15}}\[\d+\]: segfault at "),
        ("SIGILL", rf"{_ENGINE_PROCESS}\S{{0,15}}\[\d+\] trap invalid opcode"),
        *(("SIGKILL", pattern) for pattern in _OOM_KILLS),
    )
]
_SIGNAL_REPORTS = re.compile(
    rf"Fatal Python error: (?P<python>{_SIGNAL})"
    rf"|(?:Caught|exited on) signal \d+ \((?P<ucx>{_SIGNAL})"
    r"|\*\*\* (?P<named>SIG(?:SEGV|ABRT|BUS|ILL|FPE)) received"
    r"|Main process exited, code=(?:dumped|killed), status=\d+/(?P<systemd>SEGV|ABRT|BUS|ILL|FPE)\b"
    r"|(?:: line \d+: +\d+ |^zsh: |^srun: .+ tasks? [\d,-]+: |^\[\d+\] *[+-]? +(?:\d+ )?)"
    rf"(?P<shell>(?i:{_SIGNAL}))\b"
    # A progress bar leaves its line open, so the shell's word lands behind it.
    rf"|(?P<dumped>{_SIGNAL}) \(core dumped\)|(?:^|(?:/s|/it)\] ?)(?P<alone>{_SIGNAL})$"
)
_TERMINATE = re.compile(r"terminate called after throwing an instance of '([^']{1,200})'")
_LIBCXX_TERMINATE = re.compile(r"terminating (?:due to|with) uncaught exception of type ([\w:]{1,200}): (.*)")
_WHAT = re.compile(r"what\(\): +(.*)")
_ARGPARSE = re.compile(
    r"(?:vllm|serve|\.py|api_server|cli\.main): error: (?P<message>.+)"
    r"|(?:^|: )error: (?P<sure>(?:unrecognized arguments|the following arguments are"
    r"|argument -|ambiguous option).+)"
)
_MENTION = re.compile(
    rf"(?<![\w.])(?<!except )(?<!from )(?:\w{{1,40}}\.){{0,8}}([A-Z]\w{{1,60}}{CLASS_ENDING})(?:'>;|:) +"
    # A backtick ends the quotation, unless it opens a name inside the message.
    r"((?:[^`]|(?<=[ (])`[^`\s][^`]{0,80}`)+)"
)
_MENTIONED_GPU_FAULT = re.compile(r"`CUDA error: ([^`]+)`|(?<=[a-z] )`?CUDA_ERROR_ILLEGAL_ADDRESS")
_WORTH_A_LOOK = re.compile(
    r"fault|atchdog|HW Exc|free|alloc|chunk|corrupted|LLVM|terminat|[Ii]ll|OOM|oom|Fatal|signal"
    r"|\* SIG|[Aa]bort|[Bb]us e|[Ff]loating|what\(|rror[:']|failed|detected \*|ILLEGAL|opcode|code=[dk]"
)
# glibc's assert ends its condition with a quote. A kernel's ends it with a backtick, and Python then raises.
_IN_A_KERNEL = re.compile(
    r"(?:(?:\.cuh?:\d+:|thread: \[[\d,]+\]).*?Assertion|Device-side assertion|Assertion(?= `[^`]*` failed))"
    r" [`'](?P<condition>.*)[`'] failed"
)
_LINES_OF_AN_ASSERTION = 4
_FRAME = re.compile(FRAME)
_STACK_LINES = 400


def with_whole_assertions(lines: Iterable[Line]) -> Iterator[Line]:
    """Rejoin a failed assertion that was broken across lines."""
    held: list[Line] = []
    for line in lines:
        if held or ("Assertion `" in line.text and "failed" not in line.text.rpartition("Assertion `")[2]):
            held.append(line)
            if re.search(r"(?:^|[`'] ?)failed", line.text.lstrip()) and held[1:]:
                yield held[0]._replace(text=" ".join(part.text.strip() for part in held))
                held = []
            elif len(held) == _LINES_OF_AN_ASSERTION:
                yield from held
                held = []
        else:
            yield line
    yield from held


class NativeCollector:
    def __init__(self) -> None:
        self.reports: list[ExceptionChain] = []
        self.mentions: list[ExceptionChain] = []
        """Exceptions that are quoted inside a sentence."""
        self.kernel_assertions: list[ExceptionChain] = []
        self._stack_lines_left = 0
        self._in_current_thread = False
        self._awaits_what: Raised | None = None

    def feed(self, line: Line) -> None:
        text = line.text.strip()[:MESSAGE_CHARS]
        if self._stack_lines_left:
            self._read_stack(line, text)
        if not _WORTH_A_LOOK.search(text) or (line.level in ("INFO", "DEBUG") and line.logger):
            return
        if found := _TERMINATE.search(text):
            self._awaits_what = self._add(found[1].split("<")[0].rpartition("::")[2], found[0], line)
        if self._awaits_what and (what := _WHAT.search(text)):
            self._awaits_what.message, self._awaits_what = what[1], None
        elif not found:
            self._read_death(line, text)

    def _read_death(self, line: Line, text: str) -> None:
        if "ssertion " in text and (found := _IN_A_KERNEL.search(text)):
            raised = Raised(KERNEL_ASSERTION, f"a device-side assert failed: {found['condition']}", line)
            self.kernel_assertions = self.kernel_assertions or [ExceptionChain([raised], quoted=True)]
            return
        for name, pattern in _DEATHS:
            if found := pattern.search(text):
                self._add(name, text[found.start() :].strip("! "), line)
                return
        if found := _LIBCXX_TERMINATE.search(text):
            self._add(found[1].rpartition("::")[2], found[2], line)
        elif line.level == "CRITICAL" and line.logger and text.startswith("Check failed: "):
            self._add("SIGABRT", text, line)
        elif found := _SIGNAL_REPORTS.search(text):
            said = found[found.lastgroup or 0]
            if signal := _SIGNALS.get(said.capitalize()):
                self._add(signal, said.capitalize(), line)
            else:
                self._add(f"SIG{said.removeprefix('SIG')}", text[found.start() :], line)
        elif found := _ARGPARSE.search(text):
            self._add(REJECTED, found["message"] or found["sure"], line)
        elif line.level in (None, "ERROR") and not (line.logger or line.writer.pid):
            self._read_mention(line, text)

    def _read_mention(self, line: Line, text: str) -> None:
        if (found := _MENTION.search(text)) and found.start():
            raised = Raised(found[1], found[2].strip(), line)
        elif not found and (found := _MENTIONED_GPU_FAULT.search(text)):
            raised = Raised(KERNEL_ASSERTION, found[1] or "an illegal memory access was encountered", line)
        else:
            return
        add_report(self.mentions, ExceptionChain([raised], quoted=True))

    def _add(self, name: str, message: str, line: Line) -> Raised:
        raised = Raised(name, message, line)
        add_report(self.reports, ExceptionChain([raised], native=True))
        self._stack_lines_left = _STACK_LINES
        self._in_current_thread = "Segfault encountered" in message
        return raised

    def _read_stack(self, line: Line, text: str) -> None:
        """Add a signal handler's frames. It prints the innermost first, and may print every thread."""
        self._stack_lines_left -= 1
        raised = self.reports[-1].chain[0]
        if not text or line.logger or line.writer != raised.line.writer:
            return
        if text.startswith(("Current thread 0x", "Stack (most recent call first)")):
            self._in_current_thread = True
        elif self._in_current_thread and (frame := _FRAME.match(text)):
            raised.frames.insert(0, Frame(frame["file"], int(frame["line"]), frame["function"] or "?"))
        elif raised.frames:
            self._stack_lines_left = 0
