"""A buffer notes what was measured, on the program's thread. The sender turns it into parts."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from layerwatch._kernels.base import FIELDS, as_parts
from layerwatch._kernels.queue import ROW_BITS, QueueResults
from layerwatch._kernels.transfer import Download
from layerwatch._steps.moment import Moment, Request
from layerwatch_proto import histogram
from layerwatch_proto.merge import merge
from layerwatch_proto.parts import COUNTS, LARGEST_FLOAT, Array, Parts, l2

NO_REQUEST = -1
_MEAN = FIELDS.index("mean")


@dataclass(eq=False, slots=True)
class RecordBuffer:
    """Which row of statistics belongs to which series and moment, in the order of measuring."""

    # A series' number and a row's id in turn, flat, since that converts fast.
    entries: list[int] = field(default_factory=list)
    # Each moment, and where its entries begin. The last one is `moment`.
    moments: list[tuple[Moment, int]] = field(default_factory=list)
    moment: Moment | None = None
    has_histograms: bool = False
    # Pairs of ids: a gradient, and the loss scale that it still carries.
    scaled: list[tuple[int, int]] = field(default_factory=list)
    # An update, and the sample of the weight that it changed.
    weights: list[tuple[int, int]] = field(default_factory=list)
    # Something that did not happen if a flag turns out to be set, and that flag.
    unless_set: list[tuple[int, int]] = field(default_factory=list)
    # Flags that are worth a record only if they are set.
    if_set: list[int] = field(default_factory=list)
    # What each signal has read.
    notes: defaultdict[Any, list[Any]] = field(default_factory=lambda: defaultdict(list))
    finished_requests: list[Request] = field(default_factory=list)
    # The step to which the run went back, if a new attempt begins here.
    restart_at: int | None = None
    # Set as it is sealed.
    results: list[QueueResults] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.entries) // 2

    @property
    def is_empty(self) -> bool:
        return (
            not (self.entries or self.notes or self.finished_requests) and self.restart_at is None
        )

    @property
    def downloads(self) -> list[Download]:
        return [each.arrays for each in self.results if isinstance(each.arrays, Download)]

    def add(self, series: Iterable[int], rows: Iterable[int]) -> None:
        """At the latest moment, each of these series with its row."""
        self.entries += chain.from_iterable(zip(series, rows, strict=False))

    def steps(self) -> tuple[int, int]:
        steps = [moment.step for moment, _ in self.moments]
        return min(steps), max(steps)

    def is_ready(self) -> bool:
        """Whether its results are in, and its steps are certain."""
        now = time.monotonic()
        is_held = any(moment.held_until > now for moment, _ in self.moments)
        return not is_held and all(download.ready() for download in self.downloads)

    def to_parts(self, table: "RowTable") -> tuple[Parts, Array]:
        """One part for each entry, in the order of measuring, and the request of each."""
        series, ids = np.fromiter(self.entries, np.int64, len(self.entries)).reshape(-1, 2).T
        moments = [moment for moment, _ in self.moments]
        sizes = np.diff([*(start for _, start in self.moments), len(self.entries)]) // 2
        is_void = np.zeros(len(table.rows), bool)
        if self.unless_set:
            subjects, flags = table.index(self.unless_set).T
            is_void[subjects] = table.rows[flags, _MEAN] != 0
        if self.if_set:
            flags = table.index(self.if_set)
            is_void[flags] = table.rows[flags, _MEAN] == 0
        index = table.index(ids)
        kept = ~is_void[index]
        parts = self._measured(table).take(index[kept])
        owners = np.repeat(np.arange(len(moments)), sizes)[kept]
        parts.rows["series"] = series[kept]
        parts.rows["step"] = np.array([moment.step for moment in moments], np.int64)[owners]
        parts.rows["time"] = np.array([moment.time for moment in moments])[owners]
        requests = [NO_REQUEST if m.request is None else m.request.number for m in moments]
        return parts, np.array(requests, np.int64)[owners]

    def _measured(self, table: "RowTable") -> Parts:
        values, owners = table.samples()
        moments = table.rows[:, len(COUNTS) :]
        if self.scaled:
            gradients, scales = table.index(self.scaled).T
            divisors, scale = np.ones(len(table.rows)), table.rows[scales, _MEAN]
            divisors[gradients] = np.where(scale > 0, scale, 1)
            with np.errstate(over="ignore", invalid="ignore"):
                moments /= divisors[:, None]
                values /= divisors[owners]
        moments.clip(-LARGEST_FLOAT, LARGEST_FLOAT, out=moments)
        rows = as_parts(table.rows)
        if self.weights:
            updates, weights = table.index(self.weights).T
            rows["weight_l2"][updates] = np.minimum(l2(rows[weights]), LARGEST_FLOAT)
        if not len(values):
            return Parts(rows)
        rows["buckets"], buckets = histogram.from_samples(values, owners, len(rows))
        return Parts(rows, buckets)


class RowTable:
    """The rows of one sealed buffer, from all of its queues, which are found by their ids."""

    def __init__(self, results: list[QueueResults]) -> None:
        self._results = results
        rows, self._samples, picks = zip(*(each.unpacked() for each in results), strict=True)
        numbers = [each.base >> ROW_BITS for each in results]
        self.rows: Array = np.concatenate(rows)
        self._picks = dict(zip(numbers, picks, strict=True))
        self._first_rows = np.cumsum([0, *map(len, rows[:-1])])
        self._by_queue = np.zeros(numbers[-1] + 1, np.int64)
        self._by_queue[numbers] = self._first_rows

    def index(self, ids: object) -> Array:
        numbers = np.asarray(ids, np.int64)
        positions: Array = self._by_queue[numbers >> ROW_BITS] + (numbers & (1 << ROW_BITS) - 1)
        return positions

    def merged(self, groups: Sequence[list[int]]) -> Array:
        """One part for each list of ids."""
        sizes = np.array(list(map(len, groups)))
        parts = Parts(as_parts(self.rows[self.index(list(chain.from_iterable(groups)))]))
        return merge(parts, sizes.cumsum() - sizes).rows

    def picked(self, pick: int) -> Array:
        queue, number = divmod(pick, 1 << ROW_BITS)
        values: Array = self._picks[queue][number]
        return values

    def samples(self) -> tuple[Array, Array]:
        """All sampled values, and the row to which each belongs."""
        values: list[Array] = [np.empty(0)]
        owners: list[Array] = [np.empty(0, np.int64)]
        for each, own, first in zip(self._results, self._samples, self._first_rows, strict=True):
            if each.sampled_rows:
                values += own
                owners.append(np.repeat(np.add(each.sampled_rows, first), each.sample_sizes))
        with np.errstate(invalid="ignore"):
            return np.concatenate(values), np.concatenate(owners)
