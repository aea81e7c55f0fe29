"""One field of some series over the steps, in a bounded number of points."""

from collections.abc import Iterable

import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array
from layerwatch_server._reading import extremes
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


def lines(stretches: Iterable[Values], most_points: int) -> dict[int, Line]:
    found: dict[int, Line] = {}
    for stretch in stretches:
        points = np.zeros(len(stretch.step), _POINT)
        for name in _POINT.names or ():
            points[name] = getattr(stretch, name)
        starts = run_starts(stretch.series)
        for series, own in zip(stretch.series[starts], np.split(points, starts[1:]), strict=True):
            found.setdefault(int(series), Line(most_points)).add(own)
    return found
