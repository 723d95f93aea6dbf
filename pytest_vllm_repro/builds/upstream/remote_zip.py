"""Opens a wheel on its server, so that only the members which are read get downloaded."""

import io
import zipfile
from typing import Any

import httpx

from pytest_vllm_repro.builds.spec import without_credentials
from pytest_vllm_repro.builds.upstream import index, web

_BLOCK_BYTES = 4 << 20


def open_zip(url: str) -> zipfile.ZipFile:
    first = _fetch(url, 0, 1)
    if first.status_code != httpx.codes.PARTIAL_CONTENT:
        return zipfile.ZipFile(io.BytesIO(first.content))  # A server may ignore the range and send all.
    size = int(first.headers["content-range"].rpartition("/")[2])
    return zipfile.ZipFile(io.BufferedReader(_RemoteFile(url, size), _BLOCK_BYTES))


def _fetch(url: str, start: int, end: int) -> httpx.Response:
    reply = web.fetch(url, index.SETTING, byte_range=range(start, end))
    if reply is None:
        raise web.Unreachable(without_credentials(f"The index lists {url} but lacks it. Check the mirror."))
    return reply


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if self._position >= end:
            return 0
        reply = _fetch(self._url, self._position, end)
        is_part = reply.status_code == httpx.codes.PARTIAL_CONTENT
        data = reply.content if is_part else reply.content[self._position : end]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
