"""Sketches: a few features of a model's input or output, which see what its moments cannot.

A summary describes any number of calls, so the same type serves for a call, a stretch of calls
and a baseline. The client and the server score calls with the same arithmetic.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array

CELLS = 48
# These and the pattern are averages over a batch's items, so they do not depend on its size.
MEAN, ABS_MEAN, ZEROS, ROUGHNESS, LOG_LENGTH = range(5)
# These do.
SPREAD, MIN, MAX = range(5, 8)
PATTERN = slice(8, 8 + 2 * CELLS)
HALVES = (slice(8, 8 + CELLS), slice(8 + CELLS, 8 + 2 * CELLS))
FEATURES = PATTERN.stop
LARGEST = 1e30

_ID_DTYPES = ("int64", "int32", "int16")
# A few cells can be rare events of their own, as sparse columns are.
_CELLS_THAT_MUST_AGREE = 6
_YOUNG_CALLS = 100
_PLAIN_SHARE = 0.9
_TINY = 1e-35
_FEWEST_TABLE_ROWS = 8
# A tail is heavy if one batch's extreme has differed from the usual one by as much again.
_HEAVY_REACH = 1.0


def holds_ids(dtype: str) -> bool:
    return dtype in _ID_DTYPES


@dataclass(frozen=True)
class Summary:
    """The mean, variance and range of a tensor's features over any number of calls."""

    calls: float
    dtype: str
    # The least and the most of each dimension, and the means of the first and of their product.
    smallest: tuple[int, ...]
    largest: tuple[int, ...]
    items: float
    numel: float
    # Of each feature, over the calls.
    mean: Array
    variance: Array
    low: Array
    high: Array

    @staticmethod
    def of_calls(dtype: str, shapes: Array, features: Array) -> "Summary":
        """Both arrays have a row for each call."""
        sizes = (tuple(shapes.min(axis=0).tolist()), tuple(shapes.max(axis=0).tolist()))
        means = (float(shapes[:, 0].mean()), float(shapes.prod(axis=1).mean()))
        moments = (features.mean(0), features.var(0), features.min(0), features.max(0))
        return Summary(len(features), dtype, *sizes, *means, *moments)

    @staticmethod
    def of_sketch(sketch: Sketch) -> "Summary":
        values = np.frombuffer(sketch.features, "<f4").astype(np.float64)
        if sketch.calls == 1:
            moments = (values, _NO_VARIANCE, values, values)
        else:
            mean, spread, low, high = values.reshape(4, FEATURES)
            moments = (mean, spread * spread, low, high)
        sizes = (tuple(sketch.shape), tuple(sketch.largest_shape or sketch.shape))
        return Summary(sketch.calls, sketch.dtype, *sizes, sketch.items, sketch.numel, *moments)

    def to_sketch(
        self, series: int, step: int, number: int | None = None, label: str | None = None
    ) -> Sketch:
        calls = max(round(self.calls), 1)
        rows = [self.mean, np.sqrt(self.variance), self.low, self.high][: 1 if calls == 1 else 4]
        features = np.concatenate(rows).astype("<f4").tobytes()
        largest = None if self.largest == self.smallest else list(self.largest)
        sizes = (list(self.smallest), self.items, self.numel)
        return Sketch(series, step, self.dtype, *sizes, features, calls, largest, number, label)

    @property
    def form(self) -> tuple[str, int]:
        return self.dtype, len(self.smallest)

    @property
    def unit(self) -> float:
        """The size of a typical variation between elements."""
        return float(self.mean[SPREAD] or self.mean[ABS_MEAN] or 1.0)

    @property
    def is_mask(self) -> bool:
        is_whole = holds_ids(self.dtype) or self.dtype == "bool"
        return is_whole and self.low[MIN] >= 0 and self.high[MAX] <= 1

    @property
    def is_table(self) -> bool:
        """Its columns have profiles. It has no cells, which would show a single row's values."""
        return not self.high[HALVES[1]].any() and bool(self.high[ABS_MEAN])

    def like(self, other: "Summary") -> "Summary":
        """Without its cells, if the other has none."""
        if self.is_table or not other.is_table:
            return self
        kept = np.arange(FEATURES) < HALVES[holds_ids(self.dtype)].start
        moments = {name: getattr(self, name) * kept for name in ("mean", "variance", "low", "high")}
        return replace(self, **moments)

    def merged(self, other: "Summary", most_calls: float = np.inf) -> "Summary":
        """Past `most_calls`, earlier calls fade from the means, though not from the ranges."""
        calls = min(self.calls + other.calls, max(most_calls, 2 * other.calls))
        share = other.calls / calls
        gap = other.mean - self.mean
        return Summary(
            calls,
            self.dtype,
            tuple(map(min, self.smallest, other.smallest)),
            tuple(map(max, self.largest, other.largest)),
            self.items + share * (other.items - self.items),
            self.numel + share * (other.numel - self.numel),
            self.mean + share * gap,
            (1 - share) * (self.variance + share * gap * gap) + share * other.variance,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
        )

    def noisiness(self, items: float | Array, numel: float | Array) -> Array:
        """How many times noisier than this baseline's calls one of that size is. At least 1."""
        smallness: Array = np.maximum(np.maximum(self.items / items, self.numel / numel), 1)
        return np.sqrt(smallness)

    def oddness(self, features: Array, noisiness: Array) -> Array:
        """For each row of features, how far it lies from this baseline. Odd from 1 on.

        The measure is the farthest that the baseline's own calls have reached, so it assumes no
        distribution.
        """
        below, above = self._limits
        deviation = features - self.mean
        scores = np.maximum(deviation / above, -deviation / below) / noisiness[:, None]
        pattern = np.partition(scores[:, PATTERN], -_CELLS_THAT_MUST_AGREE)
        # In a much smaller batch, a cell is no longer an average.
        pattern = pattern[:, -_CELLS_THAT_MUST_AGREE] * (noisiness < 1.5)
        found: Array = np.maximum(scores[:, : PATTERN.start].max(axis=1), pattern)
        least = self.low[SPREAD]
        if least > 0 and self.smallest[-1] >= 8 and not (self.is_mask or self._has_wild_moments):
            # Shrinking cannot go far in steps of a difference, so it is measured as a ratio.
            typical = self.mean[SPREAD]
            allowed = np.maximum(2.5 * np.log(typical / least) * noisiness, np.log(8))
            spreads = np.maximum(features[:, SPREAD], typical * 1e-12)
            found = np.maximum(found, np.log(typical / spreads) / allowed / self._caution**0.5)
        return found

    def is_plain(self, features: Array) -> bool:
        """A quick test that one call is far from odd, as nearly all are."""
        low, high = self._plain_range
        return bool(((features >= low) & (features <= high)).all())

    @cached_property
    def _plain_range(self) -> tuple[Array, Array]:
        below, above = self._limits
        low = self.mean - _PLAIN_SHARE * below
        low[SPREAD] = max(low[SPREAD], self.mean[SPREAD] / 4)
        return low, self.mean + _PLAIN_SHARE * above

    @cached_property
    def _has_wild_moments(self) -> bool:
        """Those of a table follow its largest column, which may have a heavy tail."""
        reach = np.maximum(self.mean - self.low, self.high - self.mean)[[MIN, MAX]]
        is_heavy = bool((reach > _HEAVY_REACH * np.abs(self.mean[[MIN, MAX]]).max()).any())
        return self.is_table and (self.items < _FEWEST_TABLE_ROWS or is_heavy)

    @property
    def _caution(self) -> float:
        """A young baseline has not yet seen how far healthy calls go."""
        return max(_YOUNG_CALLS / self.calls, 1.0)

    @cached_property
    def _limits(self) -> tuple[Array, Array]:
        unit, sigma = self.unit, np.sqrt(self.variance)
        reach = np.maximum([self.mean - self.low, self.high - self.mean], 3.3 * sigma)
        floors = np.full(FEATURES, 0.1 * unit)
        floors[ZEROS], floors[[MIN, MAX]] = 0.1, unit
        if holds_ids(self.dtype):
            floors[ROUGHNESS], floors[HALVES[0]] = 0.2, 0.01
        for half in HALVES:
            # `np.median` takes ten times as long. The count is even.
            ordered = np.sort(reach[:, half], axis=None)
            middle = len(ordered) // 2
            floors[half] = np.maximum(floors[half], (ordered[middle - 1] + ordered[middle]) / 2)
        # A tail that has reached many deviations out will reach much farther.
        heaviness = np.minimum(reach / (1.5 * sigma + _TINY), 10)
        factor = np.maximum(heaviness, 2.2 if self.items >= 16 else 3.0)
        limits = np.maximum(reach, floors) * factor * self._caution + _TINY
        limits[:, LOG_LENGTH] = np.inf
        if self.is_mask:
            # A batch with more padding than any before is no fault.
            limits[:, :MIN] = limits[:, PATTERN] = np.inf
        if self._has_wild_moments:
            limits[:] = np.inf
        return limits[0], limits[1]


_NO_VARIANCE = np.zeros(FEATURES)


def check(sketch: Sketch) -> None:
    size = 4 * FEATURES * (1 if sketch.calls == 1 else 4)
    if len(sketch.features) != size:
        raise ProtocolError(
            "malformed", f"a sketch's `features` has {len(sketch.features)} bytes, not {size}"
        )
    if not np.abs(np.frombuffer(sketch.features, "<f4")).max() <= 2 * LARGEST:
        raise ProtocolError("malformed", "a sketch's `features` is not within 1e30")
    if len(sketch.largest_shape or sketch.shape) != len(sketch.shape):
        raise ProtocolError("malformed", "a sketch's shapes differ in their number of dimensions")
