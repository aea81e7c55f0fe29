"""Which rows count. ClickHouse has no transaction over two tables, so a commit is one row.

Rows go in first, and count once their stream's commit, in the table `ledger`, covers their batch.
Thinning writes the rows that stay once more, under a new epoch, and then commits that epoch.
"""

from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct

from layerwatch_proto.parts import Array
from layerwatch_server._store.position import Position
from layerwatch_server._store.records import SPAN, Table, Watermark
from layerwatch_server._store.row_range import RunTable

_MOST_SPANS = 8


class Span(NamedTuple):
    """How many rows a stream has in a range of batches and steps, as in SPAN."""

    rows: int
    first_seq: int
    last_seq: int
    first_step: int
    last_step: int


class StreamCommit(Struct, frozen=True, omit_defaults=True):
    """What has been committed of one stream: which batches count, and where their rows lie."""

    # None until the stream has rows.
    run: int | None = None
    watermark: Watermark = Watermark()
    spans: dict[Table, list[Span]] = {}
    # The batches up to this one count in this epoch, and later ones in epoch 0.
    thinned_seq: int = 0
    epoch: int = 0
    # Whether rows that no longer count have yet to be removed.
    has_leftovers: bool = False
    is_deleted: bool = False
    # The control store's, when the stream was last written.
    position: Position | None = None
    # The first and last of batches that count as empty, whatever a failed commit has left of them.
    void: list[tuple[int, int]] = []


class CommitIndex:
    """Each stream's latest commit, in memory. Only the holder of the write lock updates it."""

    def __init__(self, commits: Mapping[int, StreamCommit]) -> None:
        self.commits: dict[int, StreamCommit] = {}
        self._by_run: dict[int, dict[int, StreamCommit]] = {}
        self.update(commits)

    def of_run(self, run: int) -> dict[int, StreamCommit]:
        return dict(self._by_run.get(run, {}))

    def runs(self) -> list[int]:
        return sorted(self._by_run)

    def update(self, commits: Mapping[int, StreamCommit]) -> None:
        for stream, commit in commits.items():
            if commit.is_deleted:
                self._by_run.pop(-1 if commit.run is None else commit.run, None)
            elif commit.run is not None:
                self._by_run.setdefault(commit.run, {})[stream] = commit
        # Last, since a reader that sees a watermark takes the rows up to it to be there.
        self.commits |= commits

    def forget(self, streams: Collection[int]) -> None:
        self.commits = {n: each for n, each in self.commits.items() if n not in streams}

    def spans(self, run_table: RunTable) -> Array:
        table, run = run_table
        commits = self.of_run(run).items()
        return np.array([(n, *span) for n, e in commits for span in e.spans.get(table, ())], SPAN)


def counts(rows: pa.Table, commits: Mapping[int, StreamCommit]) -> Array:
    """Whether each row counts, among those of one run with these commits."""
    streams, seqs, epochs = (rows[name].to_numpy() for name in ("stream", "seq", "epoch"))
    facts = sorted((n, e.watermark.seq, e.thinned_seq, e.epoch) for n, e in commits.items())
    numbers, last, thinned, epoch = np.array(facts).T
    own = numbers.searchsorted(streams) if len(facts) > 1 else 0
    is_covered = seqs <= last[own]
    for number, commit in commits.items() if not is_covered.all() else ():
        for first, end in commit.watermark.early:
            is_covered |= (streams == number) & (seqs >= first) & (seqs <= end)
    for number, commit in commits.items():
        for first, end in commit.void:
            is_covered &= (streams != number) | (seqs < first) | (seqs > end)
    found: Array = is_covered & (epochs == np.where(seqs <= thinned[own], epoch[own], 0))
    return found


def uncovered(
    known: Watermark, new: Mapping[Table, pa.Table], stream: int, first: int, last: int
) -> Iterator[tuple[int, int]]:
    """The stretches of these batches that have not been committed, nor come early just now."""
    own = (rows["seq"].to_numpy()[rows["stream"].to_numpy() == stream] for rows in new.values())
    arrived = [(seq, seq) for seqs in own for seq in np.unique(seqs).tolist()]
    for start, end in sorted([(0, known.seq), *known.early, *arrived, (last + 1, last + 1)]):
        if first <= min(start - 1, last):
            yield first, min(start - 1, last)
        first = max(first, end + 1)


def with_span(spans: list[Span], new: Span) -> list[Span]:
    """Reads take a span's rows for evenly spread, so the two that are most alike are joined."""
    spans = [*spans, new]
    if len(spans) > _MOST_SPANS:
        errors = [_unevenness(*pair) for pair in pairwise(spans)]
        at = errors.index(min(errors))
        spans[at : at + 2] = [_joined(*spans[at : at + 2])]
    return spans


def _joined(a: Span, b: Span) -> Span:
    seqs = (min(a.first_seq, b.first_seq), max(a.last_seq, b.last_seq))
    steps = (min(a.first_step, b.first_step), max(a.last_step, b.last_step))
    return Span(a.rows + b.rows, *seqs, *steps)


def _unevenness(a: Span, b: Span) -> float:
    """The most rows by which the joined span would misjudge either."""
    whole = _joined(a, b)
    seqs = whole.rows / (whole.last_seq - whole.first_seq + 1)
    steps = whole.rows / (whole.last_step - whole.first_step + 1)
    return max(
        each.rows
        - min(
            seqs * (each.last_seq - each.first_seq + 1),
            steps * (each.last_step - each.first_step + 1),
        )
        for each in (a, b)
    )
