"""The reads that all stores share. A store need only list a run's spans, and select its rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np
import pyarrow as pa

from layerwatch_proto import limits
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import OddRows, Profile, Sketch
from layerwatch_proto.parts import Array, Parts
from layerwatch_server._store import arrow
from layerwatch_server._store.records import (
    MOST_ROWS_AT_ONCE,
    Scan,
    StoredBatch,
    StoredParts,
    Watermark,
)
from layerwatch_server._store.row_range import SCHEMAS, RowRange, RunTable

# About what a row takes on disk once it is sorted and compressed.
STORED_BYTES = {"parts": 50, "sketches": 400}
_SKETCHES_AT_ONCE = 16_384
NO_END = limits.LARGEST_COUNT + 1


class RecordReader(ABC):
    """The base of both record stores, which builds their reads on a few selections of rows."""

    @abstractmethod
    def watermark(self, stream: int) -> Watermark: ...

    @abstractmethod
    def spans(self, run_table: RunTable) -> Array: ...

    @abstractmethod
    def select(self, row_range: RowRange) -> pa.Table:
        """In any order."""

    @abstractmethod
    def sorted_stretches(self, whole: RowRange, rows: int) -> Iterator[tuple[int, pa.Table]]:
        """Each stretch's end, and its parts by series, step and stream."""

    def read(self, scan: Scan) -> Iterator[pa.Table]:
        streams, ends = np.array(sorted(scan.streams.items())).T
        bounds = (scan.first_step, int(ends.max()))
        series = np.unique(scan.series)
        whole = RowRange(
            ("parts", scan.run), streams.tolist(), "step", *bounds, scan.columns, series
        )
        for end, rows in self.sorted_stretches(whole, scan.rows):
            if ends.min() < end:
                own_ends = ends[streams.searchsorted(rows["stream"].to_numpy())]
                rows = rows.filter(rows["step"].to_numpy() < own_ends)
            if len(rows):
                yield rows

    def replay(
        self, run: int, stream: int, after_seq: int, rows: int = MOST_ROWS_AT_ONCE
    ) -> Iterator[StoredBatch]:
        last = self.watermark(stream).seq
        while after_seq < last:
            after_seq, batches = self.next_batches(run, {stream: after_seq}, rows)[stream]
            yield from batches

    def next_batches(
        self, run: int, after_seqs: Mapping[int, int], rows: int = MOST_ROWS_AT_ONCE
    ) -> dict[int, tuple[int, list[StoredBatch]]]:
        lasts = {stream: self.watermark(stream).seq for stream in after_seqs}
        bounds = (min(after_seqs.values()) + 1, max(lasts.values()) + 1)
        parts = RowRange(("parts", run), sorted(lasts), "seq", *bounds, arrow.WITHOUT_HISTOGRAMS)
        sketches = replace(parts, run_table=("sketches", run), columns=arrow.SKETCHES.names)
        heavy = self.spans(sketches.run_table)
        heavy["rows"] *= MOST_ROWS_AT_ONCE // _SKETCHES_AT_ONCE
        spans = np.concatenate([self.spans(parts.run_table), heavy])
        start, end = next(parts.stretches(spans, rows, most_rows=rows), bounds)
        found = {
            n: (max(min(lasts[n], end - 1), x), list[StoredBatch]()) for n, x in after_seqs.items()
        }
        stored = arrow.from_table(self._as_sent(replace(parts, start=start, end=end)))
        sketched = self._as_sent(replace(sketches, start=start, end=end))
        of_parts = _by_batch(stored.origins["stream"], stored.origins["seq"])
        of_details = _by_batch(sketched["stream"].to_numpy(), sketched["seq"].to_numpy())
        decoded = arrow.to_details(sketched)
        for stream, seq in sorted(of_parts.keys() | of_details.keys()):
            if after_seqs[stream] < seq <= found[stream][0]:
                own, details = (x.get((stream, seq), slice(0)) for x in (of_parts, of_details))
                batch = StoredParts(Parts(stored.parts.rows[own]), stored.origins[own])
                found[stream][1].append((seq, batch, decoded[details]))
        return found

    def sketches(self, run: int, stream: int, first_step: int, end: int) -> Iterator[list[Sketch]]:
        return map(arrow.to_sketches, self._details(run, stream, first_step, end))

    def odd_rows(self, run: int, stream: int, first_step: int, end: int) -> Iterator[OddRows]:
        for table in self._details(run, stream, first_step, end):
            yield from (each for each in arrow.to_details(table) if isinstance(each, OddRows))

    def profiles(self, run: int, stream: int, first_step: int, end: int) -> Iterator[Profile]:
        for table in self._details(run, stream, first_step, end):
            yield from (each for each in arrow.to_details(table) if isinstance(each, Profile))

    def latest_sketches(self, run: int, stream: int, limit: int) -> list[Sketch]:
        whole = RowRange(("sketches", run), [stream], "seq", 0, NO_END, arrow.SKETCHES.names)
        spans, found = self.spans(whole.run_table), list[Sketch]()
        for start, end in reversed(list(whole.stretches(spans, limit, most_rows=limit))):
            found[:0] = arrow.to_sketches(self._as_sent(replace(whole, start=start, end=end)))
            if len(found) >= limit:
                break
        return found[-limit:]

    def all_of(self, run_table: RunTable) -> Iterator[RowRange]:
        """Stretches of steps that hold all of a run's rows in one table, with all columns."""
        table, spans = run_table[0], self.spans(run_table)
        streams = np.unique(spans["stream"]).tolist()
        whole = RowRange(run_table, streams, "step", 0, NO_END, SCHEMAS[table].names)
        rows = MOST_ROWS_AT_ONCE if table == "parts" else _SKETCHES_AT_ONCE
        for start, end in whole.stretches(spans, rows, most_rows=rows):
            yield replace(whole, start=start, end=end)

    def _details(self, run: int, stream: int, first_step: int, end: int) -> Iterator[pa.Table]:
        names = arrow.SKETCHES.names
        whole = RowRange(("sketches", run), [stream], "step", first_step, end, names)
        spans = self.spans(whole.run_table)
        for start, end in whole.stretches(spans, _SKETCHES_AT_ONCE, most_rows=_SKETCHES_AT_ONCE):
            yield self._as_sent(replace(whole, start=start, end=end))

    def _as_sent(self, row_range: RowRange) -> pa.Table:
        rows = self.select(row_range)
        return rows.take(arrow.order(rows, "stream", "seq", "position"))


def _by_batch(streams: Array, seqs: Array) -> dict[tuple[int, int], slice]:
    starts = run_starts(streams, seqs)
    keys = zip(streams[starts].tolist(), seqs[starts].tolist(), strict=True)
    return dict(zip(keys, starmap(slice, pairwise([*starts.tolist(), len(seqs)])), strict=True))
