"""The data folder: its lock, its stores, and the note that says who serves it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from layerwatch_server._errors import StartupError
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.records import RecordStore

CONTROL_FILE, NOTE_FILE = "control.sqlite", "server.json"
_RESERVE_BYTES = 256 << 20


class LockedError(StartupError):
    pass


@dataclass(frozen=True)
class Stores:
    records: RecordStore
    control: ControlStore
    folder: Path


@contextmanager
def open_folder(folder: Path) -> Iterator[Stores]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "server.lock", timeout=0))
        except filelock.Timeout:
            raise LockedError(
                f"the data folder {folder} is locked by another layerwatch server: "
                "stop that one, or choose another folder with --data"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot use {folder} as the data folder: {error.strerror}"
            ) from None
        records = stack.enter_context(closing(EmbeddedRecords(folder)))
        control = stack.enter_context(closing(ControlStore(folder / CONTROL_FILE)))
        yield Stores(records, control, folder)


@contextmanager
def announce(folder: Path, note: dict[str, object]) -> Iterator[None]:
    """Say where the server listens, for `server="local"` and for whoever asked for port 0."""
    path, draft = folder / NOTE_FILE, folder / f"{NOTE_FILE}.new"
    # It holds the secret with which commands reach the server.
    draft.touch(0o600)
    draft.write_text(json.dumps(note))
    draft.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def shortage(folder: Path) -> str | None:
    """Ingest stops short of a full disk, so that there is room left to delete and to compact."""
    disk = shutil.disk_usage(folder)
    if disk.free >= min(_RESERVE_BYTES, disk.total // 10):
        return None
    return f"the server's disk is full: {disk.free >> 20} MiB are left"
