"""Selects the rows that a ledger counts, each once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._store.clickhouse.connections import Connections
from layerwatch_server._store.clickhouse.ledger import Entry, Ledger, counts
from layerwatch_server._store.records import Watermark
from layerwatch_server._store.selection import SCHEMAS, Selection, Shelf
from layerwatch_server._store.shelves import Shelves

# A batch that is sent again has the same rows in the same places.
IDENTITY = ("stream", "seq", "position")
_ORDER = {"parts": "series, step, stream, seq, position", "sketches": "stream, step, seq, position"}


class Reader(Shelves):
    def __init__(self, connections: Connections, ledger: Ledger) -> None:
        self._connections = connections
        self.ledger = ledger

    def watermark(self, stream: int) -> Watermark:
        return self.ledger.entries.get(stream, Entry()).watermark

    def spans(self, shelf: Shelf) -> Array:
        return self.ledger.spans(shelf)

    def sorted_stretches(self, whole: Selection, rows: int) -> Iterator[tuple[int, pa.Table]]:
        for start, end in whole.stretches(self.spans(whole.shelf), rows):
            yield end, self.select(replace(whole, start=start, end=end))

    def select(self, selection: Selection) -> pa.Table:
        """Parts come by series, step and stream."""
        table, run = selection.shelf
        schema = pa.schema(map(SCHEMAS[table].field, selection.columns))
        while len(selection.touching(self.spans(selection.shelf))):
            entries = self.ledger.of_run(run)
            if not (streams := sorted(entries.keys() & selection.streams)):
                break
            rows = self._connections.select(self._statement(selection, streams))
            # Otherwise the rows were being removed while they were read.
            if _epochs(self.ledger.of_run(run)).items() >= _epochs(entries).items():
                return _distinct(rows, entries).select(schema.names).cast(schema)
        return schema.empty_table()

    def _statement(self, selection: Selection, streams: Sequence[int]) -> str:
        (table, run), column = selection.shelf, selection.column
        columns = dict.fromkeys([*selection.columns, *IDENTITY, "epoch"])
        conditions = [f"run = {run}", f"{column} BETWEEN {selection.start} AND {selection.end - 1}"]
        conditions.append(_among("stream", streams))
        if selection.series is not None:
            conditions.append(_among("series", selection.series.tolist()))
        return f"""SELECT {", ".join(columns)} FROM {self._connections.table(table)}
            WHERE {" AND ".join(conditions)} ORDER BY {_ORDER[table]}"""


def _epochs(entries: Mapping[int, Entry]) -> dict[int, int]:
    return {stream: entry.epoch for stream, entry in entries.items()}


def _among(column: str, rising: Sequence[int]) -> str:
    if len(rising) == rising[-1] - rising[0] + 1:
        return f"{column} BETWEEN {rising[0]} AND {rising[-1]}"
    return f"{column} IN ({', '.join(map(str, rising))})"


def _distinct(rows: pa.Table, entries: Mapping[int, Entry]) -> pa.Table:
    """Copies are neighbours. ClickHouse removes them too, but only as it merges."""
    if not (does_count := counts(rows, entries)).all():
        rows = rows.filter(does_count)
    firsts = run_starts(*(rows[name].to_numpy() for name in IDENTITY))
    return rows if len(firsts) == len(rows) else rows.take(firsts)
