"""Tables whose columns are buckets of steps: the matrix of layers, and histograms over time."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._reading import extremes
from layerwatch_server._reading.ranks import Records
from layerwatch_server._reading.values import Values

Reduction = Literal["extreme", "max", "min", "mean"]
MOST_CELLS = 2_000_000
_FLAGS = ("nonfinite", "incomplete")
# Sums are held this much smaller, so that none overflows.
SUM_SCALE = 2.0**-60


class Grid:
    """Each plane combines its cells' values with its own function. Columns widen as they fill."""

    def __init__(self, rows: int, most_columns: int, **planes: np.ufunc) -> None:
        self.first_steps = self.last_steps = np.zeros(0, np.int64)
        self.planes = {name: np.zeros((0, rows)) for name in planes}
        self._combine = planes
        self._most_columns = most_columns
        self._shift = 0

    def add(self, rows: Array, steps: Array, **values: Array) -> None:
        """The steps follow all earlier ones."""
        new = np.unique(steps)
        firsts, lasts = (np.concatenate([old, new]) for old in (self.first_steps, self.last_steps))
        self._shift = extremes.shift_for(firsts, self._most_columns, self._shift)
        starts = run_starts(firsts >> self._shift)
        old_starts = starts[starts < len(self.first_steps)]
        self.first_steps, self.last_steps = firsts[starts], np.maximum.reduceat(lasts, starts)
        columns = self.first_steps.searchsorted(steps, "right") - 1
        for name, combine in self._combine.items():
            old = self.planes[name]
            plane = np.full((len(starts), old.shape[1]), 0.0 if combine is np.add else np.nan)
            plane[: len(old_starts)] = (
                old if len(old_starts) == len(old) else combine.reduceat(old, old_starts)
            )
            if combine is not np.add or values[name].any():
                combine.at(plane.reshape(-1), columns * old.shape[1] + rows, 1.0 * values[name])
            self.planes[name] = plane

    def widen(self, positions: Array) -> None:
        """Add empty rows before these, where every plane adds."""
        self.planes = {name: np.insert(p, positions, 0, axis=1) for name, p in self.planes.items()}

    def steps(self) -> dict[str, list[int]]:
        return {"steps": self.first_steps.tolist(), "last_steps": self.last_steps.tolist()}


def matrix(
    stretches: Iterable[Values], series: Sequence[int], how: Reduction, columns: int
) -> dict[str, Any]:
    """A row for each of `series`, in that order."""
    row_of = np.zeros(max(series, default=0) + 1, np.int64)
    row_of[list(series)] = np.arange(len(series))
    planes = {"sum": np.add, "count": np.add} if how == "mean" else {"max": np.fmax, "min": np.fmin}
    columns = max(min(columns, MOST_CELLS // max(len(series), 1)), 1)
    grid = Grid(len(series), columns, **planes, **dict.fromkeys(_FLAGS, np.add))
    for stretch in stretches:
        values = stretch.value
        if how == "mean":
            own = {"sum": np.nan_to_num(values) * SUM_SCALE, "count": 1.0 * ~np.isnan(values)}
        else:
            own = {"max": values, "min": values}
        own |= {flag: getattr(stretch, flag) for flag in _FLAGS}
        grid.add(row_of[stretch.series], stretch.step, **own)
    cells = grid.planes
    if how == "mean":
        with np.errstate(all="ignore"):
            values = cells["sum"] / cells["count"] / SUM_SCALE
    elif how == "extreme":
        values = np.where(cells["max"] >= -cells["min"], cells["max"], cells["min"])
    else:
        values = cells[how]
    flags = {flag: _columns_of_rows(cells[flag].T) for flag in _FLAGS}
    return grid.steps() | {"values": values.T.tolist()} | flags


def _columns_of_rows(is_set: Array) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(len(is_set))]
    for row in np.flatnonzero(is_set.any(axis=1)).tolist():
        found[row] = np.flatnonzero(is_set[row]).tolist()
    return found


def histograms(stretches: Iterable[Records], columns: int) -> dict[str, Any]:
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
