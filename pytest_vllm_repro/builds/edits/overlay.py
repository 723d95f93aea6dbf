"""Makes an edited build: a second `vllm` package of hard links, which comes first on the wheel's path."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.builds.build import Build, Edit, digest
from pytest_vllm_repro.builds.cache.entry import CacheEntry
from pytest_vllm_repro.builds.edits.changes import Changes, changes_of_checkout, changes_of_patch
from pytest_vllm_repro.builds.edits.sources import fingerprint
from pytest_vllm_repro.builds.spec import Kind, Spec
from pytest_vllm_repro.builds.upstream.git import NO_REPOSITORY, run_git
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import cache_dir


def edited_build(spec: Spec, wheel: Build, progress: Callable[[str], None]) -> Build:
    if not (wheel.vllm_site / "vllm").is_dir():
        raise BadInput(
            f"{wheel.spec.label} has no installed wheel of vLLM to put changes over. Name a release instead."
        )
    changes = (changes_of_patch if spec.kind is Kind.PATCH else changes_of_checkout)(spec, wheel)
    contents = {name: None if data is None else fingerprint(data) for name, data in changes.files.items()}
    build_id = digest(wheel.id, contents, changes.untested)
    # On this shelf, it is pruned with the wheel whose files it shares.
    entry = CacheEntry(cache_dir() / "extras" / f"{wheel.id}-{build_id}")
    site = entry.folder / "site"
    entry.hold()
    with entry.changing(on_wait=lambda: None):
        if not site.exists():
            _lay_over(wheel.vllm_site, changes, site)
    used = f"This build is {Path(spec.target).name}'s Python over the wheel of {wheel.spec.label}."
    notes = (used, *filter(None, [changes.outside, changes.untested]))
    for note in notes:
        progress(note)
    path = os.pathsep.join(filter(None, (str(site), wheel.env.get("PYTHONPATH"))))
    return replace(
        wheel,
        id=build_id,
        spec=spec,
        release=None,
        commit=changes.commit.hash if changes.commit else None,
        committed=changes.commit.time if changes.commit else wheel.committed,
        env=wheel.env | {"PYTHONPATH": path},
        notes=(*wheel.notes, *notes),
        edit=Edit(
            wheel.id,
            wheel.spec.label,
            wheel.release,
            site,
            changes.untested,
            changes.outside,
            changes.in_progress,
            settled=digest(
                wheel.id, {name: contents[name] for name in contents.keys() - changes.in_progress}
            ),
        ),
    )


def _lay_over(installed: Path, changes: Changes, site: Path) -> None:
    draft = site.with_name("draft")
    shutil.rmtree(draft, ignore_errors=True)
    on_one_disk = os.stat(installed).st_dev == os.stat(cache_dir()).st_dev
    shutil.copytree(
        installed / "vllm", draft / "vllm", copy_function=os.link if on_one_disk else shutil.copy2
    )
    for name, content in changes.files.items():
        path = draft / name
        # Writing through a link would change the wheel.
        for stale in (path, *path.parent.glob(f"__pycache__/{path.stem}.*")):
            stale.unlink(missing_ok=True)
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    (draft / Edit.PATCH_FILE).write_text(_as_patch(installed, draft, list(changes.files)), encoding="utf-8")
    draft.rename(site)


def _as_patch(old: Path, new: Path, names: list[str]) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        for side, source in {"a": old, "b": new}.items():
            Path(scratch, side).mkdir()
            for name in names:
                if (source / name).is_file():
                    (copy := Path(scratch, side, name)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source / name, copy)
        options = ("--no-index", "--no-prefix", "--no-renames", "--no-color", "--no-ext-diff", "--binary")
        return run_git(Path(scratch), NO_REPOSITORY, "diff", *options, "a", "b").stdout
