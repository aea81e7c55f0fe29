"""Tables whose columns are buckets of steps: the matrix of layers, and histograms over time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.fields import measure
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array, is_nonfinite
from layerwatch_server._reading import extremes
from layerwatch_server._reading.ranks import MergedRecords, Preference
from layerwatch_server._reading.values import Values

Reduction = Literal["extreme", "max", "min", "mean"]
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
        self._shift = shift
        # With room for more columns, since copying them all at each stretch would cost the most.
        self._cells = {name: np.zeros((0, rows)) for name in planes}

    @property
    def planes(self) -> dict[str, Array]:
        """By column, and then by row."""
        return {name: cells[: len(self.first_steps)] for name, cells in self._cells.items()}

    def add(self, rows: Array, steps: Array, **values: Array) -> None:
        """The steps follow all earlier ones."""
        new, known = _distinct(steps), self.planes
        firsts, lasts = (np.concatenate([old, new]) for old in (self.first_steps, self.last_steps))
        self._shift = extremes.shift_for(firsts, self._most_columns, self._shift)
        starts = run_starts(firsts >> self._shift)
        old_starts = starts[starts < len(self.first_steps)]
        self.first_steps, self.last_steps = firsts[starts], np.maximum.reduceat(lasts, starts)
        # Neighbours mostly share a cell, and combining them in place is quicker than scattering.
        cell_starts = run_starts(rows, steps >> self._shift)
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


def _distinct(steps: Array) -> Array:
    first = steps.min()
    if steps.max() - first > len(steps):
        return np.unique(steps)
    is_there = np.zeros(len(steps) + 1, bool)
    is_there[steps - first] = True
    found: Array = np.flatnonzero(is_there) + first
    return found


def matrix(
    stretches: Iterable[Values],
    series: Sequence[int],
    how: Reduction,
    columns: int,
    digits: int | None = None,
    shift: int = 0,
) -> dict[str, Any]:
    """A row for each of `series`, in that order."""
    row_of = np.zeros(max(series, default=0) + 1, np.int64)
    row_of[list(series)] = np.arange(len(series))
    planes = {"sum": np.add, "count": np.add} if how == "mean" else {"max": np.fmax, "min": np.fmin}
    columns = max(min(columns, MOST_CELLS // max(len(series), 1)), 1)
    grid = Grid(len(series), columns, shift, **planes, **dict.fromkeys(FLAGS, np.add))
    for stretch in stretches:
        values = stretch.value
        if how == "mean":
            own = {"sum": np.nan_to_num(values) * SUM_SCALE, "count": 1.0 * ~np.isnan(values)}
        else:
            own = {"max": values, "min": values}
        own |= {flag: getattr(stretch, flag) for flag in FLAGS}
        grid.add(row_of[stretch.series], stretch.step, **own)
    cells = grid.planes
    if how == "mean":
        with np.errstate(all="ignore"):
            values = cells["sum"] / cells["count"] / SUM_SCALE
    elif how == "extreme":
        values = np.where(cells["max"] >= -cells["min"], cells["max"], cells["min"])
    else:
        values = cells[how]
    values = values if digits is None else _rounded(values, digits)
    flags = {flag: _columns_of_rows(cells[flag].T) for flag in FLAGS}
    return grid.steps() | {"values": values.T.tolist()} | flags


def preference(how: Reduction, field: str) -> Preference | None:
    """Of replicas that differ, a column shows the one that it would choose among steps."""

    def of(rows: Array) -> Array:
        values = measure(rows, field)
        liking = {"min": values, "max": -values}.get(how, -abs(values))
        return np.where(is_nonfinite(rows), -np.inf, liking)

    return None if how == "mean" else of


def at_steps(stretches: Iterable[Values], others: Iterable[Values]) -> Iterator[Values]:
    """Only the steps that the others have too."""
    steps = np.concatenate([np.zeros(0, np.int64), *(_distinct(each.step) for each in others)])
    for stretch in stretches:
        if (is_kept := np.isin(stretch.step, steps)).any():
            yield Values(*(column[is_kept] for column in stretch))


def _rounded(values: Array, digits: int) -> Array:
    with np.errstate(all="ignore"):
        scale = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(values))))
        rounded = np.round(values * scale) / scale
    return np.where(np.isfinite(rounded), rounded, values)


def _columns_of_rows(is_set: Array) -> list[list[int]]:
    found: list[list[int]] = [[] for _ in range(len(is_set))]
    for row in np.flatnonzero(is_set.any(axis=1)).tolist():
        found[row] = np.flatnonzero(is_set[row]).tolist()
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
