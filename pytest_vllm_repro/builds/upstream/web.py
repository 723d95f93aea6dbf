"""Fetches index pages, and fails fast where there is no network."""

import contextlib
import functools
import netrc
import os
import ssl
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import httpx

from pytest_vllm_repro.builds.spec import learn_credentials, without_credentials
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.times import iso

_TIMEOUT = httpx.Timeout(30, connect=4)
_ACCEPT = "application/vnd.pypi.simple.v1+json, application/json;q=0.5, text/html;q=0.1"


class Unreachable(Blocked):
    """An index or repository gave no answer, which says nothing about what it holds."""


def fetch(
    url: str, setting: str | None, *, headers_only: bool = False, byte_range: range | None = None
) -> httpx.Response | None:
    """None when the server says that there is no such page. `setting` is the variable that moves it."""
    learn_credentials(url)
    if url.startswith("file://"):
        return _read_local(url, headers_only)
    try:
        if os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
            raise httpx.ConnectError("UV_OFFLINE is set")
        wanted = {"Range": f"bytes={byte_range[0]}-{byte_range[-1]}"} if byte_range else {"Accept": _ACCEPT}
        reply = _request_twice(url, wanted, headers_only)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        problem = str(error) or type(error).__name__
    else:
        if reply.status_code == httpx.codes.NOT_FOUND:
            return None
        if reply.is_success:
            return reply
        problem = f"HTTP {reply.status_code} {reply.reason_phrase}"
    fix = f"Check the network, or set {setting} to a mirror." if setting else "Check the network and the URL."
    raise Unreachable(without_credentials(f"Cannot read {url} ({problem}). {fix}"))


def _request(url: str, headers: dict[str, str], headers_only: bool) -> httpx.Response:
    with httpx.Client(
        timeout=_TIMEOUT, follow_redirects=True, headers=headers, verify=_certificates()
    ) as client:
        if not urlsplit(url).username:
            with contextlib.suppress(OSError, netrc.NetrcParseError):
                client.auth = httpx.NetRCAuth(os.environ.get("NETRC"))
        # Not HEAD, which signed URLs refuse.
        with client.stream("GET", url) as reply:
            if not headers_only:
                reply.read()
            return reply


def _request_twice(url: str, headers: dict[str, str], headers_only: bool) -> httpx.Response:
    """One hiccup must not block a build."""
    with contextlib.suppress(httpx.ReadError, httpx.RemoteProtocolError):
        if not (reply := _request(url, headers, headers_only)).is_server_error:
            return reply
    return _request(url, headers, headers_only)


@functools.cache
def _certificates() -> ssl.SSLContext:
    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context


def _read_local(url: str, headers_only: bool) -> httpx.Response | None:
    path = Path(unquote(urlsplit(url).path))
    page = path / "index.html" if path.is_dir() else path
    if not page.is_file():
        return None
    return httpx.Response(200, content=b"" if headers_only else page.read_bytes())


def last_modified(reply: httpx.Response) -> str | None:
    with contextlib.suppress(KeyError, ValueError):
        return iso(parsedate_to_datetime(reply.headers["last-modified"]))
    return None


def listed_files(reply: httpx.Response, asked: str) -> list[dict[str, Any]]:
    """An index page's entries as its JSON form names them, each with an absolute `url`."""
    if "json" in reply.headers.get("content-type", ""):
        files = reply.json()["files"]
    else:
        # Libraries for this format drop `data-upload-time`, by which a mirror's packages are dated.
        files = _Links(reply.text).files
    base = str(reply.url) if reply.history else asked
    return [file | {"url": urljoin(base, file["url"])} for file in files]


class _Links(HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.files: list[dict[str, str]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        link = {name.removeprefix("data-"): value or "" for name, value in attrs}
        if tag == "a" and "href" in link:
            self.files.append(link | {"url": link["href"]})


def last_segment(url: str) -> str:
    return unquote(urlsplit(url).path).rstrip("/").rpartition("/")[2]
