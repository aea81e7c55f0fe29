"""Lines and heatmaps as SVG, on one axis of steps."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from layerwatch_proto.parts import Array
from layerwatch_server._report.markup import h, number

_WIDTH, _LEFT, _RIGHT, _AXIS = 1100, 230, 20, 20
_LINE_HEIGHT, _ROW_HEIGHT, _LABEL_CHARS = 110, 13, 36
_LOG_RATIO = 30
# From 16 times smaller to 16 times larger, in doublings.
SHADES = (
    "#08417e", "#2267a3", "#3c8dc9", "#b3d3ea", "#e4e7eb",
    "#fbcf9c", "#ea7c1b", "#bb580d", "#8c3400",
)  # fmt: skip
NONFINITE = "#d6249f"


@dataclass(frozen=True)
class Axis:
    """The steps that all of a report's pictures show, and those that are marked in each."""

    first: int
    last: int
    onsets: Sequence[int]
    restarts: Sequence[int]

    def x(self, step: Any) -> Any:
        share = (np.asarray(step, float) - self.first) / (self.last + 1 - self.first)
        return _LEFT + share * (_WIDTH - _LEFT - _RIGHT)

    def picture(self, title: str, height: int, *content: Any) -> Element:
        ticks = np.unique(np.linspace(self.first, self.last, 6).astype(np.int64)).tolist()
        marks = [
            h(f"path.{kind}", d=f"M{self.x(step):.1f} 0v{height}")
            for kind, steps in (("onset", self.onsets), ("restart", self.restarts))
            for step in steps
            if self.first <= step <= self.last
        ]
        labels = [h("text.tick", f"{x:,}", x=f"{self.x(x):.1f}", y=height + 14) for x in ticks]
        box = f"0 0 {_WIDTH} {height + _AXIS}"
        return h("svg", content, marks, labels, viewBox=box, role="img", aria_label=title)


def line(axis: Axis, name: str, points: Mapping[str, Any]) -> Element:
    """`points` is as `/series` gives them."""
    steps, values = np.array(points["steps"]), np.array(points["values"], float)
    finite = values[~np.isnan(values)]
    least, most = (finite.min(), finite.max()) if len(finite) else (0.0, 0.0)
    is_log = bool(least > 0 and most / _LOG_RATIO > least)
    low, high, *scaled = (np.log if is_log else np.array)([least, most, *values]) / 2
    heights = _LINE_HEIGHT - 6 - (_LINE_HEIGHT - 12) * (np.array(scaled) - low) / (high - low or 1)
    is_joined = np.append(False, ~np.isnan(heights[:-1]))
    moves = [
        f"L{x:.1f} {y:.1f}" if joined else f"M{x:.1f} {y:.1f}h0"
        for x, y, joined in zip(axis.x(steps), heights, is_joined, strict=True)
        if y == y
    ]
    broken = "".join(f"M{x:.1f} 0v8" for x in axis.x(steps[points["nonfinite"]]))
    labels = [(number(most), 12), (_short(name), 52), ("logarithmic" * is_log, 66)]
    labels.append((number(least), _LINE_HEIGHT - 4))
    return axis.picture(
        name,
        _LINE_HEIGHT,
        h("path.line", d="".join(moves)),
        h("path", d=broken, stroke=NONFINITE, stroke_width=2),
        [h("text.label", text, x=_LEFT - 6, y=y) for text, y in labels],
    )


def heatmap(
    axis: Axis, title: str, labels: Sequence[str], doublings: Array, steps: Mapping[str, Any]
) -> Element:
    """`doublings` is NaN without a record, and infinite for one that is not finite."""
    starts, ends = axis.x(steps["steps"]), axis.x(np.add(steps["last_steps"], 1))
    # Only so far past its own steps that it can be seen.
    widths = np.minimum(np.maximum(ends - starts, 5), np.diff(starts, append=np.inf))
    paths = defaultdict(list)
    for row, column in zip(*np.nonzero(~np.isnan(doublings)), strict=True):
        value, width = doublings[row, column], f"{widths[column]:.1f}"
        colour = NONFINITE if np.isinf(value) else SHADES[int(np.clip(np.round(value), -4, 4)) + 4]
        paths[colour].append(f"M{starts[column]:.1f} {row * _ROW_HEIGHT}h{width}v12h-{width}z")
    names = (
        h("text.label", _short(label), x=_LEFT - 6, y=row * _ROW_HEIGHT + 10)
        for row, label in enumerate(labels)
    )
    cells = (h("path", d="".join(own), fill=colour) for colour, own in paths.items())
    return axis.picture(title, len(labels) * _ROW_HEIGHT, cells, names)


def _short(label: str) -> str:
    return label if len(label) <= _LABEL_CHARS else f"…{label[1 - _LABEL_CHARS :]}"
