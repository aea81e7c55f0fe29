"""The file `reserve`, which holds back disk space. Even starting and deleting need some."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_FILE = "reserve"
# For a start, a commit or a checkpoint.
_WORKING_BYTES = 2 << 20
_LEAST_BYTES, _MOST_BYTES, _LARGEST_SHARE = 2 * _WORKING_BYTES, 512 << 20, 1 / 8
# With more free than this, the least will do for now.
_PLENTY_BYTES = 10 << 30
# The databases' sizes change all the time, and the file need not follow each change.
_SLACK = 0.8
_CHUNK_BYTES = 1 << 20


def keep(folder: Path) -> None:
    """Fill it up, if that leaves room for the work that it was given up for."""
    disk, size, need = shutil.disk_usage(folder), _size(folder / _FILE), _deleting_bytes(folder)
    wanted = _LEAST_BYTES if disk.free > _PLENTY_BYTES else _LEAST_BYTES + need
    wanted = min(wanted, _MOST_BYTES, int(disk.total * _LARGEST_SHARE))
    if disk.free < wanted - size + min(need, wanted):
        wanted, need = min(wanted, _LEAST_BYTES), _WORKING_BYTES
    if size < _SLACK * wanted and disk.free >= wanted - size + min(need, wanted):
        with suppress(OSError), (folder / _FILE).open("ab") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, wanted)
            else:
                for _ in range(size, wanted, _CHUNK_BYTES):
                    file.write(bytes(_CHUNK_BYTES))


def make_room(folder: Path, is_deleting: bool = False) -> None:
    """Give up as much of it as the work may need."""
    need = _deleting_bytes(folder) if is_deleting else _WORKING_BYTES
    lacking, size = need - shutil.disk_usage(folder).free, _size(folder / _FILE)
    if lacking > 0 and size:
        with suppress(OSError):
            os.truncate(folder / _FILE, max(size - lacking, 0))


def _deleting_bytes(folder: Path) -> int:
    """SQLite logs each page that it moves, and the other runs' recent rows are sealed first."""
    control, recent = (
        sum(map(_size, folder.glob(name))) for name in ("control.sqlite*", "records.duckdb*")
    )
    return _WORKING_BYTES + control + recent


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
