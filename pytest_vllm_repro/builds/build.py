"""A Python environment with one vLLM in it."""

import hashlib
import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from packaging.version import Version

from pytest_vllm_repro.builds.container_engine import ContainerEngine
from pytest_vllm_repro.builds.host import Platform
from pytest_vllm_repro.builds.spec import Spec, without_credentials


@dataclass(frozen=True)
class Image:
    engine: ContainerEngine
    name: str
    id: str  # the digest of its contents, by which it is run, so that a tag cannot move under a test
    digest: str | None  # REPOSITORY@sha256:..., for an image that came from a registry
    env: dict[str, str] = field(compare=False)
    own_folders: tuple[str, ...] = ()  # its Python and its vLLM, which no mount may hide
    written_folders: tuple[str, ...] = ()  # root's, though its packages write into them as they run
    entry_modules: tuple[str, ...] = field(default=(), repr=False)

    @property
    def settings(self) -> dict[str, str]:
        return {name: value for name, value in self.env.items() if name.startswith("VLLM_")}

    @property
    def runs_as_root(self) -> bool:
        return self.engine.rootless or os.geteuid() == 0

    @property
    def writable_mounts(self) -> list[str]:
        """Options for the container engine that let another user than root write where root would."""
        folders = () if self.runs_as_root else self.written_folders
        return [f"--mount=type=tmpfs,target={folder},tmpfs-mode=1777" for folder in folders]

    def identity(self, spare_home: Path) -> dict[str, str]:
        """Images are made for root. Another user has no home there, and no name, which torch asks for."""
        if self.runs_as_root:
            return {"HOME": self.env.get("HOME", "/root")}
        return {"HOME": str(spare_home), "USER": "vllm"}


@dataclass(frozen=True)
class Edit:
    """How a checkout or a patch lies over a wheel."""

    PATCH_FILE: ClassVar[str] = "edit.patch"

    wheel_id: str
    wheel: str
    wheel_release: Version | None
    site: Path  # holds the edited `vllm` package, and the edit as a patch
    untested: str | None  # a sentence on the changes that only a compiler could bring in
    outside: str | None  # a sentence on a patch's files that are not part of the wheel
    in_progress: tuple[str, ...] = ()  # a checkout's Python files with changes that are not committed
    settled: str = ""  # a digest of the wheel and of all the other changes


@dataclass(frozen=True)
class Build:
    """Times are ISO 8601 in UTC."""

    id: str
    spec: Spec
    version: str
    python: Path
    platform: Platform
    release: Version | None = None
    packages: dict[str, str] = field(default_factory=dict, compare=False)
    # Every value is a search path: put it in front of the caller's own.
    env: dict[str, str] = field(default_factory=dict, compare=False)
    commit: str | None = None
    committed: str | None = None
    published: str | None = None
    releases_before: tuple[Version, ...] = ()
    notes: tuple[str, ...] = ()
    python_version: str = "3.12"
    distribution: str = "vllm"
    # Packages that did not come from an index, by name.
    urls: dict[str, str] = field(default_factory=dict, compare=False)
    # Pages of wheels that PyPI lacks, such as PyTorch's CPU builds.
    find_links: tuple[str, ...] = ()
    dependencies_as_of: str | None = None
    managed: bool = False  # ours, so engines may write bytecode into it
    image: Image | None = None  # then `python` is a path inside it
    edit: Edit | None = None

    @property
    def site_packages(self) -> Path:
        return self.python.parents[1] / "lib" / f"python{self.python_version}" / "site-packages"

    @property
    def vllm_site(self) -> Path:
        """The folder that holds the `vllm` package which engines import."""
        return self.edit.site if self.edit else self.site_packages

    @property
    def wheel_id(self) -> str:
        """Edits of one wheel share the caches that are keyed by what is compiled."""
        return self.edit.wheel_id if self.edit else self.id

    @property
    def runs_like(self) -> Version | None:
        """The release whose options and habits it has. An edit is no release, but has those of its wheel."""
        return self.edit.wheel_release if self.edit else self.release

    def install_files(self) -> dict[str, str]:
        """Return the files that `install_script` needs beside it, by name."""
        patch = {Edit.PATCH_FILE: (self.edit.site / Edit.PATCH_FILE).read_text("utf-8")} if self.edit else {}
        return {"requirements.txt": self.requirements(), **patch}

    def requirements(self) -> str:
        """Every package, pinned: the `requirements.txt` that `install_script` reads."""
        lines = [f"--find-links {page}" for page in self.find_links]
        for name, version in sorted(self.packages.items()):
            lines.append(f"{name} @ {self.urls[name]}" if name in self.urls else f"{name}=={version}")
        return without_credentials("\n".join(lines)) + "\n"

    def install_script(self) -> str:
        """Shell lines that make this environment in `$VENV` and export what its engines need."""
        lines = [f"# {' '.join(note.split())}" for note in self.notes]
        checksum = hashlib.sha256(self.install_files().get(Edit.PATCH_FILE, "").encode()).hexdigest()
        lines += [
            f'[ ! -e "$VENV/edit" ] || grep -q {checksum} "$VENV/edit" ||',
            '  { echo "Cannot tell: VENV holds another edit of vLLM. Name a new folder." >&2; exit 2; }',
            'command -v uv >/dev/null || { echo "This script needs uv: pip install uv" >&2; exit 2; }',
            f'[ -x "$VENV/bin/python" ] || uv venv --no-project --python {self.python_version} "$VENV"',
            'uv pip install --python "$VENV/bin/python" --no-deps -r "$(dirname "$0")/requirements.txt"',
        ]
        if self.distribution != "vllm":
            folder, metadata = vllm_alias(self.version, self.platform)
            path = f'"$VENV"/lib/python{self.python_version}/site-packages/{shlex.quote(folder)}'
            lines += [
                "# vLLM looks itself up under the name vllm.",
                f"mkdir -p {path}",
                f"printf '%s\\n' {shlex.join(metadata.splitlines())} > {path}/METADATA",
            ]
        if self.edit:
            site = f'"$VENV"/lib/python{self.python_version}/site-packages'
            patch = f'"$(dirname "$0")/{Edit.PATCH_FILE}"'
            redacted = f"Cannot tell: {Edit.PATCH_FILE} was redacted. Set PYTHON to a build with the edit."
            lines += [
                f'sha256sum <{patch} | grep -q {checksum} || {{ echo "{redacted}" >&2; exit 2; }}',
                'if [ ! -e "$VENV/edit" ]; then',
                f"  [ ! -s {patch} ] || git -C {site} --git-dir=/dev/null apply --whitespace=nowarn <{patch}",
                f'  echo {checksum} >"$VENV/edit"',
                "fi",
            ]
        if "LD_PRELOAD" in self.env:
            lines.append('export LD_PRELOAD="$VENV/lib/libiomp5.so${LD_PRELOAD:+:$LD_PRELOAD}"')
        return "\n".join(lines) + "\n"

    def to_json(self) -> dict[str, object]:
        image = self.image and {"id": self.image.id, "digest": self.image.digest, "env": self.image.settings}
        return {
            "id": self.id,
            "spec": self.spec.label,
            "version": self.version,
            "platform": self.platform,
            "release": self.release is not None,
            "commit": self.commit,
            "committed": self.committed,
            "published": self.published,
            **({"image": image} if image else {}),
            **({"edit": {"wheel": self.edit.wheel, "untested": self.edit.untested}} if self.edit else {}),
        }


def vllm_alias(version: str, platform: Platform) -> tuple[str, str]:
    """The folder name and METADATA that let a renamed distribution be found as `vllm`."""
    if platform == "cpu" and "cpu" not in version:
        # vLLM picks its CPU platform by this word.
        version += ".cpu" if "+" in version else "+cpu"
    return f"vllm-{version}.dist-info", f"Metadata-Version: 2.1\nName: vllm\nVersion: {version}\n"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]
