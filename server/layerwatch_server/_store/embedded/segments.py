"""Writes and reads segments: Parquet files, sorted so that a series is a few row groups."""

import itertools
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerwatch_proto.parts import Array
from layerwatch_server._store import arrow, parquet
from layerwatch_server._store.disk import digest, sync
from layerwatch_server._store.embedded.manifest import Segment
from layerwatch_server._store.embedded.verifier import SegmentVerifier, unlisted_files
from layerwatch_server._store.records import Table
from layerwatch_server._store.row_range import SCHEMAS, RowRange, RunTable, spans_by_run

_ORDER: dict[Table, tuple[str, ...]] = {
    "parts": ("series", "step", "stream"),
    "sketches": ("stream", "seq", "position"),
}
_REMEMBERED_FOOTERS = 256


class SegmentFiles:
    """Writes, reads and removes a data folder's segments. Any thread may use it."""

    def __init__(self, folder: Path, last_number: int) -> None:
        self.folder = folder
        self.verifier = SegmentVerifier(folder)
        present = (each.number for each in unlisted_files(folder, ()))
        self._numbers = itertools.count(max([last_number, *present]) + 1)
        self._footer = lru_cache(_REMEMBERED_FOOTERS)(self._read_footer)
        self._lock = threading.Lock()
        self._pins: Counter[Segment] = Counter()
        self._doomed: set[Segment] = set()

    def write(self, run_table: RunTable, rows: pa.Table) -> Segment:
        """It is on disk when this returns, but counts only once the database lists it."""
        (table, run), number = run_table, next(self._numbers)
        rows = rows.take(arrow.order(rows, *_ORDER[table]))
        if table == "parts":
            rows = arrow.with_split(rows)
        spans = spans_by_run(rows)[run]
        path = self.folder / Segment(number, table, run, 0, 0, spans).path
        with self._lock:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        try:
            parquet.write(rows, path)
            for each in (path, *path.parents[:3]):
                sync(each)
            size, checksum = path.stat().st_size, digest(path)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        segment = Segment(number, table, run, size, rows.nbytes, spans, checksum)
        self.verifier.trust(segment)
        return segment

    def read(self, segment: Segment) -> pa.Table:
        with self._open(segment) as file:
            return file.read(SCHEMAS[segment.table].names, use_threads=False)

    def select(self, segment: Segment, row_range: RowRange) -> pa.Table:
        rows, is_wanted = self.candidates(segment, row_range)
        values = rows[row_range.column].to_numpy()
        return rows.filter(is_wanted & (values >= row_range.start) & (values < row_range.end))

    def candidates(self, segment: Segment, row_range: RowRange) -> tuple[pa.Table, Array]:
        """The row groups that matter, and which of their rows have the series and the streams."""
        with self._open(segment) as file:
            groups = parquet.groups_with(row_range.series, *self._footer(segment)[1:])
            rows = file.read_row_groups(groups, row_range.columns, use_threads=len(groups) > 2)
        wanted = np.ones(len(rows), bool)
        if not np.isin(segment.spans["stream"], row_range.streams).all():
            wanted &= np.isin(rows["stream"].to_numpy(), row_range.streams)
        if row_range.series is not None:
            wanted &= parquet.has_series(rows, row_range.series)
        return rows, wanted

    def remove(self, segments: Iterable[Segment]) -> None:
        """One that is pinned goes when it no longer is."""
        with self._lock:
            self._doomed.update(segments)
            for segment in self._doomed - self._pins.keys():
                path = self.folder / segment.path
                path.unlink(missing_ok=True)
                self._doomed.remove(segment)
                self.verifier.forget(segment)
                with suppress(OSError):
                    path.parent.rmdir()

    @contextmanager
    def pinned(self, segments: Collection[Segment]) -> Iterator[None]:
        with self._lock:
            self._pins += Counter(segments)
        try:
            yield
        finally:
            with self._lock:
                self._pins -= Counter(segments)
            self.remove(())

    @contextmanager
    def _open(self, segment: Segment) -> Iterator[pq.ParquetFile]:
        self.verifier.require_sound(segment)
        try:
            path, (footer, _, _) = self.folder / segment.path, self._footer(segment)
            with pq.ParquetFile(path, metadata=footer, page_checksum_verification=True) as file:
                yield file
        except (OSError, pa.ArrowException):
            # The disk may have changed it without a trace in its times.
            self.verifier.require_sound(segment, most_seconds=0)
            raise

    def _read_footer(self, segment: Segment) -> tuple[pq.FileMetaData, Array, Array]:
        """With the least and the greatest series of each row group."""
        footer = pq.read_metadata(self.folder / segment.path)
        return footer, *parquet.series_ranges(footer)
