"""The disk under the data folder."""

import hashlib
import os
import shutil
from pathlib import Path

_HEADROOM_BYTES = 256 << 20


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shortage(folder: Path) -> str | None:
    """Ingest stops short of a full disk, so that there is room left to delete and to compact."""
    disk = shutil.disk_usage(folder)
    if disk.free >= min(_HEADROOM_BYTES, disk.total // 10):
        return None
    return f"the server's disk is full: {disk.free >> 20} MiB are left"
