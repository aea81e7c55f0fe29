"""Finds single requests that lie far outside their columns' ranges. Runs on the sender's thread."""

from typing import Literal, NamedTuple

import numpy as np

from layerwatch_proto import profiles
from layerwatch_proto.parts import Array

# It judges from the first, more leniently until the second, by when it knows each column's tails.
_FEWEST_ROWS, _SETTLED_ROWS = 64, 256
# One column alone must lie this many ranges outside. A quarter of them, and at least 3, need less.
_LONE_RANGES, _MANY_SHARE, _FEWEST_MANY = 10.0, 0.25, 3
_MANY_RANGES, _MOST_MANY_RANGES = 0.2, 4.0
# A blank row is odd if every row so far has had this many values.
_FEWEST_VALUES = 8
# So many odd rows are a shift, which the profiles have shown by then. The ranges take them in.
_MOST_ODD_ROWS = 2048
_AT_ONCE = 128
_GROSS = 1e6


class OddRow(NamedTuple):
    """A row that stands out, and how far each column that does lies outside, in its ranges."""

    row: int
    way: Literal["outside", "missing", "blank"]
    columns: Array
    ranges: Array


class ColumnRanges:
    """Each column's least and greatest value. The heavier its tail, the farther a row may go."""

    def __init__(self, width: int) -> None:
        self._low, self._high = np.full(width, np.nan), np.full(width, np.nan)
        self._core = np.zeros(width)
        self._has_missing = np.zeros(width, bool)
        self._fewest_values = width
        self._first = np.empty((0, width), np.float32)
        self._count = self._odd_count = 0

    def start_from(self, points: Array) -> None:
        """Those of a reference run."""
        self._learn(np.tile(points.T, (-(-_SETTLED_ROWS // points.shape[1]), 1)))
        self._fewest_values = int((np.nan_to_num(points) != 0).mean(axis=1).sum() / 2)

    def add(self, rows: Array) -> tuple[Array, list[OddRow]]:
        """Each row's score, which is odd from 1 on, and the odd ones."""
        scores, odd, start = np.zeros(len(rows)), [], 0
        with np.errstate(all="ignore"):
            while start < len(rows):
                end = start + (_AT_ONCE if self._count >= _SETTLED_ROWS else _FEWEST_ROWS // 2)
                own = rows[start:end]
                if self._count >= _FEWEST_ROWS:
                    scores[start:end], found = self._judge(own)
                    odd += [each._replace(row=each.row + start) for each in found]
                    self._odd_count = max(self._odd_count + len(found) - (not found), 0)
                is_shift = self._odd_count > _MOST_ODD_ROWS
                self._learn(own if is_shift else own[scores[start:end] < 1])
                self._odd_count *= not is_shift
                start = end
        return scores, odd

    def _judge(self, rows: Array) -> tuple[Array, list[OddRow]]:
        span, is_finite = self._high - self._low, np.isfinite(rows)
        outside = np.fmax(self._low - rows, rows - self._high) / np.where(span > 0, span, np.inf)
        outside = np.where(is_finite & (outside > 0), outside, 0)
        is_missing = ~is_finite & ~self._has_missing
        is_blank = (np.count_nonzero(rows, axis=1) == 0) & (self._fewest_values >= _FEWEST_VALUES)
        caution = max(_SETTLED_ROWS / self._count, 1)
        heaviness = np.fmax(span / (2 * self._core), 1)
        lone = outside / (_LONE_RANGES * heaviness**2 * caution)
        many = outside / ((_MANY_RANGES * heaviness**2.5).clip(max=_MOST_MANY_RANGES) * caution)
        scores, needed = lone.max(axis=1), max(int(_MANY_SHARE * (span > 0).sum()), _FEWEST_MANY)
        if len(some := np.flatnonzero(np.count_nonzero(many, axis=1) >= needed)):
            scores[some] = np.maximum(scores[some], np.sort(many[some], axis=1)[:, -needed])
        scores[is_missing.any(axis=1) | is_blank] = _GROSS
        found = []
        for row in np.flatnonzero(scores >= 1).tolist():
            if is_missing[row].any():
                columns = np.flatnonzero(is_missing[row])
                found.append(OddRow(row, "missing", columns, outside[row, columns]))
                continue
            is_many = (many[row] >= 1).sum() >= needed
            columns = np.flatnonzero((many if is_many else lone)[row] >= 1)
            columns = columns[np.argsort(-outside[row, columns], kind="stable")]
            found.append(
                OddRow(row, "blank" if is_blank[row] else "outside", columns, outside[row, columns])
            )
        return scores, found

    def _learn(self, rows: Array) -> None:
        if not len(rows):
            return
        is_finite = np.isfinite(rows)
        if not is_finite.all():
            self._has_missing |= ~is_finite.all(axis=0)
            rows = np.where(is_finite, rows, np.nan)
        # Services often warm up on blank inputs.
        if not self._count and not len(rows := rows[rows.any(axis=1)]):
            return
        self._low = np.fmin(self._low, np.fmin.reduce(rows))
        self._high = np.fmax(self._high, np.fmax.reduce(rows))
        self._fewest_values = min(self._fewest_values, int(np.count_nonzero(rows, axis=1).min()))
        if self._count < _SETTLED_ROWS:
            self._first = np.concatenate([self._first, rows])
            tenths = profiles.quantiles(np.sort(self._first.T), (0.1, 0.9))
            self._core = np.diff(tenths.astype(np.float64))[:, 0]
        self._count += len(rows)
        if self._count >= _SETTLED_ROWS:
            self._first = self._first[:0].copy()
