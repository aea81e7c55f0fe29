"""One field of some series over the steps, in a bounded number of points."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._reading import extremes
from layerwatch_server._reading.grid import FLAGS, SUM_SCALE, Grid
from layerwatch_server._reading.values import Values

_POINT = np.dtype([("step", "<i8"), ("value", "<f8"), ("nonfinite", "?"), ("incomplete", "?")])
FEWEST_POINTS = 5


class Line:
    """One series' points for a plot, downsampled as they come."""

    def __init__(self, most_points: int) -> None:
        self.points: Array = np.zeros(0, _POINT)
        self.records = 0
        self._most_points = most_points
        self._shift = 0

    def add(self, points: Array) -> None:
        """Keeps the two ends, and each bucket's extremes and first non-finite record."""
        self.records += len(points)
        self.points = points = np.concatenate([self.points, points])
        self._shift = extremes.shift_for(points["step"], self._most_points, self._shift)
        while True:
            starts = run_starts(points["step"] >> self._shift)
            kept = [
                extremes.peaks(starts, points["value"]),
                extremes.firsts(starts, points["nonfinite"] | np.isnan(points["value"])),
                np.array([0, len(points) - 1]),
            ]
            self.points = points[np.unique(np.concatenate(kept))]
            if len(self.points) <= self._most_points:
                return
            self._shift += 1

    def shown(self) -> dict[str, Any]:
        columns = {f"{name}s": self.points[name].tolist() for name in ("step", "value")}
        return columns | {flag: np.flatnonzero(self.points[flag]).tolist() for flag in FLAGS}


class SmoothLine:
    """One series' means over buckets of steps, which are the same for every run."""

    def __init__(self, most_points: int, width: int) -> None:
        self.records = 0
        planes = dict.fromkeys(("sum", "count", *FLAGS), np.add)
        self._grid = Grid(1, most_points, (width - 1).bit_length(), **planes)

    def add(self, points: Array) -> None:
        self.records += len(points)
        values, flags = points["value"], {flag: points[flag] for flag in FLAGS}
        sums = {"sum": np.nan_to_num(values) * SUM_SCALE, "count": 1.0 * ~np.isnan(values)}
        self._grid.add(np.zeros(len(points), np.int64), points["step"], **sums, **flags)

    def shown(self) -> dict[str, Any]:
        cells = {name: plane[:, 0] for name, plane in self._grid.planes.items()}
        with np.errstate(all="ignore"):
            means = cells["sum"] / cells["count"] / SUM_SCALE
        flags = {flag: np.flatnonzero(cells[flag]).tolist() for flag in FLAGS}
        return self._grid.steps() | {"values": means.tolist()} | flags


def lines(
    stretches: Iterable[Values], most_points: int, smooth: int | None = None
) -> dict[int, Line | SmoothLine]:
    found = defaultdict[int, Line | SmoothLine](
        lambda: Line(most_points) if smooth is None else SmoothLine(most_points, smooth)
    )
    for stretch in stretches:
        points = np.zeros(len(stretch.step), _POINT)
        for name in _POINT.names or ():
            points[name] = getattr(stretch, name)
        starts = run_starts(stretch.series)
        for series, own in zip(stretch.series[starts], np.split(points, starts[1:]), strict=True):
            found[int(series)].add(own)
    return found
