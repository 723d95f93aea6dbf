"""Everything that builds come from, on loopback: PyPI, vLLM's and PyTorch's indexes, and vLLM's repository.

The wheels are tiny but real, and uv installs them. `files` puts other code in them.
"""

import base64
import contextlib
import hashlib
import io
import json
import os
import platform
import re
import subprocess
import threading
import zipfile
from datetime import datetime
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit

LONG_AGO = "2024-01-01T00:00:00Z"
HOST_TAG = f"cp38-abi3-manylinux1_{platform.machine()}".replace("manylinux1_aarch64", "manylinux2014_aarch64")
FOREIGN_TAG = "cp38-abi3-manylinux2014_s390x"
BROKEN = {"vllm/__init__.py": "raise ImportError('undefined symbol: _ZN3c104cuda')"}


def make_wheel(name, version, *, files=None, requires=(), tag="py3-none-any"):
    """Returns the file name and the bytes. A name that begins with "vllm" gets a `vllm` package."""
    stem = f"{name.replace('-', '_')}-{version}"
    module = "vllm" if name.startswith("vllm") else name.replace("-", "_")
    content = {f"{module}/__init__.py": f"__version__ = {version!r}\n"}
    if module == "vllm":
        content["vllm/entrypoints/cli/main.py"] = ""
    content |= files or {}
    headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    headers += [f"Requires-Dist: {each}" for each in requires]
    content[f"{stem}.dist-info/METADATA"] = "\n".join(headers) + "\n"
    content[f"{stem}.dist-info/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    content = {path: data if isinstance(data, bytes) else data.encode() for path, data in content.items()}
    record = [f"{path},sha256={_hash(data)},{len(data)}" for path, data in content.items()]
    content[f"{stem}.dist-info/RECORD"] = "\n".join([*record, f"{stem}.dist-info/RECORD,,\n"])
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as wheel:
        for path, text in content.items():
            wheel.writestr(zipfile.ZipInfo(path), text)
    return f"{stem}-{tag}.whl", archive.getvalue()


def _hash(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def _page(links):
    return "".join(
        f'<a href="{link}">{unquote(link.rstrip("/").rpartition("/")[2])}</a><br/>\n' for link in links
    )


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class Upstream:
    def __init__(self, folder):
        self.repository = folder / "vllm"
        self.pages = {}  # by path: a text, bytes, or a dict for PyPI's JSON
        self.modified = {}
        self.requests = []
        self.online = True
        self.serves_ranges = False
        self.bytes_sent = 0  # to the plugin itself, and not to uv
        self.password = None  # when set, every request needs it
        self._server = _Server(("127.0.0.1", 0), _handler(self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {
            "PYTEST_VLLM_REPRO_CACHE": str(folder / "cache"),
            "PYTEST_VLLM_REPRO_VARIANT": "cpu",
            "PYTEST_VLLM_REPRO_WHEEL_INDEX": f"{self.url}/wheels",
            "PYTEST_VLLM_REPRO_TORCH_INDEX": f"{self.url}/torch",
            "PYTEST_VLLM_REPRO_REPOSITORY": self.repository.as_uri(),
            "UV_DEFAULT_INDEX": f"{self.url}/simple",
            "UV_NO_CONFIG": "1",
            "UV_HTTP_RETRIES": "0",
            "UV_PYTHON_DOWNLOADS": "never",
            "NO_PROXY": "127.0.0.1",
        }
        self.publish("ray", "2.40.0")

    def publish(self, name, version, *, uploaded=LONG_AGO, yanked=False, **wheel):
        """Puts a wheel on PyPI. `wheel` holds the options of `make_wheel`."""
        filename, content = make_wheel(name, version, **wheel)
        self.pages[f"/files/{filename}"] = content
        file = {"filename": filename, "url": f"../../files/{quote(filename)}", "hashes": {}, "yanked": yanked}
        file["size"] = len(content)
        listing = self.pages.setdefault(f"/simple/{name}/", {"meta": {"api-version": "1.1"}, "files": []})
        listing["files"].append(file | ({"upload-time": uploaded} if uploaded else {}))

    def publish_torch(self, name, version, **wheel):
        """Puts a wheel such as torch 2.10.0+cpu on PyTorch's index."""
        filename, content = make_wheel(name, version, **wheel)
        self._link(f"/torch/{version.partition('+')[2]}/{name}/", f"../{quote(filename)}")
        self.pages[f"/torch/{version.partition('+')[2]}/{filename}"] = content

    def publish_build(
        self, ref, version, *, variant="cpu", layout="new", commit=None, uploaded=None, **wheel
    ):
        """Puts a wheel on vLLM's index under `ref`: a hash, `nightly` or a release. Returns its URL.

        `variant=None` is the default CUDA build. The old layout has no variant folders and no metadata.json,
        and lists a misnamed copy and a wheel that was never built.
        """
        filename, content = make_wheel("vllm", version, **{"tag": HOST_TAG} | wheel)
        stored = f"/wheels/{commit or ref}/{filename}"
        self.pages[stored] = content
        self.modified[stored] = uploaded
        folder = f"/wheels/{ref}/" if layout == "old" or not variant else f"/wheels/{ref}/{variant}/"
        if variant and variant.startswith("rocm"):
            folder = f"/wheels/rocm/{ref}/{variant}/"
            self._link(f"/wheels/rocm/{ref}/", f"{variant}/")
        link = quote(os.path.relpath(stored, f"{folder}vllm"))
        self._link(folder, "vllm/")
        self._link(f"{folder}vllm/", link)
        if layout == "old":
            self._link(f"{folder}vllm/", link.replace(HOST_TAG, FOREIGN_TAG))
            self._link(f"{folder}vllm/", f"../vllm-1.0.0.dev-{HOST_TAG}.whl")
            self.pages[f"{folder}vllm-1.0.0.dev-{HOST_TAG}.whl"] = content
        else:
            entry = {"package_name": "vllm", "variant": variant, "filename": filename, "path": link}
            self.pages[f"{folder}vllm/metadata.json"] = json.dumps([entry])
        return f"{self.url}{quote(stored)}"

    def publish_commit(self, commit, *, base="0.16.1rc1.dev1", variant="cpu", ref=None, **options):
        """`publish_build` for a commit, with the version that vLLM would give it. Returns that version."""
        version = f"{base}+g{commit[:9]}" + (f".{variant}" if variant else "")
        self.publish_build(ref or commit, version, variant=variant, commit=commit, **options)
        return version

    def commit(self, subject, time="2026-03-01T12:00:00Z", *, tag=None):
        """Adds a commit to the current branch, at first main, and returns its hash."""
        self.git("commit", "--allow-empty", "-m", subject, time=time)
        if tag:
            self.git("tag", tag)
        return self.git("rev-parse", "HEAD")

    def git(self, *arguments, time=LONG_AGO):
        if not self.repository.exists():
            self.repository.mkdir(parents=True)
            self.git("init", "--initial-branch=main")
            self.git("config", "uploadpack.allowFilter", "true")
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        for role in ("AUTHOR", "COMMITTER"):
            env |= {
                f"GIT_{role}_NAME": "test",
                f"GIT_{role}_EMAIL": "test@localhost",
                f"GIT_{role}_DATE": time,
            }
        command = ["git", "-C", self.repository, *arguments]
        return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stdout.strip()

    def _link(self, page, link):
        self.pages[page] = self.pages.get(page, "") + _page([link])


@contextlib.contextmanager
def serve_upstream(folder, monkeypatch):
    """Serves an Upstream, and points this process and its children at it and at a cache in `folder`."""
    upstream = Upstream(folder)
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    for name, value in upstream.env.items():
        monkeypatch.setenv(name, value)
    threading.Thread(target=upstream._server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield upstream
    finally:
        upstream._server.shutdown()
        upstream._server.server_close()


def _handler(upstream):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            upstream.requests.append(path)
            if not upstream.online:
                return
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            if upstream.password and given.partition(":")[2] != upstream.password:
                self.send_error(401)
            elif path not in upstream.pages:
                self.send_error(404)
            else:
                self._send(upstream.pages[path], upstream.modified.get(path))

        do_HEAD = do_GET

        def _send(self, page, modified):
            kind = "application/octet-stream"
            if isinstance(page, dict):
                page, kind = json.dumps(page).encode(), "application/vnd.pypi.simple.v1+json"
            elif isinstance(page, str):
                page, kind = page.encode(), "text/html"
            span = upstream.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            self.send_response(206 if span else 200)
            if span:
                self.send_header("Content-Range", f"bytes {span[1]}-{span[2]}/{len(page)}")
                page = page[int(span[1]) : int(span[2]) + 1]
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(page)))
            self.send_header("ETag", f'"{hashlib.sha256(page).hexdigest()}"')
            if modified:
                self.send_header(
                    "Last-Modified", format_datetime(datetime.fromisoformat(modified), usegmt=True)
                )
            self.end_headers()
            if self.command == "GET":
                upstream.bytes_sent += len(page) * ("httpx" in self.headers["User-Agent"])
                with contextlib.suppress(ConnectionError):
                    self.wfile.write(page)

        def log_message(self, *arguments):
            pass

    return Handler
