"""Looks up where the attempts of an older data folder began to record, which it did not note."""

from contextlib import suppress

from layerwatch_server._reading.history import NO_END
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import Scan, StoreError


def look_up_first_steps(stores: Stores) -> None:
    """Call before ingest starts. What cannot be read now waits for the next start."""
    runs = stores.control.runs
    for stream in runs.unchecked_streams():
        series = range(len(stores.control.structure.series(stream.run)))
        scan = Scan(stream.run, series, {stream.number: NO_END}, 0, ("series", "step", "stream"), 1)
        with suppress(StoreError):
            tables = (each for each in stores.records.read(scan) if len(each)) if series else ()
            first = next((int(each["step"].to_numpy().min()) for each in tables), None)
            runs.save_first_step(stream.number, first)
