"""The commits of a local clone between two wheels, each as its Python over one of those wheels."""

from pathlib import Path

from pytest_vllm_repro.builds.edits.sources import COMPILED, is_clone
from pytest_vllm_repro.builds.spec import Kind, Spec, parse_spec
from pytest_vllm_repro.builds.upstream.git import Commit, read_commits, run_git
from pytest_vllm_repro.builds.upstream.history import full_version
from pytest_vllm_repro.support.errors import BadInput

NEEDS_A_COMPILER = "its C++ or CUDA differs from both wheels'"


class Clone:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        if not is_clone(folder):
            raise BadInput(f"{folder} is not a git clone. Give --clone the top folder of a clone of vLLM.")

    def find(self, wheel: Spec) -> str:
        """Return the hash of the commit that a wheel was built from."""
        if wheel.kind is not Kind.COMMIT and not wheel.release:
            raise BadInput(f"{wheel.label} has no place in a clone. With --clone, name releases or commits.")
        name = f"v{full_version(wheel.release)}" if wheel.release else wheel.target
        if not (found := read_commits(self._folder, "-1", name)):
            raise BadInput(f"{self._folder} does not have {name}. Fetch it, as with `git fetch --tags`.")
        return found[0].hash

    def between(self, old: Spec, new: Spec) -> list[tuple[Commit, Spec | None]]:
        """Return each commit with its build, oldest first, or with None if neither wheel suits it.

        A release's own commit is among them, since its wheel may differ in more than Python.
        """
        first, last = self.find(old), self.find(new)
        fork = run_git(self._folder, "merge-base", first, last).stdout.strip()
        if not fork:
            raise BadInput(
                f"{old} and {new} share no history in {self._folder}. Run `git fetch --unshallow`."
            )
        commits = read_commits(self._folder, "-1", fork)
        commits += read_commits(self._folder, "--first-parent", "--reverse", f"{fork}..{last}")
        wheels = {self._compiled(last): new, self._compiled(first): old}
        tried = {old.target, new.target}
        return [
            (commit, (wheel := wheels.get(self._compiled(commit.hash))) and self._over(commit, wheel))
            for commit in commits
            if commit.hash not in tried
        ]

    def _compiled(self, commit: str) -> str:
        """Return the hashes of a commit's compiled sources."""
        return run_git(self._folder, "ls-tree", commit, "--", *COMPILED).stdout

    def _over(self, commit: Commit, wheel: Spec) -> Spec:
        return parse_spec(f"{self._folder}@{commit.hash} over {wheel.text}", simulated=wheel.simulated)
