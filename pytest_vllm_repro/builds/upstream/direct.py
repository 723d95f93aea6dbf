"""Wheels and git repositories that a spec names directly: forks and patches."""

import contextlib
import hashlib
import re
import zipfile
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pytest_vllm_repro.builds.host import source_build_settings
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Spec, without_credentials
from pytest_vllm_repro.builds.upstream import web
from pytest_vllm_repro.builds.upstream.git import Repository
from pytest_vllm_repro.builds.upstream.index import list_wheels
from pytest_vllm_repro.builds.upstream.releases import release_dates
from pytest_vllm_repro.builds.upstream.wheel import preferred_pythons, wheel_at
from pytest_vllm_repro.builds.versions import commit_of, variant_of
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.times import iso

# Reproducible builds stamp their files with a date before vLLM existed.
_FIRST_PLAUSIBLE_YEAR = 2023


def wheel_source(spec: Spec) -> Source:
    wheel = wheel_at(spec.target)
    assert wheel
    if not wheel.pythons:
        raise Blocked(
            f"{spec.label} is built for another architecture or a newer C library than this host's. "
            "Name a wheel that fits."
        )
    content, built = _local_wheel(spec) if spec.target.startswith("file:") else _remote_wheel(spec)
    released = None
    if spec.release:
        with contextlib.suppress(web.Unreachable):
            released = release_dates(list_wheels("vllm")).get(spec.release)
    return Source(
        identity=f"{spec.package}-{wheel.version} {content}",
        requirement=f"{spec.package} @ {spec.target}",
        pythons=tuple(wheel.pythons),
        version=wheel.version,
        release=spec.release,
        platform=spec.platform,
        dates=(*filter(None, (released, built)), None),
        commit=commit_of(wheel.version),
        torch_variant=variant_of(wheel.version),
        refresh=True,
    )


def _local_wheel(spec: Spec) -> tuple[str, str | None]:
    """What tells this file from an earlier one at its place, and when it was built."""
    try:
        with Path(unquote(urlsplit(spec.target).path)).open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
            newest = max(member.date_time for member in zipfile.ZipFile(file).infolist())
        built = datetime(*newest, tzinfo=UTC)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise BadInput(
            f"{spec.label} cannot be read as a wheel ({error}). Build or download it again."
        ) from None
    return content, iso(built) if built.year >= _FIRST_PLAUSIBLE_YEAR else None


def _remote_wheel(spec: Spec) -> tuple[str, str | None]:
    reply = web.fetch(spec.target, None, headers_only=True)
    if reply is None:
        raise BadInput(f"There is no wheel at {spec.label} (HTTP 404). Check the URL.")
    state = [reply.headers.get(name, "") for name in ("etag", "last-modified", "content-length")]
    return " ".join([without_credentials(spec.target), *state]), web.last_modified(reply)


def git_source(spec: Spec) -> Source:
    parts = urlsplit(spec.target.removeprefix("git+"))
    path, _, ref = parts.path.partition("@")
    url = f"{parts.scheme}://{parts.netloc}{path}"
    repository = Repository(url, "Check the network, the URL and your access to it.")
    repository.fetch()
    ref = unquote(ref) or "HEAD"
    # Our copy's own HEAD means nothing.
    commit = (None if ref == "HEAD" else repository.find(ref)) or repository.find_unlisted(ref)
    if commit is None:
        raise BadInput(f"{repository.label} has no branch, tag or commit {ref}. Check the part after '@'.")
    fragment = f"#{parts.fragment}" if re.search(r"\bsubdirectory=", parts.fragment) else ""
    return Source(
        identity=" ".join(
            [f"{spec.package}-git-{commit.hash[:9]} {commit.hash}{fragment}", *source_build_settings()]
        ),
        requirement=f"{spec.package} @ git+{url}@{commit.hash}{fragment}",
        pythons=tuple(preferred_pythons()),
        dates=(commit.time, None),
        commit=commit.hash,
        committed=commit.time,
    )
