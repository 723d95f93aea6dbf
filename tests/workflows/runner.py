"""Runs the steps of action.yml as GitHub does. Artifacts are folders, and the API is on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
REPOSITORY = "owner/repo"


class GitHub:
    def __init__(self, folder):
        self.folder = folder
        self.artifacts = []
        self.status = 200
        self.url = None
        self.caches = {}  # archives by key, the newest last
        self.compression = []  # tar's options

    def upload(self, run, name, path, **origin):
        shutil.copytree(path, self.folder / str(run) / name)
        origin = {"id": run, "repository_id": 1, "head_repository_id": 1, "head_branch": "main"} | origin
        created = f"2026-01-01T00:00:{len(self.artifacts):02}Z"
        self.artifacts.append({"name": name, "expired": False, "created_at": created, "workflow_run": origin})

    def artifact(self, run, pattern):
        (found,) = (self.folder / str(run)).glob(pattern)
        return found


@contextmanager
def serve_github(folder):
    github = GitHub(folder)

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            known = self.path.startswith(f"/repos/{REPOSITORY}/actions/artifacts?name=vllm-history&")
            allowed = known and self.headers["Authorization"] == "Bearer job-token"
            self.send_response(github.status if allowed else 404)
            self.end_headers()
            listed = [artifact for artifact in github.artifacts if artifact["name"] == "vllm-history"]
            self.wfile.write(json.dumps({"artifacts": listed}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Api) as server:
        github.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield github
        server.shutdown()


class Job:
    """One use of the action. Without `install`, this environment stands in for the one that it installs."""

    def __init__(self, github, run, inputs, *, workspace=ROOT, event=None, install=False, env=None):
        github.folder.mkdir(exist_ok=True)
        self.github, self.run_id, self.workspace, self.install = github, run, workspace, install
        self.temp = Path(tempfile.mkdtemp(prefix="runner temp ", dir=github.folder))
        self.summary, self.output = self.temp / "summary", self.temp / "output"
        self.log, self.failed_steps = "", []
        self.while_running = lambda step, process: None
        self.context = {"runner.temp": str(self.temp), "github.token": "job-token", "github.run_attempt": "1"}
        self.context |= {"github.job": "job", "strategy.job-index": self.temp.name[-8:]}
        assert inputs.keys() <= ACTION["inputs"].keys()
        for name, declared in ACTION["inputs"].items():
            self.context[f"inputs.{name}"] = inputs.get(name, self.expand(declared["default"]))
        (self.temp / "event").write_text(json.dumps(event or {}))
        self.env = os.environ | {
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(ROOT),
            "GITHUB_API_URL": github.url,
            "GITHUB_EVENT_PATH": str(self.temp / "event"),
            "GITHUB_OUTPUT": str(self.output),
            "GITHUB_REF_NAME": "main",
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_STEP_SUMMARY": str(self.summary),
            "GITHUB_WORKSPACE": str(workspace),
            "RUNNER_ENVIRONMENT": "self-hosted",
            "RUNNER_TEMP": str(self.temp),
            **(env or {}),
        }

    def expand(self, text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: self.value(found[1]), str(text))

    def value(self, name):
        return self.context.get(name, "") if ".outputs." in name else self.context[name]

    def holds(self, condition):
        terms = condition.split(" && ") if condition else []
        despite_failure = {"always()", "!cancelled()"}
        if self.failed_steps and despite_failure.isdisjoint(terms):
            return False
        comparisons = (
            re.fullmatch(r"(\S+) ([=!])= '(.*)'", term) for term in terms if term not in despite_failure
        )
        return all((self.context.get(c[1], "") == c[3]) == (c[2] == "=") for c in comparisons)

    def run(self):
        for step in ACTION["runs"]["steps"]:
            if not self.holds(step.get("if")):
                continue
            self.output.write_text("")
            passed = True
            if "uses" in step:
                options = {name: self.expand(value) for name, value in step["with"].items()}
                (self.cache if "/cache/" in step["uses"] else self.transfer)(step["uses"], options)
            elif step.get("id") == "install" and not self.install:
                (self.temp / "vllm-repro").mkdir()
                (self.temp / "vllm-repro" / "venv").symlink_to(sys.prefix)
            else:
                passed = self.shell(step)
            self.context[f"steps.{step.get('id')}.outcome"] = "success" if passed else "failure"
            for name, value in re.findall(r"^([\w-]+)=(.*)", self.output.read_text(), re.MULTILINE):
                self.context[f"steps.{step['id']}.outputs.{name}"] = value
            if not passed:
                self.failed_steps.append(step["name"])
        return self

    def shell(self, step):
        script, log = self.temp / "step.sh", self.temp / "step.log"
        script.write_text(step["run"])
        env = self.env | {name: self.expand(value) for name, value in step.get("env", {}).items()}
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", script]
        with (
            log.open("w") as out,
            subprocess.Popen(command, cwd=self.workspace, env=env, stdout=out, stderr=out) as process,
        ):
            self.while_running(step, process)
        self.log += log.read_text()
        return process.returncode == 0

    def cache(self, action, options):
        caches, path = self.github.caches, options["path"]
        if "/save@" in action:
            assert options["key"] not in caches, "GitHub never replaces an entry"
            caches[options["key"]] = archive = self.github.folder / options["key"]
            subprocess.run(["tar", "--posix", *self.github.compression, "-Pcf", archive, path], check=True)
        elif found := [key for key in caches if key.startswith(options["restore-keys"])]:
            subprocess.run(["tar", "-Pxf", caches[found[-1]]], check=True)
            self.output.write_text(f"cache-matched-key={found[-1]}")

    def transfer(self, action, options):
        if action.startswith("actions/download-artifact@"):
            run = self.github.folder / options.get("run-id", str(self.run_id))
            for artifact in run.glob(options.get("name") or options["pattern"]):
                shutil.copytree(artifact, options["path"], dirs_exist_ok=True)
        elif os.path.exists(options["path"]):
            refused = [
                path for path in Path(options["path"]).rglob("*") if re.search(r'[":<>|*?]', path.name)
            ]
            assert not refused, "upload-artifact refuses these names"
            self.github.upload(self.run_id, options["name"], options["path"])
