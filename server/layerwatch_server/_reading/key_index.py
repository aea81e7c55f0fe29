"""A set of records' keys, in which many are looked up at once."""

import numpy as np

from layerwatch_proto import limits
from layerwatch_proto.parts import Array


class KeyIndex:
    """A sorted index of (series, step) pairs, in which many are looked up at once."""

    def __init__(self, series: Array, steps: Array) -> None:
        # A step and a series do not fit in one integer, but a step's rank does.
        self._steps = np.unique(steps)
        keys = self._packed(series, steps)
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]

    def find(self, series: Array, steps: Array) -> Array:
        """Each key's position among those given at first, or -1."""
        if not len(self._keys):
            return np.full(len(steps), -1)
        keys = self._packed(series, steps)
        nearest = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        is_found = (self._keys[nearest] == keys) & np.isin(steps, self._steps)
        return np.where(is_found, self._order[nearest], -1)

    def _packed(self, series: Array, steps: Array) -> Array:
        keys: Array = self._steps.searchsorted(steps) * limits.SERIES_PER_RUN + series
        return keys
