"""Where the project keeps files."""

import os
from pathlib import Path

import platformdirs

PACKAGE_DIR = Path(__file__).resolve().parent.parent
GUEST_DIR = PACKAGE_DIR / "guest"


def cache_dir() -> Path:
    chosen = os.environ.get("PYTEST_VLLM_REPRO_CACHE")
    return (
        Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("pytest-vllm-repro")
    )


def shipped_cases_dir() -> Path:
    """Return the checkout's `cases/` in an editable install, otherwise the wheel's copy of it."""
    in_wheel = PACKAGE_DIR / "shipped_cases"
    return in_wheel if in_wheel.is_dir() else PACKAGE_DIR.parent / "cases"


def nearest_existing(path: Path) -> Path:
    return next(filter(os.path.exists, (path, *path.parents)))


def replace_file(path: Path, data: bytes) -> None:
    """Replace a file whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
