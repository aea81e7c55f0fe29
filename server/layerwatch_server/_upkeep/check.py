"""Verifies a data folder, and on request gives up what is damaged."""

import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from layerwatch_server._errors import StartupError
from layerwatch_server._store.access import AccessStore
from layerwatch_server._store.agreement import Numbering
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME, LOG_NAME, RecordsFileError
from layerwatch_server._store.embedded.rebuild import rebuild, set_aside
from layerwatch_server._store.folder import (
    CONTROL_FILE,
    ROLLUPS,
    Stores,
    locked,
    open_folder,
    open_stores,
)
from layerwatch_server._store.losses import note_holes
from layerwatch_server._store.records import StoreError


class Findings(msgspec.Struct):
    """How much a check has read, and a line for each fault that it found."""

    runs: int
    parts: int
    # Rows that cannot be read, which a sound copy of their file brings back.
    damage: list[str]
    # Rows that are gone, and that their runs now show as gaps.
    losses: list[str] = []


def check_stopped(folder: Path, store: Address | None) -> Findings:
    """Opening the databases verifies them, and mends what a start would."""
    with open_folder(folder, store) as stores, closing(AccessStore(folder)):
        return msgspec.structs.replace(_check_records(stores), losses=stores.losses)


def check_served(stores: Stores, access: AccessStore) -> Findings:
    with stores.scratch() as scratch:
        for snapshot in (stores.control.snapshot, access.snapshot):
            with snapshot() as write:
                write(scratch)
    return _check_records(stores)


def repair(folder: Path, store: Address | None, say: Callable[[str], None]) -> None:
    with locked(folder):
        shutil.rmtree(folder / ROLLUPS, ignore_errors=True)
        is_rebuilt = store is None and _repair_duckdb(folder, say)
        with open_stores(folder, store) as stores, closing(AccessStore(folder)):
            for line in (*stores.losses, *_check_records(stores).damage):
                say(f"Given up, and left as a gap: {line}")
            stores.damage.give_up()
            if is_rebuilt:
                runs = Numbering.of(folder / CONTROL_FILE).runs
                note_holes(stores.control, stores.records, runs)


def _check_records(stores: Stores) -> Findings:
    try:
        stores.records.verify()
    except (StoreError, OSError) as error:
        raise StartupError(f"the records cannot be read: {error}") from None
    runs = [run for own in stores.control.runs.numbers(None).values() for run in own]
    return Findings(len(runs), stores.usage(runs).parts, stores.damage.lines())


def _repair_duckdb(folder: Path, say: Callable[[str], None]) -> bool:
    """Whether it made the file anew. It first tries the file without its log."""
    if _opens(folder, say):
        return False
    # Only a sound control store can say which rows are whose.
    ControlStore(folder / CONTROL_FILE).close()
    if set_aside(folder, LOG_NAME):
        say(f"Set {LOG_NAME} aside.")
        if _opens(folder, say):
            return False
    with TemporaryDirectory(dir=folder) as scratch:
        rebuild(folder, Numbering.of(folder / CONTROL_FILE), Path(scratch))
    say(f"Made {FILE_NAME} anew from the segments.")
    return True


def _opens(folder: Path, say: Callable[[str], None]) -> bool:
    with suppress(RecordsFileError), open_stores(folder, None) as stores:
        for line in stores.losses:
            say(f"Given up, and left as a gap: {line}")
        return True
    return False
