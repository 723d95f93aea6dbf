"""`vllm serve` in miniature: an API server and a core process, with the real one's log shapes and lies.

An action is given as a request's prompt, or for start-up in STANDIN_START:

    crash[:CLASS:MESSAGE]  the core dies with that exception; the server then exits 0
    crash-below:VERSION    the same, but only on builds older than VERSION
    crash-every:N:FILE     the same, on every Nth time; FILE keeps the count
    hang                   no reply, while /health says 200 and the log chatters
    slow:SECONDS           a long generation that produces tokens
    prefill:SECONDS        a long prompt, for which only the KV cache's usage grows
    thrash                 the cache's usage goes up and down, and no token comes
    compute:SECONDS        no metric moves, while a thread is inside the model
    status:CODE            that status, with a traceback that the server survives
    segfault, kill         the core gets SIGSEGV or SIGKILL
    events:N               a stream of N events, 20 a second; a status: action then becomes an error event
    fragile                from now on, a client that leaves a stream kills the core
    alone                  takes 0.5 s, and kills the core if another such request is under way
    answer-below:VERSION:TEXT  the answer is TEXT on builds older than VERSION
    mute                   from now on every generation gets a 500
    orphan                 leaves a child in a session of its own, and a shared-memory segment
    flood:MB               writes that much log, invalid UTF-8 included
    compile:SECONDS        waits for a child that is called nvcc
    leak:KIB               keeps that much more memory
    helper                 the core forks a helper, which keeps its title and ends
    sleep:SECONDS          waits
    report:KIND:TEXT       adds that line to the simulator's report
    show:VARIABLE          logs its value
    ray[:SECONDS]          (start-up) gets a worker from the stand-in Ray, which lingers that long
    tidy                   (start-up) SIGTERM to the server ends its core too
    broken                 (start-up) every route answers 500

Several actions are joined with `;`. STANDIN_PROBE is the action for the plugin's own "Hello".
STANDIN_LOAD is the action for a prompt of token ids; a pair has STANDIN_KV_PRODUCER and STANDIN_KV_CONSUMER.
For a hunt to find, each field in HUNTED has an action when it is -1.
A consumer logs a transfer for each, unless STANDIN_NO_KV is set.
"""

import argparse
import json
import mmap
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from vllm import __version__
from vllm.kv_transfer import Transfer

CORE = """
import ctypes, os, sys
ctypes.CDLL(None).prctl(15, b"VLLM::EngineCor")
import time
for line in sys.stdin:
    if line == "exit\\n":
        os._exit(1)
    if os.fork() == 0:
        time.sleep(0.3)
        os._exit(1)
    os.wait()
time.sleep(600)
"""
HUNTED = {"best_of": "crash-below:0.21", "width": "status:500"}
FIELDS = {"prompt": {"enum": ["Hello"]}, "model": {}} | {name: {"type": "integer"} for name in HUNTED}
BODY = {"content": {"application/json": {"schema": {"properties": FIELDS}}}}
API = {"paths": {"/tokenize": {"post": {"requestBody": BODY}}}}
state = {"tokens": 0, "mute": False, "broken": False, "serving": False, "kv": None}
kept = []
alone = threading.Lock()


def log(process, level, where, text):
    stamp = time.strftime("%m-%d %H:%M:%S")
    lines = (
        f"({process} pid={os.getpid()}) {level} {stamp} [{where}] {line}\n" for line in text.splitlines()
    )
    os.write(1, "".join(lines).encode())


def traceback(exception, *functions):
    frames = (
        f'  File "/venv/site-packages/vllm/v1/{name}.py", line 7, in {name}\n    step()\n'
        for name in functions
    )
    return f"Traceback (most recent call last):\n{''.join(frames)}{exception}"


def crash(kind="KeyError", message="'model.layers.2.self_attn.attn'"):
    if state["serving"]:
        heading, frames = "EngineCore encountered a fatal error.", ("run_busy_loop", "execute_model")
        wrapper = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
    else:
        heading, frames = "EngineCore failed to start.", ("run_engine_core", "initialize_from_config")
        wrapper = (
            "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
        )
    log("EngineCore", "ERROR", "core.py:1108", f"{heading}\n{traceback(f'{kind}: {message}', *frames)}")
    state["core"].stdin.write(b"exit\n")
    log("APIServer", "ERROR", "async_llm.py:707", traceback(wrapper, "output_handler"))
    time.sleep(2)
    os._exit(0 if state["serving"] else 1)


def act(action):
    """Returns the status to answer with."""
    name, *values = action.split(":", 2)
    if name == "crash":
        crash(*values)
    elif name == "crash-below" and release(__version__) < release(values[0]):
        crash()
    elif name == "crash-every":
        with open(values[1], "a") as count:
            count.write("x")
        if Path(values[1]).stat().st_size % int(values[0]) == 0:
            crash()
    elif name == "hang":
        while True:
            log("APIServer", "INFO", "loggers.py:259", "Avg generation throughput: 0.0 tokens/s")
            time.sleep(0.2)
    elif name == "slow":
        for _ in range(int(float(values[0]) * 20)):
            state["tokens"] += 1
            time.sleep(0.05)
    elif name in ("prefill", "thrash"):
        for step in range(int(float(values[0]) * 20) if values else 10**6):
            state["usage"] = step / 10**6 if values else step % 7 / 10
            time.sleep(0.05)
    elif name == "compute":
        code = f"import time; time.sleep({values[0]})"
        where = values[1] if values[1:] else "vllm/model_executor/models/llama.py"
        exec(compile(code, f"/venv/site-packages/{where}", "exec"))
    elif name == "status":
        log(
            "APIServer",
            "ERROR",
            "serving.py:1",
            traceback("ValueError: a handled error", "create_completion"),
        )
        return int(values[0])
    elif name in ("segfault", "kill"):
        state["core"].send_signal(signal.SIGSEGV if name == "segfault" else signal.SIGKILL)
        time.sleep(2)
        os._exit(0)
    elif name == "alone":
        if not alone.acquire(blocking=False):
            crash()
        time.sleep(0.5)
        alone.release()
    elif name in ("mute", "broken", "fragile"):
        state[name] = True
    elif name == "orphan":
        orphan = subprocess.Popen(["sleep", "600"], start_new_session=True)
        with open(f"/dev/shm/psm_standin{os.getpid()}", "w+b") as segment:
            segment.truncate(4096)
            kept.append(mmap.mmap(segment.fileno(), 4096))
        log("APIServer", "INFO", "standin.py:1", f"orphan {orphan.pid} segment {segment.name}")
    elif name == "flood":
        for _ in range(int(values[0])):
            os.write(1, (b"INFO [loggers.py:1] chatter \xff\xfe".ljust(127) + b"\n") * 8192)
    elif name == "compile":
        rename = "import ctypes, time; ctypes.CDLL(None).prctl(15, b'nvcc')"
        subprocess.run([sys.executable, "-c", f"{rename}; time.sleep({values[0]})"], check=True)
    elif name == "leak":
        kept.append(b"x" * 1024 * int(values[0]))
    elif name == "helper":
        state["core"].stdin.write(b"fork\n")
        time.sleep(0.6)
    elif name == "ray":
        kept.append(socket.create_connection(os.environ["RAY_ADDRESS"].split(":")))
        job, env = (os.environ.get(name, "{}") for name in ("RAY_JOB_CONFIG_JSON_ENV_VAR", "STANDIN_WORKER"))
        kept[-1].sendall(f"[{values[0] if values else 0}, {job}, {env}]\n".encode())
        print("the Ray worker's pid is", int(kept[-1].recv(100)))
        time.sleep(0.2)  # for the node's supervisor to see it
    elif name == "tidy":
        signal.signal(signal.SIGTERM, lambda *_: (state["core"].kill(), os._exit(0)))
    elif name == "sleep":
        time.sleep(float(values[0]))
    elif name == "report":
        with open(Path(os.environ["SIMULATED_CARD_STATE"], "report"), "a") as report:
            report.write("\t".join(values) + "\n")
    elif name == "show":
        log("APIServer", "INFO", "standin.py:1", f"{values[0]}={os.environ.get(values[0])}")
    return 200


def release(version):
    return [int(part) for part in version.split(".") if part.isdigit()]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        counts = self.path == "/metrics" and not state["args"].disable_log_stats
        page = f'vllm:generation_tokens_total{{engine="0"}} {state["tokens"]}.0\n' if counts else ""
        page += f"vllm:kv_cache_usage_perc {state.get('usage', 0)}\n" if counts else ""
        page += state["kv"].metrics() if counts and state["kv"] else ""
        self.answer(
            500 if state["broken"] else 200, json.dumps(API) if self.path == "/openapi.json" else page
        )

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not isinstance(request, dict):
            return self.answer(400, "{}")
        prompt, reply = (
            request.get("prompt", ""),
            {"choices": [{"text": "ok"}], "usage": {"completion_tokens": 2}},
        )
        key = state["args"].api_key
        if key and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer(401, '{"error": "Unauthorized"}')
        actions = os.environ.get("STANDIN_PROBE", "") if prompt == "Hello" else str(prompt)
        actions = next((act for name, act in HUNTED.items() if request.get(name) == -1), actions)
        if isinstance(prompt, list):
            role = state["kv"].config["kv_role"] if state["kv"] else "load"
            actions = os.environ.get(f"STANDIN_{role.upper()}", "")
            if state["kv"]:
                fields, line = state["kv"].serve(request, self.headers["X-Request-Id"])
                log("EngineCore", "INFO", "connector.py:164", line)
                reply |= fields
        status = 500 if state["mute"] else max(map(act, actions.split(";")))
        if events := re.search(r"events:(\d+)", actions):
            return self.stream(int(events[1]), status)
        if (old := re.search(r"answer-below:([\d.]+):(.*)", actions)) and release(__version__) < release(
            old[1]
        ):
            reply["choices"] = [{"text": old[2]}]
        if status != 200:
            return self.answer(status, '{"error": {"message": "a handled error"}}')
        state["tokens"] += 2
        return self.answer(200, json.dumps(reply))

    def stream(self, count, status):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        error = {"error": {"message": "a handled error", "code": status}}
        try:
            for event in [{"choices": [{"text": "error"}]}] * count + [error] * (status != 200):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                time.sleep(0.05)
        except ConnectionError:
            if state.get("fragile"):
                crash()

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def main():
    parser = argparse.ArgumentParser(prog="vllm", allow_abbrev=False)
    parser.add_argument("words", nargs=2)
    for flag in (
        "host port served-model-name load-format max-model-len gpu-memory-utilization api-key seed "
        "speculative-config tensor-parallel-size pipeline-parallel-size distributed-executor-backend "
        "kv-transfer-config config chat-template max-num-batched-tokens max-num-seqs"
    ).split():
        parser.add_argument(f"--{flag}")
    for flag in ("disable-custom-all-reduce", "enforce-eager", "disable-log-stats"):
        parser.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction)
    args = state["args"] = parser.parse_args()
    for line in Path(args.config).read_text().splitlines() if args.config else ():
        name, _, value = line.replace("-", "_", line.partition(":")[0].count("-")).partition(": ")
        setattr(args, name, getattr(args, name, None) or value)
    if args.chat_template:
        os.environ["STANDIN_PROBE"] = Path(args.chat_template).read_text()
    state["kv"] = args.kv_transfer_config and Transfer(json.loads(args.kv_transfer_config))
    log("APIServer", "INFO", "api_server.py:1", f"vLLM API server version {__version__}")
    log("APIServer", "INFO", "utils.py:1", f"started with {' '.join(sys.argv[1:])}")
    # Its first word is the title that real vLLM gives the process.
    state["core"] = subprocess.Popen(
        ["VLLM::EngineCore", "-S", "-c", CORE],
        executable=os.path.realpath(sys.executable),
        stdin=subprocess.PIPE,
        bufsize=0,
        env={**os.environ, "PYTHONHOME": sys.base_prefix},
    )
    # Real vLLM does not serve before its core runs either.
    while not Path(f"/proc/{state['core'].pid}/comm").read_text().startswith("VLLM::"):
        time.sleep(0.002)
    if actions := os.environ.get("STANDIN_START"):
        time.sleep(0.15)
        for action in actions.split(";"):
            act(action)
    server = ThreadingHTTPServer((args.host, int(args.port)), Handler)
    state["serving"] = True
    os.write(1, b"INFO:     Application startup complete.\n")
    server.serve_forever()


if __name__ == "__main__":
    main()
