"""Which rows to read, and the spans that tell where a run's rows lie and how densely."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._store import arrow
from layerwatch_server._store.records import MOST_ROWS_AT_ONCE, SPAN, Table

SCHEMAS: dict[Table, pa.Schema] = {"parts": arrow.PARTS, "sketches": arrow.SKETCHES}
# A table, and a run.
RunTable = tuple[Table, int]
NO_SPANS = np.zeros(0, SPAN)


@dataclass(frozen=True)
class RowRange:
    """The rows of some streams in which a column lies in [start, end)."""

    run_table: RunTable
    streams: Sequence[int]
    column: Literal["step", "seq"]
    start: int
    end: int
    columns: Sequence[str]
    # In rising order, or None for all.
    series: Array | None = None

    def touching(self, spans: Array) -> Array:
        found: Array = spans[
            np.isin(spans["stream"], self.streams)
            & (spans[f"last_{self.column}"] >= self.start)
            & (spans[f"first_{self.column}"] < self.end)
        ]
        return found

    def stretches(
        self, spans: Array, rows: int, most_rows: int = MOST_ROWS_AT_ONCE
    ) -> Iterator[tuple[int, int]]:
        """Cuts the range so that the first holds about `rows`, and later ones ever more."""
        spans = self.touching(spans)
        if not len(spans):
            return
        firsts, ends = spans[f"first_{self.column}"], spans[f"last_{self.column}"] + 1
        density = spans["rows"] / (ends - firsts)
        if self.series is not None:
            density = np.minimum(density, len(self.series))
        start, last = max(self.start, int(firsts.min())), min(self.end, int(ends.max()))

        def rows_before(end: int) -> float:
            return float(density @ (np.clip(end, firsts, ends) - np.clip(start, firsts, ends)))

        while start < last:
            rows, end = min(rows, most_rows), last
            if rows_before(last) > rows:
                end = start + max(
                    bisect_right(range(start + 1, last), float(rows), key=rows_before), 1
                )
            yield start, end
            start, rows = end, 4 * rows


def joined(spans: Array) -> Array:
    """One span for each stream."""
    spans = spans[np.argsort(spans["stream"], kind="stable")]
    _, starts = np.unique(spans["stream"], return_index=True)
    found: Array = spans[starts]
    found["rows"] = np.add.reduceat(spans["rows"], starts)
    for column in ("seq", "step"):
        found[f"first_{column}"] = np.minimum.reduceat(spans[f"first_{column}"], starts)
        found[f"last_{column}"] = np.maximum.reduceat(spans[f"last_{column}"], starts)
    return found


def spans_by_run(rows: pa.Table) -> dict[int, Array]:
    ends = [(column, end) for column in ("seq", "step") for end in ("min", "max")]
    groups = rows.group_by(["run", "stream"], use_threads=False).aggregate(
        [("seq", "count"), *ends]
    )
    names = ["run", "stream", "seq_count", *(f"{column}_{end}" for column, end in ends)]
    return of_groups(list(zip(*(groups[name].to_pylist() for name in names), strict=True)))


def of_groups(groups: Sequence[tuple[int, ...]]) -> dict[int, Array]:
    """Each group is a run, followed by the fields of a span."""
    found: dict[int, list[tuple[int, ...]]] = {}
    for group in groups:
        found.setdefault(group[0], []).append(group[1:])
    return {run: np.array(spans, SPAN) for run, spans in found.items()}
