"""Installs the largest packages of a slim build, without the files that a simulated card never executes."""

import contextlib
import csv
import itertools
import re
import shutil
import struct
import sys
import threading
import zipfile
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from packaging.version import Version

from pytest_vllm_repro.builds.cache.entry import entries
from pytest_vllm_repro.builds.checksums import checksum_of, rows_of
from pytest_vllm_repro.builds.installer.stubs import write_api_stub, write_unloadable_stub
from pytest_vllm_repro.builds.upstream import index
from pytest_vllm_repro.builds.upstream.remote_zip import open_zip
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.support.errors import Blocked


@dataclass(frozen=True)
class Trim:
    left_out: str = "^$"  # a pattern for members of the wheel; a shared library among them becomes a stub
    keeps_api: bool = False  # torch links against its libraries, so their stubs have to load
    stripped: str = "^$"  # a pattern for libraries whose debugging data is dropped; nothing can link to them
    only_beside: str | None = None  # a package that is used in its place


_TRIMS = {
    r"nvidia-(cublas|cudnn|cufft|curand|cusolver|cusparse|cusparselt|nccl|nvjitlink)(-cu\d+)?": Trim(
        r"/lib/lib", keeps_api=True
    ),
    r"nvidia-cuda-nvrtc(-cu\d+)?": Trim(r"\.alt\.so"),
    r"nvidia-cuda-cupti(-cu\d+)?": Trim(r"/libnvperf_"),
    r"nvidia-nvshmem(-cu\d+)?": Trim(r"/libnvshmem_device\."),
    r"nvidia-nvvm": Trim(r"/libnvvm\.so"),
    r"nvidia-cudnn-frontend": Trim(r"/_cake/.*\.cu$"),
    r"nvidia-cutlass-dsl-libs-cu12": Trim(r"\.(so|a)$", only_beside="nvidia-cutlass-dsl-libs-cu13"),
    r"nvidia-cutlass-dsl-libs-base": Trim(
        r"/(libcute_dsl_runtime|_cutlass_ir\.[^/]+)\.so$", only_beside="nvidia-cutlass-dsl-libs-cu13"
    ),
    r"nccl-extensions": Trim(r"/lib/cu\d+/"),
    r"xgrammar": Trim(r"\.a$", stripped=r"\.so$"),
    r"tilelang": Trim(r"/composable_kernel/(library|include/[^/]+/[^/]+)/|/tvm/src/"),
    r"llvmlite|cupy-cuda\d+x|ml-dtypes|uvloop": Trim(stripped=r"\.so$"),
    r"flashinfer-cubin": Trim(r"\.cubin$"),
    r"(tokenspeed-)?triton": Trim(
        r"/lib/cupti[^/]*/|/amd/lib/.*\.so$|/libproton\.so$", stripped=r"/libtriton\.so$"
    ),
}
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_BLOCK_BYTES = 1 << 20
_ELF_64 = b"\x7fELF\x02\x01"
_DOWNLOADS = 4


def trims_of(packages: Mapping[str, str]) -> dict[str, Trim]:
    return {
        name: trim
        for pattern, trim in _TRIMS.items()
        for name in packages
        if re.fullmatch(pattern, name) and (trim.only_beside or name) in packages
    }


def install_trimmed(site: Path, packages: Mapping[str, str], python: str) -> list[str]:
    """Return pins for what is now in `site`, which uv then takes for installed."""

    def install(name: str, trim: Trim) -> None:
        if _borrow(site, name, packages[name]):
            return
        try:
            if archive := _open_wheel(name, Version(packages[name]), python):
                with archive:
                    _unpack(archive, site, trim)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise Blocked(f"The wheel of {name} came damaged ({error}). Check the mirror.") from None

    trims = trims_of(packages)
    pool = ThreadPoolExecutor(_DOWNLOADS)
    try:
        list(pool.map(install, trims, trims.values()))
    finally:
        pool.shutdown(cancel_futures=True)
    return [f"{name}=={packages[name]}" for name in trims]


def _open_wheel(name: str, version: Version, python: str) -> zipfile.ZipFile | None:
    """Return None for a wheel that only uv can get, as from a page of links. uv then installs it whole."""
    with contextlib.suppress(Unreachable):
        for wheel in index.list_wheels(name):
            if wheel.version == version and python in wheel.pythons:
                return open_zip(wheel.url)
    return None


def _borrow(site: Path, name: str, version: str) -> bool:
    """Link the package's files from another slim build, if one has it."""
    for donor in entries():
        with donor.held():
            theirs = donor.read()
            if not theirs or not theirs.slim or donor.was_copied(theirs):
                continue
            origin = donor.venv / site.relative_to(site.parents[2])
            for record in origin.glob(f"{name.replace('-', '[-_]')}-{version}.dist-info/RECORD"):
                files = [row[0] for row in rows_of(record)]
                is_whole = record.with_name("INSTALLER").exists()  # uv has installed it.
                if not is_whole and all((origin / file).is_file() for file in files):
                    for file in files:
                        (site / file).parent.mkdir(parents=True, exist_ok=True)
                        with contextlib.suppress(FileExistsError):  # NVIDIA's packages share an __init__.py.
                            (site / file).hardlink_to(origin / file)
                    return True
    return False


def _unpack(archive: zipfile.ZipFile, site: Path, trim: Trim) -> None:
    written, changed, stubs = [], [], []
    for member in sorted(archive.infolist(), key=lambda member: member.header_offset):
        name, is_program = member.filename, member.external_attr >> 16 & 0o111
        if name.startswith("/") or ".." in name.split("/"):
            raise zipfile.BadZipFile(f"{name} lies outside it")
        is_left_out = re.search(trim.left_out, name)
        if member.is_dir() or (is_left_out and not _SHARED_LIBRARY.search(name)):
            continue
        path = site / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_left_out:
            stubs.append(path)
            continue
        # The path may be a link to another build's file, or one that another package is writing too.
        draft = path.with_name(f"{path.name}.{threading.get_ident()}")
        with archive.open(member) as source, draft.open("wb") as target:
            if re.search(trim.stripped, name):
                _copy_what_is_loaded(source, target)
                changed.append(path)
            else:
                shutil.copyfileobj(source, target, _BLOCK_BYTES)
        draft.replace(path)
        if is_program:
            path.chmod(0o755)
        written.append(path)
    for path in stubs:
        path.unlink(missing_ok=True)
        if trim.keeps_api:
            write_api_stub(path, [file for file in written if file.suffix == ".h"])
        else:
            write_unloadable_stub(path)
    _rewrite_record(site, [*written, *stubs], {*changed, *stubs})


def _copy_what_is_loaded(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy a library up to the end of its last segment. Only debuggers read what follows."""
    block = bytearray(source.read(_BLOCK_BYTES))
    end = sys.maxsize
    with contextlib.suppress(struct.error):  # A library whose table of segments was moved is kept whole.
        magic, table, entry_bytes, segments = struct.unpack_from("<6s26xQ14xHH", block)
        if magic == _ELF_64:
            starts = range(table, table + segments * entry_bytes, entry_bytes)
            end = max(sum(struct.unpack_from("<8xQ16xQ", block, start)) for start in starts)
            block[40:48], block[60:64] = bytes(8), bytes(4)  # The table of sections is dropped too.
    # The rest is read too, because the archive's checksum covers it.
    for part in itertools.chain([bytes(block)], iter(lambda: source.read(_BLOCK_BYTES), b"")):
        target.write(part[: end - target.tell()])


def _rewrite_record(site: Path, files: list[Path], changed: set[Path]) -> None:
    """RECORD has to list what is really there, since damage is found by it."""
    (record,) = (file for file in files if file.parent.parent == site and file.match("*.dist-info/RECORD"))
    stated, rows = {row[0]: row for row in rows_of(record)}, []
    for file in files:
        name = file.relative_to(site).as_posix()
        is_as_stated = name in stated and file not in changed
        rows.append(stated[name] if is_as_stated else [name, checksum_of(file), str(file.stat().st_size)])
    with record.open("w", encoding="utf-8", newline="") as output:
        csv.writer(output).writerows(rows)
