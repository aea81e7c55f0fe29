"""Moves a data folder's records from DuckDB into ClickHouse, a run at a time."""

from contextlib import closing
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from layerwatch_server._errors import StartupError
from layerwatch_server._store.agreement import Numbering
from layerwatch_server._store.clickhouse.address import Address
from layerwatch_server._store.clickhouse.opening import open_for
from layerwatch_server._store.clickhouse.pairing import Pairing
from layerwatch_server._store.clickhouse.store import ClickHouseRecords
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.folder import CONTROL_FILE, locked, open_stores, require_data_folder
from layerwatch_server._store.record_reader import RecordReader
from layerwatch_server._store.records import StoreError
from layerwatch_server._store.row_range import SCHEMAS, joined


def move(folder: Path, address: Address) -> str:
    """Says what it did. Until it has finished, the folder can still be served from DuckDB."""
    require_data_folder(folder)
    with locked(folder):
        target, pairing = open_for(folder, Numbering.of(folder / CONTROL_FILE), address)
        with closing(target):
            if pairing.is_whole:
                return f"The records of {folder} are already in {address.place}."
            with open_stores(folder, None) as stores:
                assert isinstance(stores.records, EmbeddedRecords)
                runs, parts = _copy_all(stores.control, stores.records, target)
        Pairing(pairing.id, address.place, is_whole=True).save(folder)
    return (
        f"Moved and verified {parts:,} parts of records, of {runs:,} runs. Serve {folder} with "
        "this --store from now on. Its records.duckdb and segments/ are no longer used."
    )


def _copy_all(
    control: ControlStore, source: EmbeddedRecords, target: ClickHouseRecords
) -> tuple[int, int]:
    runs = list(control.runs.newest(None))[::-1]
    total = sum(source.usage(run.number).parts for run in runs)
    doing = "remove the runs that were deleted"
    try:
        # The folder may have been served since an earlier try.
        for number in target.stored_runs() - {run.number for run in runs}:
            target.delete(number)
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Moving", total=total)
            for run in runs:
                doing, number = f"move the run {run.id!r}", run.number
                marks = {s.number: source.watermark(s.number) for s in control.runs.streams(number)}
                is_there = all(target.watermark(stream) == mark for stream, mark in marks.items())
                if is_there and _extent(source, number) == _extent(target, number):
                    bar.advance(task, source.usage(number).parts)
                else:
                    target.take_over(source, number, marks, partial(bar.advance, task))
    except StoreError as error:
        raise StartupError(f"cannot {doing}: {error}. Run this again to go on") from None
    return len(runs), total


def _extent(store: RecordReader, run: int) -> list[object]:
    spans = (store.spans((table, run)) for table in SCHEMAS)
    return [joined(each).tolist() if len(each) else [] for each in spans]
