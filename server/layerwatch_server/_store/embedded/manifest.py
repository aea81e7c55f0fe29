"""Where each run's rows lie. A reader takes the manifest once, and needs no lock."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from layerwatch_proto.parts import Array
from layerwatch_server._store.records import Table
from layerwatch_server._store.row_range import NO_SPANS, RunTable


@dataclass(frozen=True)
class Segment:
    """A sorted Parquet file of one run's parts or sketches. It never changes."""

    number: int
    table: Table
    run: int
    bytes: int
    unpacked_bytes: int
    spans: Array = field(compare=False)
    # The file's SHA-256. None if version 1 wrote it, until it has been verified.
    checksum: str | None = field(default=None, compare=False)

    @property
    def path(self) -> str:
        return f"segments/{self.run}/{self.number}.{self.table}.parquet"

    @property
    def rows(self) -> int:
        return int(self.spans["rows"].sum())


@dataclass(eq=False)
class Generation:
    """A pair of DuckDB tables, with all runs' rows in the order of their arrival."""

    number: int
    spans: dict[RunTable, Array] = field(default_factory=dict)
    rows: int = 0
    # What its rows take in memory, which is more than they take on disk.
    bytes: int = 0

    def name(self, table: Table) -> str:
        return f"records.{table}_{self.number}"


@dataclass(frozen=True)
class Manifest:
    """The generations and segments that hold the embedded store's rows at one moment."""

    # Rows are added to the last. Any others wait to be sealed.
    generations: tuple[Generation, ...]
    segments: Mapping[RunTable, tuple[Segment, ...]]

    def spans(self, run_table: RunTable) -> Array:
        sealed = [segment.spans for segment in self.segments.get(run_table, ())]
        recent = [generation.spans.get(run_table, NO_SPANS) for generation in self.generations]
        return np.concatenate([*sealed, *recent])

    def recent_rows(self, run_table: RunTable) -> int:
        return sum(
            int(each.spans.get(run_table, NO_SPANS)["rows"].sum()) for each in self.generations
        )

    def all_segments(self) -> list[Segment]:
        return [segment for run_table in self.segments.values() for segment in run_table]
