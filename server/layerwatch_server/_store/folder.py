"""The data folder: its lock, its stores, and the note that says who serves it."""

import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock

from layerwatch_server._errors import StartupError
from layerwatch_server._store import reserve
from layerwatch_server._store.agreement import Numbering
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.clickhouse.pairing import FILE_NAME as PAIRING_FILE
from layerwatch_server._store.clickhouse.pairing import Pairing
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.damage import DamageReport
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME as RECORDS_FILE
from layerwatch_server._store.embedded.duckdb_file import RecordsFileError
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.losses import note_losses
from layerwatch_server._store.records import RecordStore, StoreError, Usage
from layerwatch_server._store.rollups import Rollups

CONTROL_FILE, NOTE_FILE = "control.sqlite", "server.json"
ROLLUPS, _SCRATCH = "rollups", "scratch"


class LockedError(StartupError):
    """Another process holds the data folder's lock."""


@dataclass(frozen=True)
class Stores:
    """The open record store and control store of one data folder."""

    records: RecordStore
    control: ControlStore
    folder: Path
    damage: DamageReport
    # What the record store was newly found to lack as it was opened, in words.
    losses: list[str]
    rollups: Rollups

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder / _SCRATCH) as name:
            yield Path(name)

    def usage(self, runs: Collection[int]) -> Usage:
        """In both stores, as a quota counts it."""
        usages = list(map(self.records.usage, runs))
        size = sum(each.bytes for each in usages) + self.control.bytes_of(runs)
        size += sum(map(self.rollups.bytes_of, runs))
        return Usage(sum(each.parts for each in usages), size)

    def delete_run(self, run: int) -> None:
        """Also on a full disk. Upkeep then removes its records."""
        reserve.make_room(self.folder, is_deleting=True)
        self.control.runs.delete(run)


@contextmanager
def open_folder(folder: Path, store: Address | None = None) -> Iterator[Stores]:
    """With an address, the records are in ClickHouse."""
    with locked(folder), open_stores(folder, store) as stores:
        yield stores


@contextmanager
def open_stores(folder: Path, store: Address | None) -> Iterator[Stores]:
    """Hold the folder's lock. Nothing is mended or removed until both are known to agree."""
    numbering = Numbering.of(folder / CONTROL_FILE)
    with ExitStack() as stack:
        records = stack.enter_context(closing(_records(folder, numbering, store)))
        control = stack.enter_context(closing(ControlStore(folder / CONTROL_FILE)))
        stack.callback(reserve.make_room, folder)
        try:
            losses = _mend(records, control, numbering)
        except StoreError as error:
            raise StartupError(f"cannot use the records of {folder}: {error}") from None
        reserve.keep(folder)
        place = store.place if store else RECORDS_FILE
        losses = [f"{place} lacks {each}" for each in losses]
        rollups = Rollups(folder / ROLLUPS, records, control, are_trusted=not losses)
        yield Stores(records, control, folder, DamageReport(records, control), losses, rollups)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            reserve.make_room(folder)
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


def _records(folder: Path, numbering: Numbering, store: Address | None) -> RecordStore:
    if store is not None:
        # Only here, since it needs an extra.
        from layerwatch_server._store.clickhouse.opening import open_records

        return open_records(folder, numbering, store)
    if (pairing := Pairing.of(folder)) and pairing.is_whole:
        raise StartupError(
            f"{folder / PAIRING_FILE} says that the records are in {pairing.place}: pass --store"
        )
    if not (folder / RECORDS_FILE).exists() and any(numbering.seqs.values()):
        raise RecordsFileError(
            f"{folder / RECORDS_FILE} is missing (if {PAIRING_FILE} is, pass --store)"
        )
    with ExitStack() as stack:
        records = stack.enter_context(closing(EmbeddedRecords(folder)))
        numbering.require_agreement(records, folder / RECORDS_FILE)
        stack.pop_all()
    return records


def _mend(records: RecordStore, control: ControlStore, numbering: Numbering) -> list[str]:
    if isinstance(records, EmbeddedRecords):
        records.settle_unlisted(numbering.deleted_among)
    # What version 1 stored is tied to this control store from now on.
    untied = [n for n, at in records.positions().items() if at is None and n in numbering.runs]
    if untied:
        records.append({}, {n: records.watermark(n) for n in untied}, control.position)
    return note_losses(control, records, numbering.runs)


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
    if not any(any(folder.glob(f"{name}*")) for name in (CONTROL_FILE, RECORDS_FILE, "segments")):
        raise StartupError(f"{folder} is not a data folder: name the server's with --data")
