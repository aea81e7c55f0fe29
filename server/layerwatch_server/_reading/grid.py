"""Tables whose columns are buckets of steps: the base of matrices, and histograms over time."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._reading import extremes
from layerwatch_server._reading.ranks import MergedRecords

MOST_CELLS = 2_000_000
FLAGS = ("nonfinite", "incomplete")
# Sums are held this much smaller, so that none overflows.
SUM_SCALE = 2.0**-60


class Grid:
    """A table with a bounded number of columns of steps, which widen as more steps come.

    Each plane combines its cells' values with its own function.
    """

    def __init__(self, rows: int, most_columns: int, shift: int = 0, **planes: np.ufunc) -> None:
        """Its columns are at least `2**shift` steps wide."""
        self.first_steps = self.last_steps = np.zeros(0, np.int64)
        self._combine = planes
        self._most_columns = most_columns
        self.shift = shift
        # With room for more columns, since copying them all at each stretch would cost the most.
        self._cells = {name: np.zeros((0, rows)) for name in planes}

    @property
    def planes(self) -> dict[str, Array]:
        """By column, and then by row."""
        return {name: cells[: len(self.first_steps)] for name, cells in self._cells.items()}

    def add(self, rows: Array, steps: Array, **values: Array) -> None:
        """The steps follow all earlier ones."""
        new, known = distinct(steps), self.planes
        firsts, lasts = (np.concatenate([old, new]) for old in (self.first_steps, self.last_steps))
        self.shift = extremes.shift_for(firsts, self._most_columns, self.shift)
        starts = run_starts(firsts >> self.shift)
        old_starts = starts[starts < len(self.first_steps)]
        self.first_steps, self.last_steps = firsts[starts], np.maximum.reduceat(lasts, starts)
        # Neighbours mostly share a cell, and combining them in place is quicker than scattering.
        cell_starts = run_starts(rows, steps >> self.shift)
        columns = self.first_steps.searchsorted(steps[cell_starts], "right") - 1
        for name, combine in self._combine.items():
            old, cells = known[name], self._cells[name]
            if len(old_starts) < len(old) or len(cells) < len(starts):
                shape = (min(2 * len(starts), self._most_columns), old.shape[1])
                cells = self._cells[name] = np.full(shape, 0.0 if combine is np.add else np.nan)
                cells[: len(old_starts)] = (
                    old if len(old_starts) == len(old) else combine.reduceat(old, old_starts)
                )
            if combine is not np.add or values[name].any():
                own = combine.reduceat(values[name], cell_starts, dtype=float)
                combine.at(cells.reshape(-1), columns * old.shape[1] + rows[cell_starts], own)

    def widen(self, positions: Array) -> None:
        """Add empty rows before these, where every plane adds."""
        self._cells = {name: np.insert(c, positions, 0, axis=1) for name, c in self._cells.items()}

    def steps(self) -> dict[str, list[int]]:
        return {"steps": self.first_steps.tolist(), "last_steps": self.last_steps.tolist()}


def distinct(steps: Array) -> Array:
    first = steps.min()
    if steps.max() - first > len(steps):
        return np.unique(steps)
    is_there = np.zeros(len(steps) + 1, bool)
    is_there[steps - first] = True
    found: Array = np.flatnonzero(is_there) + first
    return found


def histograms(stretches: Iterable[MergedRecords], columns: int) -> dict[str, Any]:
    """Of one series. Where a column has several, their counts add."""
    keys = np.zeros(0, np.int16)
    grid = Grid(0, min(columns, MOST_CELLS // 2000), counts=np.add)
    for stretch in stretches:
        parts = stretch.parts
        if not len(parts.buckets):
            continue
        new = np.setdiff1d(parts.buckets["key"], keys)
        grid.widen(keys.searchsorted(new))
        keys = np.union1d(keys, new)
        steps = np.repeat(parts.rows["step"], parts.rows["buckets"])
        rows = keys.searchsorted(parts.buckets["key"])
        grid.add(rows, steps, counts=histogram.estimated_counts(parts))
    lower, upper = histogram.bucket_edges(keys)
    counts = grid.planes["counts"].tolist()
    return grid.steps() | {"lower": lower.tolist(), "upper": upper.tolist(), "counts": counts}
