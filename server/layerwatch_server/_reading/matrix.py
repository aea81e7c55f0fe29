"""One field of many series against the steps, from the coarsest form that gives the same answer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from layerwatch_proto.parts import Array
from layerwatch_server._reading.grid import FLAGS, MOST_CELLS, SUM_SCALE, Grid, distinct
from layerwatch_server._reading.ranks import rank_of_peak
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._reading.values import Values

Reduction = Literal["extreme", "max", "min", "mean"]


def of_run(
    reader: RunReader,
    series: Sequence[int],
    run_slice: RunSlice,
    field: str,
    how: Reduction,
    columns: int,
    digits: int | None = None,
    steps_of: Iterable[Values] | None = None,
) -> dict[str, Any]:
    """A row for each of `series`, in that order. `steps_of` keeps only the steps that it has."""
    columns = max(min(columns, MOST_CELLS // max(len(series), 1)), 1)
    has_ranks = how != "mean" and reader.merges_ranks(run_slice)
    if how != "mean" and steps_of is None:
        for level in reader.levels(run_slice, columns):
            buckets = reader.extremes(series, run_slice, field, level)
            # Columns that are narrower than the buckets would get values of other steps.
            if (grid := filled(buckets, series, how, columns, has_ranks)).shift >= level:
                return cells(grid, how, digits)
    values = (reader.values if how == "mean" else reader.extremes)(series, run_slice, field)
    values = values if steps_of is None else _at_steps(values, steps_of)
    return cells(filled(values, series, how, columns, has_ranks), how, digits)


def filled(
    stretches: Iterable[Values],
    series: Sequence[int],
    how: Reduction,
    columns: int,
    has_ranks: bool = False,
) -> Grid:
    row_of = np.zeros(max(series, default=0) + 1, np.int64)
    row_of[list(series)] = np.arange(len(series))
    planes: dict[str, np.ufunc] = dict.fromkeys(FLAGS, np.add)
    planes |= (
        {"sum": np.add, "count": np.add} if how == "mean" else {"max": np.fmax, "min": np.fmin}
    )
    grid = Grid(len(series), columns, 0, **planes | ({"peak": np.fmax} if has_ranks else {}))
    for stretch in stretches:
        values = stretch.value
        if how == "mean":
            own = {"sum": np.nan_to_num(values) * SUM_SCALE, "count": 1.0 * ~np.isnan(values)}
        else:
            own = {"max": values, "min": values}
        own |= {name: getattr(stretch, name) for name in (*FLAGS, "peak")}
        grid.add(row_of[stretch.series], stretch.step, **own)
    return grid


def cells(grid: Grid, how: Reduction, digits: int | None = None) -> dict[str, Any]:
    planes, ranks = grid.planes, None
    if how == "mean":
        with np.errstate(all="ignore"):
            values = planes["sum"] / planes["count"] / SUM_SCALE
    elif how == "extreme":
        values = np.where(planes["max"] >= -planes["min"], planes["max"], planes["min"])
    else:
        values = planes[how]
    values = values if digits is None else _rounded(values, digits)
    if (peaks := planes.get("peak")) is not None:
        ranks = rank_of_peak(np.nan_to_num(peaks)).astype(object)
        ranks[np.isnan(peaks)] = None
    found = {"values": values.T.tolist(), "ranks": None if ranks is None else ranks.T.tolist()}
    return grid.steps() | found | {flag: _columns_of_rows(planes[flag].T) for flag in FLAGS}


def _at_steps(stretches: Iterable[Values], others: Iterable[Values]) -> Iterator[Values]:
    steps = np.concatenate([np.zeros(0, np.int64), *(distinct(each.step) for each in others)])
    for stretch in stretches:
        if (is_kept := np.isin(stretch.step, steps)).any():
            yield stretch.take(is_kept)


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
