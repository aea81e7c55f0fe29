"""The data folder: its lock, its two databases, and the note that says who serves it."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from layerwatch_server._errors import StartupError
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.duckdb_records import DuckDBRecords
from layerwatch_server._store.records import RecordStore


@dataclass(frozen=True)
class Stores:
    records: RecordStore
    control: ControlStore


@contextmanager
def open_folder(folder: Path) -> Iterator[Stores]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(folder / "server.lock", timeout=0))
        except filelock.Timeout:
            raise StartupError(
                f"the data folder {folder} is locked by another layerwatch server: "
                "stop that one, or choose another folder with --data"
            ) from None
        except OSError as error:
            raise StartupError(
                f"cannot use {folder} as the data folder: {error.strerror}"
            ) from None
        records = stack.enter_context(closing(DuckDBRecords(folder / "records.duckdb")))
        control = stack.enter_context(closing(ControlStore(folder / "control.sqlite")))
        yield Stores(records, control)


@contextmanager
def announce(folder: Path, note: dict[str, object]) -> Iterator[None]:
    """Say where the server listens, for `server="local"` and for whoever asked for port 0."""
    path, draft = folder / "server.json", folder / "server.json.new"
    draft.write_text(json.dumps(note))
    draft.replace(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
