"""One read's way through a run's segments, in the order of the steps."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._store.embedded.manifest import Manifest, Segment
from layerwatch_server._store.embedded.segments import SegmentFiles
from layerwatch_server._store.row_range import RowRange

_MOST_HELD_BYTES = 128 << 20
# With fewer rows, sorting them costs less than a stretch of their own.
_MANY_ROWS = 32_768


class SegmentCursor:
    """One read's position in a run's segments, with the rows that it has decoded ahead.

    A segment is sorted by series, so any of its steps cost as much to decode as all of them.
    """

    def __init__(self, files: SegmentFiles, whole: RowRange) -> None:
        self._files = files
        self._whole = whole
        self._manifest: Manifest | None = None
        self._ranges: dict[Segment, tuple[int, int]] = {}
        self._held: dict[Segment, tuple[pa.Table, Array, Array]] = {}

    def cut(
        self, manifest: Manifest, stretches: Iterable[tuple[int, int]]
    ) -> Iterator[tuple[int, int]]:
        """At large segments' edges too, so that most rows come from one, and are sorted already."""
        series = _MANY_ROWS if self._whole.series is None else len(self._whole.series)
        edges = {
            edge
            for segment, (start, end) in self._ranges_in(manifest).items()
            if min(segment.rows, series * (end - start)) >= _MANY_ROWS
            for edge in (start, end)
        }
        for start, end in stretches:
            yield from pairwise([start, *sorted(e for e in edges if start < e < end), end])

    def select(self, manifest: Manifest, start: int, end: int) -> list[pa.Table]:
        """From each segment that has rows in these steps."""
        found = []
        for segment, (own_start, own_end) in self._ranges_in(manifest).items():
            if own_start < end and start < own_end:
                rows, steps, is_wanted = self._taken(segment)
                found.append(_chosen(rows, is_wanted & (steps >= start) & (steps < end)))
                held = sum(each.get_total_buffer_size() for each, _, _ in self._held.values())
                if end < own_end and held + rows.get_total_buffer_size() <= _MOST_HELD_BYTES:
                    self._held[segment] = rows, steps, is_wanted
        return [rows for rows in found if len(rows)]

    def _taken(self, segment: Segment) -> tuple[pa.Table, Array, Array]:
        if segment in self._held:
            return self._held.pop(segment)
        rows, is_wanted = self._files.candidates(segment, self._whole)
        return rows, rows["step"].to_numpy(), is_wanted

    def _ranges_in(self, manifest: Manifest) -> dict[Segment, tuple[int, int]]:
        if manifest is not self._manifest:
            segments = manifest.segments.get(self._whole.run_table, ())
            self._manifest = manifest
            self._ranges = {
                segment: (int(spans["first_step"].min()), int(spans["last_step"].max()) + 1)
                for segment in segments
                if len(spans := self._whole.touching(segment.spans))
            }
            self._held = {key: each for key, each in self._held.items() if key in self._ranges}
        return self._ranges


def _chosen(rows: pa.Table, is_wanted: Array) -> pa.Table:
    """A filter walks the whole mask for each column, which is a waste on a few rows."""
    is_few = 8 * np.count_nonzero(is_wanted) < len(rows)
    return rows.take(np.flatnonzero(is_wanted)) if is_few else rows.filter(is_wanted)
