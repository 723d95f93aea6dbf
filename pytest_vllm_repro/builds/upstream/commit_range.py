"""The commits of main between two builds."""

from pytest_vllm_repro.builds.spec import Kind, Spec
from pytest_vllm_repro.builds.upstream.git import Commit, Repository, read_commits, run_git
from pytest_vllm_repro.builds.upstream.history import find_commit, full_version, main_line, vllm_repository
from pytest_vllm_repro.builds.upstream.nightly import commit_source
from pytest_vllm_repro.support.errors import BadInput


def commits_between(old: Spec, new: Spec) -> list[Commit]:
    """Main's first-parent commits, oldest first, with both ends.

    An end that is off main, as a release's tag may be, stands for the commit that it branched from.
    """
    ends = [_commit_of(old), _commit_of(new)]
    repository = vllm_repository()
    line = main_line(repository)
    first, last = (_place(end, line, repository) for end in ends)
    if first > last:
        raise BadInput(f"{old.label} comes after {new.label} in vLLM's history. Name the older build first.")
    return line[first : last + 1]


def _commit_of(spec: Spec) -> Commit:
    if spec.kind is Kind.COMMIT:
        return find_commit(spec.target)
    if spec.kind is Kind.NIGHTLY:
        return find_commit(commit_source(spec).commit or "")
    if spec.release and spec.version and spec.kind in (Kind.RELEASE, Kind.PACKAGE):
        # Only vLLM's own post-releases have tags.
        return find_commit(f"v{full_version(spec.version if spec.package == 'vllm' else spec.release)}")
    raise BadInput(f"{spec.label} has no place in vLLM's history. Name a release, a nightly or a commit.")


def _place(commit: Commit, line: list[Commit], repository: Repository) -> int:
    places = {listed.hash: place for place, listed in enumerate(line)}
    base = run_git(repository.folder, "merge-base", commit.hash, line[-1].hash).stdout.strip()
    if base in places:
        return places[base]
    # It came in through a merge, which is where main first had it.
    later = read_commits(repository.folder, "--ancestry-path", f"{base}..{line[-1].hash}") if base else []
    if merges := [places[merge.hash] for merge in later if merge.hash in places]:
        return min(merges)
    raise BadInput(f"{commit.hash[:9]} shares no history with main. Name a commit of main.")
