"""One field of some series over the steps, in a bounded number of points."""

from collections.abc import Iterable, Iterator

import numpy as np

from layerwatch_proto.fields import measure
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array, is_nonfinite
from layerwatch_server._reading import extremes
from layerwatch_server._reading.ranks import Records

_POINT = np.dtype([("step", "<i8"), ("time", "<f8"), ("value", "<f8"), ("nonfinite", "?")])
FEWEST_POINTS = 5


class Line:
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


def lines(stretches: Iterable[Records], field: str, most_points: int) -> dict[int, Line]:
    found: dict[int, Line] = {}
    for stretch in stretches:
        for series, points in _by_series(stretch.parts.rows, field):
            found.setdefault(series, Line(most_points)).add(points)
    return found


def _by_series(rows: Array, field: str) -> Iterator[tuple[int, Array]]:
    points = np.zeros(len(rows), _POINT)
    points["step"], points["time"] = rows["step"], rows["time"]
    points["value"], points["nonfinite"] = measure(rows, field), is_nonfinite(rows)
    starts = run_starts(rows["series"])
    return zip(rows["series"][starts].tolist(), np.split(points, starts[1:]), strict=True)
