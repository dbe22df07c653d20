"""Atomic writes, and the location of caches."""

import os
import secrets
from pathlib import Path

from platformdirs import user_cache_path


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write `data` to `path` so that readers see either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    return Path(os.environ.get("SCOPEGUARD_CACHE") or user_cache_path("scopeguard"))
