"""The package index: PyPI, or the mirror that the user has given uv or pip."""

import configparser
import contextlib
import os
import tomllib
from datetime import datetime
from pathlib import Path
from typing import Any

from platformdirs import user_config_path

from pytest_vllm_repro.builds.upstream import web
from pytest_vllm_repro.builds.upstream.wheel import Wheel, wheel_at
from pytest_vllm_repro.support.times import iso

PYPI = "https://pypi.org/simple"
SETTING = "UV_DEFAULT_INDEX"


def uv_default_index() -> str | None:
    chosen = os.environ.get(SETTING) or os.environ.get("UV_INDEX_URL")
    return _without_name(chosen) if chosen else _uv_configuration()[0]


def pip_default_index() -> str | None:
    if chosen := os.environ.get("PIP_INDEX_URL"):
        return chosen
    settings = configparser.RawConfigParser()
    files = [Path("/etc/pip.conf"), Path.home() / ".pip/pip.conf", user_config_path() / "pip/pip.conf"]
    with contextlib.suppress(configparser.Error, UnicodeError):
        settings.read([*files, os.environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8-sig")
    found = (settings.get(section, "index-url", fallback=None) for section in ("install", "global"))
    return next(filter(None, found), None)


def list_wheels(package: str) -> list[Wheel]:
    """Raises Unreachable."""
    return list(filter(None, map(_wheel, _list_files(package))))


def download_bytes(package: str, version: str) -> int:
    """Return the size of this host's wheel, or 0 where the index does not tell."""
    with contextlib.suppress(web.Unreachable):
        for file in _list_files(package):
            if f"-{version}-" in file["url"] and (wheel := _wheel(file)) and wheel.pythons:
                return int(file.get("size") or 0)
    return 0


def download_sources(release: str, folder: Path) -> Path:
    """Save vLLM's source distribution of a release in the folder. Raises Unreachable."""
    name = f"vllm-{release}.tar.gz"
    url = next((file["url"] for file in _list_files("vllm") if web.last_segment(file["url"]) == name), None)
    reply = web.fetch(url, SETTING) if url else None
    if reply is None:
        raise web.Unreachable(f"The package index has no {name}. Name another release.")
    (folder / name).write_bytes(reply.content)
    return folder / name


def _list_files(package: str) -> list[dict[str, Any]]:
    """Return the files of the first index that has the package, as uv would."""
    extra = f"{os.environ.get('UV_INDEX', '')} {os.environ.get('UV_EXTRA_INDEX_URL', '')}".split()
    default = uv_default_index() or pip_default_index() or PYPI
    for index in [*map(_without_name, extra), *_uv_configuration()[1], default]:
        page = f"{Path(index).as_uri() if index.startswith('/') else index.rstrip('/')}/{package}/"
        if (reply := web.fetch(page, SETTING)) is not None:
            try:
                return [file | {"upload-time": _uploaded(file)} for file in web.listed_files(reply, page)]
            except (ValueError, LookupError, TypeError):
                raise web.Unreachable(
                    f"The index's page for {package} is malformed. Check the index that {SETTING} names."
                ) from None
    return []


def _uploaded(file: dict[str, Any]) -> str | None:
    return iso(datetime.fromisoformat(file["upload-time"])) if file.get("upload-time") else None


def _wheel(file: dict[str, Any]) -> Wheel | None:
    yanked = file.get("yanked") not in (None, False)  # In HTML the mark may be empty.
    return wheel_at(file["url"], file["upload-time"], file.get("requires-python") or "", yanked)


def _without_name(index: str) -> str:
    """uv accepts NAME=URL."""
    name, _, url = index.partition("=")
    return url if url and "/" not in name else index


def _uv_configuration() -> tuple[str | None, list[str]]:
    """The default index and the further ones in the user's and the system's uv.toml."""
    named = os.environ.get("UV_CONFIG_FILE")
    files = [Path(named)] if named else [user_config_path() / "uv/uv.toml", Path("/etc/uv/uv.toml")]
    defaults: list[str | None] = []
    further: list[str] = []
    for file in [] if os.environ.get("UV_NO_CONFIG") and not named else files:
        # uv itself reports what is wrong with its files.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
            indexes = [index for index in settings.get("index", []) if not index.get("explicit")]
            defaults += [index["url"] for index in indexes if index.get("default")]
            defaults += [settings.get("pip", {}).get("index-url"), settings.get("index-url")]
            further += [index["url"] for index in indexes if not index.get("default")]
            further += settings.get("extra-index-url", [])
    return next(filter(None, defaults), None), further
