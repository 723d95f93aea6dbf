"""What a checkout or a patch changes in a wheel."""

import glob
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.edits import sources
from pytest_vllm_repro.builds.edits.sources import fingerprint, is_compiled, is_packaged
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.builds.upstream.git import NO_REPOSITORY, Commit, read_commits, run_git
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import read_text

_MOST_NAMES = 8


@dataclass(frozen=True)
class Changes:
    files: dict[str, bytes | None]
    """The new contents of the wheel's files, or None for one that is deleted."""
    untested: str | None = None
    """A sentence on the changes that only a compiler could bring in."""
    outside: str | None = None
    """A sentence on a patch's files that are not part of the wheel."""
    commit: Commit | None = None
    in_progress: tuple[str, ...] = ()
    """The Python files that someone is working on, and so may be different in the next run."""


def changes_of_checkout(spec: Spec, wheel: Build) -> Changes:
    checkout = Path(spec.target)
    files = sources.files_at(checkout, spec.revision) if spec.revision else sources.files_in_folder(checkout)
    if files is None or "vllm/__init__.py" not in files:
        raise BadInput(
            f"git finds no vLLM in {checkout} at {spec.revision or 'its working tree'}. "
            "Check `git log` there, and fetch the commit if it is missing."
        )
    commits = read_commits(checkout, "-1", spec.revision or "HEAD") if sources.is_clone(checkout) else []
    commit = commits[0] if commits else None
    built_from = sources.fingerprints_of(wheel, checkout)
    if built_from is None:
        untested = (
            f"The sources of {wheel.spec.label} could not be had, so changes to C++ or CUDA and deleted "
            "files would go unnoticed. Fetch its commit or tag into the checkout."
        )
        return Changes({name: files[name] for name in filter(is_packaged, files)}, untested, commit=commit)
    ours = {name: fingerprint(content) for name, content in files.items()}
    changed = sorted(name for name in ours | built_from if ours.get(name) != built_from.get(name))
    packaged = {name: files.get(name) for name in filter(is_packaged, changed)}
    in_progress = () if spec.revision else _in_progress(checkout, packaged)
    return Changes(packaged, _untested(changed, wheel), commit=commit, in_progress=in_progress)


def _in_progress(checkout: Path, changed: dict[str, bytes | None]) -> tuple[str, ...]:
    names = [name for name, content in changed.items() if name.endswith(".py") and content is not None]
    if sources.is_clone(checkout):
        uncommitted = run_git(checkout, "diff", "--name-only", "-z", "HEAD").stdout.split("\0")
        return tuple(name for name in names if name in uncommitted)
    return tuple(names)


def changes_of_patch(spec: Spec, wheel: Build) -> Changes:
    path, text = Path(spec.target), read_text(Path(spec.target))
    with tempfile.TemporaryDirectory() as scratch:
        patch, tree = Path(scratch, "patch"), Path(scratch, "tree")
        patch.write_text(text.removesuffix("\n") + "\n", encoding="utf-8")
        names = _files_named_in(patch, path)
        packaged = [*filter(is_packaged, names)]
        if not packaged and not any(map(is_compiled, names)):
            raise BadInput(
                f"{path} changes nothing in vLLM's wheel, only {_listed(names)}. "
                "Make it with `git diff` or `git format-patch`, so that its paths begin with a/vllm/."
            )
        tree.mkdir()
        for name in packaged:
            if (original := wheel.vllm_site / name).is_file():
                (tree / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(original, tree / name)
        # git takes these for patterns, and the names of vLLM's kernel configs hold brackets.
        only = [f"--include={glob.escape(name)}" for name in packaged] or ["--exclude=*"]
        done = run_git(tree, NO_REPOSITORY, "apply", "--verbose", "--whitespace=nowarn", *only, str(patch))
        # A file that is renamed out of the package is passed over, so it is removed here.
        for old, new in re.findall(r"(?m)^rename from (.+)\nrename to (.+)$", text):
            if old in packaged and new not in packaged:
                (tree / old).unlink(missing_ok=True)
        if done.returncode:
            said = re.sub(r"(?m)^(Checking|Skipped|Hunk #).*\n|^error: ", "", done.stderr).strip()
            raise BadInput(
                f"{path} does not apply to {wheel.spec.label}. Rebase it, or name the build that it was "
                f"made for. git says:\n{said}"
            )
        files = {name: (tree / name).read_bytes() if (tree / name).is_file() else None for name in packaged}
    others = [name for name in names if not is_packaged(name) and not is_compiled(name)]
    outside = f"These files of the patch are not part of the wheel: {_listed(others)}." if others else None
    return Changes(files, _untested(names, wheel), outside)


def _files_named_in(patch: Path, shown: Path) -> list[str]:
    names = set()
    # git lists a renamed file by its new name, so the reverse patch gives the old one.
    for direction in ([], ["--reverse"]):
        done = run_git(patch.parent, NO_REPOSITORY, "apply", "--numstat", "-z", *direction, str(patch))
        if done.returncode:
            raise BadInput(
                f"{shown} is not a patch ({done.stderr.removeprefix('error: ').strip()[:200]}). Give the "
                "output of `git diff` or `git format-patch`, or save a pull request's address plus .patch."
            )
        names |= {line.split("\t", 2)[2] for line in done.stdout.split("\0") if line}
    if outside := [name for name in names if ".." in Path(name).parts]:
        raise BadInput(f"{shown} names {outside[0]}, which is outside vLLM. Make the patch again with git.")
    return sorted(names)


def _untested(names: list[str], wheel: Build) -> str | None:
    if not (compiled := [*filter(is_compiled, names)]):
        return None
    return (
        f"The changes to {_listed(compiled)} are not tested, because the compiled code is that of "
        f"{wheel.spec.label}. To test them, build vLLM from source and name that environment."
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
