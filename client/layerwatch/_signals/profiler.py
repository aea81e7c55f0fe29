"""Sums a stream of rows up in profiles, within a budget of bytes. Runs on the sender's thread."""

import time
from collections.abc import Sequence

import numpy as np

from layerwatch._base.text import as_name
from layerwatch._steps.moment import Moment
from layerwatch_proto import limits, profiles
from layerwatch_proto.messages import Profile, ProfileKind
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import ROWS, Distribution

# Of fewer different rows, a profile would show the rows themselves.
_FEWEST_DIFFERENT = 16
# A value of a single row is rounded to this share of the usual gap between points.
_BLUR = 1 / 4
# A table may send this much at once, and then this much in a second. Rows in between are left out.
_BURST_BYTES, _BURST_PROFILES, _BYTES_PER_SECOND = 4 << 20, 64, 1024
_GOLDEN = 0.6180339887


class Profiler:
    """Makes a profile of each `ROWS` rows of one table."""

    def __init__(self, series: int, kind: ProfileKind, width: int, names: list[str] | None) -> None:
        self._facts = series, kind, width, names
        self._is_of_inputs = kind in ("columns", "channels")
        self._points = profiles.POINTS if self._is_of_inputs else limits.POINTS
        self._rows = np.empty((ROWS, width), np.float32)
        self._count = self._made = 0
        self._first: Moment | None = None
        self._seconds_each = 4 * width * self._points / _BYTES_PER_SECOND
        self._burst = max(_BURST_BYTES / _BYTES_PER_SECOND, _BURST_PROFILES * self._seconds_each)
        # By the monotonic clock. It takes no rows before then.
        self.idle_until = time.monotonic() - self._burst

    def add(self, rows: Array, moments: Sequence[Moment]) -> list[Profile]:
        """`moments` has one for each row."""
        found, start, now = [], 0, time.monotonic()
        while start < len(rows) and now >= self.idle_until:
            taken = rows[start : start + ROWS - self._count]
            self._first = self._first if self._count else moments[start]
            self._rows[self._count : self._count + len(taken)] = taken
            self._count, start = self._count + len(taken), start + len(taken)
            if self._count == ROWS:
                self._count = 0
                if not self._is_of_inputs or _are_varied(self._rows):
                    found.append(self._profile(moments[start - 1].step))
                    self.idle_until = max(self.idle_until, now - self._burst) + self._seconds_each
        return found

    def _profile(self, step: int) -> Profile:
        series, kind, width, names = self._facts
        self._made += 1
        values = self._rows.T.copy()
        values[np.isinf(values)] = np.nan
        values.clip(-profiles.LARGEST, profiles.LARGEST, out=values).sort(axis=1)
        counts = (is_finite := values == values).sum(axis=1)
        with np.errstate(all="ignore"):
            means = values.sum(axis=1, where=is_finite, dtype=np.float64) / counts
            places = profiles.thinned(np.arange(ROWS), self._points, self._made * _GOLDEN % 1)
            points = _blurred(values, places) if self._is_of_inputs else values[:, places]
            # The mean of one value is that value.
            means[counts < 2] = np.nan
        packed = Distribution(means, 1 - counts / ROWS, points).packed()
        request = self._first.request if self._first else None
        label = None if request is None or request.label is None else as_name(request.label)
        number = None if request is None else request.number
        return Profile(series, step, kind, width, ROWS, packed, names, number, label)


def _are_varied(rows: Array) -> bool:
    different: set[bytes] = set()
    return any(different.add(row.tobytes()) or len(different) >= _FEWEST_DIFFERENT for row in rows)  # type: ignore[func-returns-value]


def _blurred(ordered: Array, places: Array) -> Array:
    """A value that several rows have, as a category or a sentinel does, stays exact."""
    points = ordered[:, places]
    is_shared = (points == ordered[:, places - 1]) | (points == ordered[:, (places + 1) % ROWS])
    gaps = np.diff(points)
    gaps[gaps == 0] = np.nan
    gap = profiles.quantiles(np.sort(gaps), [0.5])
    unit = np.exp2(np.floor(np.log2(np.where(gap > 0, gap, np.abs(points)) * _BLUR)))
    rounded = np.round(points / unit.astype(np.float64)) * unit
    return np.where(is_shared | ~np.isfinite(rounded), points, rounded)
