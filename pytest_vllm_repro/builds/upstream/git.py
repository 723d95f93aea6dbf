"""A copy of a repository's commits, without their files, kept in the cache."""

import os
import re
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.builds.spec import Kind, Spec, learn_credentials, without_credentials
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.support.commands import capture
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.paths import cache_dir
from pytest_vllm_repro.support.times import iso

# With this, git treats a folder as plain files even if a repository lies above it.
NO_REPOSITORY = f"--git-dir={os.devnull}"

_TIMEOUT = 600
# Set inside hooks and `git bisect run`, where they would point git at the user's repository.
_LOCATIONS = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY)")


@dataclass(frozen=True)
class Commit:
    hash: str
    subject: str
    time: str  # of the commit, ISO 8601 in UTC

    @property
    def spec(self) -> Spec:
        return Spec(Kind.COMMIT, self.hash, self.hash)


def run_git(folder: Path, *arguments: str, origin: str | None = None) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not _LOCATIONS.fullmatch(name)}
    env |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
    if origin:
        # Through the environment, so that credentials are neither stored nor shown by `ps`.
        count = int(env.get("GIT_CONFIG_COUNT") or 0)
        env |= {f"GIT_CONFIG_KEY_{count}": "remote.origin.url", f"GIT_CONFIG_VALUE_{count}": origin}
        env["GIT_CONFIG_COUNT"] = str(count + 1)
    try:
        return capture(["git", "-C", folder, "-c", "log.showSignature=false", *arguments], _TIMEOUT, env=env)
    except FileNotFoundError:
        raise Unreachable("Commits are looked up with git, which is not installed. Install git.") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"git {arguments[0]} did not finish in {_TIMEOUT} s. Check the network.") from None


def read_commits(folder: Path, *arguments: str) -> list[Commit]:
    """What `git log ARGUMENTS` lists; nothing when it does not know them."""
    output = run_git(folder, "log", "-z", "--format=%H %ct %s", *arguments, "--").stdout
    fields = (line.split(" ", 2) for line in output.split("\0") if line)
    return [Commit(name, subject, iso(datetime.fromtimestamp(int(at), UTC))) for name, at, subject in fields]


class Repository:
    def __init__(self, url: str, fix: str) -> None:
        """`fix` tells the user what to do when it cannot be reached."""
        learn_credentials(url)
        self._url = os.path.abspath(url) if os.path.isdir(url) else url
        self._fix = fix
        self.label = without_credentials(url)
        self.folder = cache_dir() / "history" / f"{digest(without_credentials(self._url))}.git"

    def fetch(self) -> None:
        done = self._fetch("--prune", "origin", "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        if done.returncode:
            reason = next(
                (line for line in done.stderr.splitlines() if line.startswith("fatal:")), done.stderr
            )
            reason = without_credentials(reason.removeprefix("fatal:").strip())
            raise Unreachable(f"Cannot fetch {self.label} ({reason}). {self._fix}")

    def find(self, name: str) -> Commit | None:
        """A hash, tag or branch, in what has been fetched."""
        if not (self.folder / "HEAD").exists():
            return None
        found = run_git(self.folder, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        if "is ambiguous" in found.stderr and found.returncode:
            raise BadInput(f"Several commits of {self.label} begin with {name}. Give more of the hash.")
        return None if found.returncode else read_commits(self.folder, "-1", found.stdout.strip())[0]

    def find_unlisted(self, name: str) -> Commit | None:
        """What no branch or tag leads to: HEAD, refs/pull/N/head, or a full hash."""
        kept = f"refs/unlisted/{digest(name)}"
        return None if self._fetch("origin", f"+{name}:{kept}").returncode else self.find(kept)

    def _fetch(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder.with_suffix(".lock")):
            if (made := run_git(self.folder, "init", "--bare", "--quiet")).returncode:
                raise Blocked(f"Cannot keep a history in {self.folder}: {made.stderr.strip()}")
            return run_git(self.folder, "fetch", "--quiet", "--filter=tree:0", *arguments, origin=self._url)
