"""The data folder: its lock, its stores, and the note that says who serves it."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.clickhouse.pairing import Pairing
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.records import RecordStore

CONTROL_FILE, NOTE_FILE = "control.sqlite", "server.json"
_SCRATCH = "scratch"


class LockedError(StartupError):
    """Another process holds the data folder's lock."""


@dataclass(frozen=True)
class Stores:
    """The open record store and control store of one data folder."""

    records: RecordStore
    control: ControlStore
    folder: Path

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder / _SCRATCH) as name:
            yield Path(name)


@contextmanager
def open_folder(folder: Path, store: Address | None = None) -> Iterator[Stores]:
    """With an address, the records are in ClickHouse."""
    with locked(folder), ExitStack() as stack:
        control = stack.enter_context(closing(ControlStore(folder / CONTROL_FILE)))
        records = stack.enter_context(closing(_records(folder, control, store)))
        yield Stores(records, control, folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "server.lock", timeout=0))
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
            (folder / _SCRATCH).mkdir(exist_ok=True)
        except filelock.Timeout:
            raise LockedError(
                f"the data folder {folder} is locked by another layerwatch server: "
                "stop that one, or choose another folder with --data"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot use {folder} as the data folder: {error.strerror}"
            ) from None
        yield


def _records(folder: Path, control: ControlStore, store: Address | None) -> RecordStore:
    if store is not None:
        # Only here, since it needs an extra.
        from layerwatch_server._store.clickhouse.opening import open_records

        return open_records(folder, control, store)
    if (pairing := Pairing.of(folder)) and pairing.is_whole:
        raise StartupError(f"the records of {folder} are in {pairing.place}: pass --store")
    return EmbeddedRecords(folder)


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


def require_data_folder(folder: Path) -> None:
    if not (folder / CONTROL_FILE).exists():
        raise StartupError(f"{folder} is not a data folder: name the server's with --data")
