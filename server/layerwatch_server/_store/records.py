"""The interface of a store of records."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from layerwatch_proto.messages import Detail, OddRows, Profile, Sketch
from layerwatch_proto.parts import Array, Parts
from layerwatch_server._store.position import Position

# Where a part came from, and how it relates to other ranks' parts.
ORIGIN = np.dtype(
    [
        ("run", "<i4"),
        ("stream", "<i4"),
        ("seq", "<i8"),
        # Its place in its batch.
        ("position", "<i4"),
        ("shard", "<i4"),
        ("shards", "<i4"),
        ("may_be_split", "?"),
    ],
    align=True,
)
# What some rows hold of one stream. The ends are inclusive.
SPAN = np.dtype(
    [
        (name, "<i8")
        for name in ("stream", "rows", "first_seq", "last_seq", "first_step", "last_step")
    ]
)
MOST_ROWS_AT_ONCE = 1 << 19
Table = Literal["parts", "sketches"]
# What is due anyway; also what is worth doing before a stop; or all that could be done.
Effort = Literal["due", "parting", "all"]
# Batches whose jobs have sent a gap in their place: each a stream, and a first and a last number.
GivenUp = Sequence[tuple[int, int, int]]


class StoreError(Exception):
    """The record store cannot answer now."""


class OutageError(StoreError):
    """The record store cannot be reached, which says nothing about its data."""


@dataclass(frozen=True)
class Damage:
    """Rows of one run that the store should have, and cannot read."""

    run: int
    table: Table
    # A file's path in the data folder, or a table's name.
    place: str
    # It follows the place in a sentence.
    fault: str
    spans: Array = field(compare=False)

    def __str__(self) -> str:
        rows = f"{self.spans['rows'].sum():,} {'records' if self.table == 'parts' else 'sketches'}"
        steps = f"steps {self.spans['first_step'].min()} to {self.spans['last_step'].max()}"
        return f"{self.place} {self.fault}, so {rows} of {steps} cannot be read"


class DamageError(StoreError):
    """A read needs rows that are damaged. Its text is fit for whoever may read their run."""


@dataclass(frozen=True)
class StoredParts:
    """Parts whose `series` are their run's numbers, and the ORIGIN of each."""

    parts: Parts
    origins: Array

    def take(self, index: Array) -> "StoredParts":
        return StoredParts(self.parts.take(index), self.origins.take(index))


# A batch's number, parts and details, as they were sent, without histograms.
StoredBatch = tuple[int, StoredParts, list[Detail]]


@dataclass(frozen=True)
class Scan:
    """Which parts to read."""

    run: int
    series: Sequence[int]
    # The streams to read, each up to but not including a step.
    streams: Mapping[int, int]
    first_step: int
    # Names of `arrow.PARTS`, among them `series`, `step` and `stream`.
    columns: Sequence[str]
    # About how many rows the first stretch should hold, for a reader that may stop there.
    rows: int = MOST_ROWS_AT_ONCE


class StoredSketches(NamedTuple):
    """One batch's sketches, and its odd rows, which share their table. The series are the run's."""

    run: int
    stream: int
    seq: int
    sketches: list[Detail]


class Watermark(NamedTuple):
    """Which of a stream's batches are stored: all up to `seq`, and some that came early."""

    seq: int = 0
    # The first and last number of each unbroken stretch, in rising order.
    early: tuple[tuple[int, int], ...] = ()

    def covers(self, seq: int) -> bool:
        return seq <= self.seq or any(first <= seq <= last for first, last in self.early)


class Usage(NamedTuple):
    """How many parts a run has, and about how much disk they take."""

    parts: int = 0
    bytes: int = 0


class Extract(NamedTuple):
    """A Parquet file of some runs' parts. `split` is false only for a record's sole part in it."""

    path: Path
    spans: Array


@dataclass(frozen=True)
class Thinning:
    """Which of a run's rows stay when retention thins it."""

    # Whether to keep the parts with these series and steps.
    kept: Callable[[Array, Array], Array]
    # Each stream's last batch when that was decided. All later ones stay.
    judged: Mapping[int, int]
    # Of each stream's last steps, the sketches stay.
    sketched_steps: int

    def is_judged(self, rows: pa.Table) -> Array:
        streams, position = np.unique(rows["stream"].to_numpy(), return_inverse=True)
        judged = np.array([self.judged.get(each, 0) for each in streams.tolist()])
        found: Array = rows["seq"].to_numpy() <= judged[position]
        return found

    def stays(self, table: Table, rows: pa.Table, whole: Array) -> Array:
        """`whole` has one span for each stream of the run, in their order."""
        steps = rows["step"].to_numpy()
        if table == "parts":
            is_kept = self.kept(rows["series"].to_numpy(), steps)
        else:
            own = whole[whole["stream"].searchsorted(rows["stream"].to_numpy())]
            is_kept = steps > own["last_step"] - self.sketched_steps
        found: Array = is_kept | ~self.is_judged(rows)
        return found


class RecordStore(Protocol):
    """The interface of a store of parts and sketches. Any thread may call it."""

    def append(
        self,
        tables: Mapping[Table, pa.Table],
        watermarks: Mapping[int, Watermark],
        position: Position | None = None,
        given_up: GivenUp = (),
    ) -> None:
        """Durably add these rows and each stream's watermark, or add nothing.

        `position` is one at which the control store had all the numbers that the rows use. Rows
        that a failed call left of the batches that are `given_up` never count.
        """

    def ping(self) -> None:
        """Raises `OutageError` if the store cannot be reached."""

    def watermark(self, stream: int) -> Watermark: ...

    def positions(self) -> dict[int, Position | None]:
        """Of each stream that has a watermark, the latest that it was given."""

    def runs(self) -> set[int]:
        """Those that have rows."""

    def spans(self, run_table: tuple[Table, int]) -> Array: ...

    def read(self, scan: Scan) -> Iterator[pa.Table]:
        """Consecutive stretches of whole steps, each sorted by series, step and stream."""

    def replay(
        self, run: int, stream: int, after_seq: int, rows: int = MOST_ROWS_AT_ONCE
    ) -> Iterator[StoredBatch]:
        """Each later batch. It holds about so many rows at a time."""

    def next_batches(
        self, run: int, after_seqs: Mapping[int, int], rows: int = MOST_ROWS_AT_ONCE
    ) -> dict[int, tuple[int, list[StoredBatch]]]:
        """The same for many streams, in one read of about so many rows.

        Each stream gets the number of the last batch that the read covers, and its batches.
        """

    def sketches(self, run: int, stream: int, first_step: int, end: int) -> Iterator[list[Sketch]]:
        """Consecutive stretches of whole steps, each as it was sent."""

    def odd_rows(self, run: int, stream: int, first_step: int, end: int) -> Iterator[OddRows]: ...

    def profiles(self, run: int, stream: int, first_step: int, end: int) -> Iterator[Profile]: ...

    def latest_sketches(self, run: int, stream: int, limit: int) -> list[Sketch]:
        """Oldest first."""

    def usage(self, run: int) -> Usage: ...

    def compact(self, is_stopping: Callable[[], bool], effort: Effort = "due") -> bool:
        """Sort recent rows and return disk space. True if more may be due at once."""

    def thin(self, run: int, thinning: Thinning) -> None: ...

    def delete(self, run: int) -> None: ...

    def forget(self, streams: Collection[int]) -> None:
        """The watermarks of streams whose runs have been deleted."""

    def damage(self) -> list[Damage]:
        """What reads and checks have found so far."""

    def scrub(self, seconds: float) -> None:
        """Go on looking for damage, for about so long."""

    def verify(self) -> None:
        """Look at every stored row for damage."""

    def give_up(self, damage: Damage) -> None:
        """From now on, do without those rows."""

    def extract(
        self, runs: Mapping[int, Sequence[int]], scratch: Path, check_time: Callable[[], None]
    ) -> AbstractContextManager[list[Extract]]:
        """Files of these runs' parts alone, with at least these series, while the block lasts.

        It may write them into the scratch folder. It leaves out what is damaged. `check_time` may
        raise.
        """

    def snapshot(self) -> AbstractContextManager[Callable[[Path], None]]:
        """A function that writes the records, as they were on entry, as a DuckDB data folder.

        It fails if any is damaged.
        """

    def close(self) -> None: ...
