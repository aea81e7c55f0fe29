"""Where the features of healthy calls lie on average, and how far a stretch of calls has moved."""

import numpy as np
from msgspec import Struct, field

from layerwatch_proto import sketches
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import FEATURES, Summary

# The level follows the stream over about this many stretches.
_MEMORY = 200
# A young level knows its wander poorly: after this many stretches, chance still counts double.
_YOUNG_STRETCHES = 5
# A feature that has never varied is not divided by zero.
_LEAST_VARIANCE = 1e-60
# Items are taken to differ by at least this much, so that a tiny move of a steady feature is no
# large effect. The first is in the summary's units, and the others in those of their features.
_VALUE_FLOOR, _ZEROS_FLOOR, _LOG_LENGTH_FLOOR = 0.05, 0.03, 0.3
_REPEATS_FLOOR, _ID_SHARE_FLOOR = 0.05, 0.01


def zeros() -> Array:
    return np.zeros(FEATURES)


class Level(Struct):
    """The slowly moving average of a tensor's features, against which a shift is measured."""

    summary: Summary
    stretches: int = 0
    # How much the means of stretches vary beyond what independent calls would. Consecutive
    # batches of a text, or a day's requests, are alike.
    wander: Array = field(default_factory=zeros)

    def learn(self, stretch: Summary) -> None:
        self.stretches += 1
        chance = self.summary.variance * self._noisiness(stretch) ** 2 / stretch.calls
        excess = (stretch.mean - self.summary.mean) ** 2 - chance
        self.wander = self.wander + (excess - self.wander) / min(self.stretches, _MEMORY)
        self.summary = self.summary.merged(stretch, _MEMORY * stretch.calls)

    def sigmas(self, deviation: Array, calls: float | Array, like: Summary) -> Array:
        """A mean's deviation over so many calls of that size, against what chance would give."""
        summary = self.summary
        each = summary.variance.copy()
        if sketches.holds_ids(summary.dtype):
            # An id too rare to have varied yet still comes by chance, as counts do.
            shares = sketches.HALVES[0]
            each[shares] = np.maximum(each[shares], np.abs(deviation[shares]) / summary.numel)
        chance = each * (self._noisiness(like) ** 2 / calls + 1 / summary.calls)
        youth = 1 + _YOUNG_STRETCHES / max(self.stretches, 1)
        variance = (chance + np.maximum(self.wander, 0)) * youth + _LEAST_VARIANCE
        found: Array = deviation / np.sqrt(variance)
        return found

    def effect(self, deviation: Array) -> Array:
        """Its size against the differences between single items. 0 for what depends on a batch."""
        summary = self.summary
        floors = np.full(FEATURES, _VALUE_FLOOR * summary.unit)
        floors[sketches.ZEROS], floors[sketches.LOG_LENGTH] = _ZEROS_FLOOR, _LOG_LENGTH_FLOOR
        if sketches.holds_ids(summary.dtype):
            floors[sketches.ROUGHNESS], floors[sketches.HALVES[0]] = _REPEATS_FLOOR, _ID_SHARE_FLOOR
        floors[sketches.SPREAD : sketches.PATTERN.start] = np.inf
        between_items = np.sqrt(summary.variance * summary.items)
        # A batch's items share their length.
        between_items[sketches.LOG_LENGTH] /= np.sqrt(summary.items)
        found: Array = np.abs(deviation) / np.maximum(between_items, floors)
        return found

    def _noisiness(self, like: Summary) -> float:
        return float(self.summary.noisiness(like.items, like.numel))
