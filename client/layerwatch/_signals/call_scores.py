"""Scores each call of a served model against its baseline, and sums the calls up in sketches.

Odd calls and usual ones go into separate sketches, each with its first call's label, so the server
can name the request at which a change began. Runs on the sender's thread.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from layerwatch._base.text import as_name
from layerwatch._signals.sketches import Sketched
from layerwatch._steps.moment import Moment
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Baseline, Series, Sketch
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import Summary

# A sketch grows with the calls so far, up to a whole window, which bounds what is stored.
_FEWEST_CALLS, _SHARE_OF_HISTORY = 32, 1 / 128
_MEMORY_CALLS = 1_000_000
_FEWEST_TO_JUDGE, _TRUSTED_CALLS = 8, 200
# Past this many changes between odd and usual, the rest of a window's calls are not told apart.
_MOST_CHANGES = 64
_MOST_AT_ONCE = 1024


@dataclass
class _History:
    """What is known of one series' calls."""

    reference: Summary | None = None
    learnt: Summary | None = None
    # The calls since the last sketch, the first of them, and whether they are odd.
    open: Summary | None = None
    first: Moment | None = None
    is_odd: bool = False
    changes: int = 0
    closed: list[Sketch] = field(default_factory=list)

    @property
    def baseline(self) -> Summary | None:
        is_young = self.learnt is None or self.learnt.calls < _TRUSTED_CALLS
        return (self.reference if is_young else None) or self.learnt

    @property
    def sketch_calls(self) -> int:
        return max(_FEWEST_CALLS, int(self.learnt.calls * _SHARE_OF_HISTORY) if self.learnt else 0)


class CallScores:
    """Scores each request against what the calls so far, or a reference run, make usual."""

    def __init__(self, series: Sequence[Series]) -> None:
        self._series = series
        self._references: dict[tuple[str, str, str], Summary] = {}
        self._histories: dict[int, _History] = {}

    def use_baselines(self, baselines: Sequence[Baseline]) -> None:
        self._references = {
            (each.layer, each.kind, each.tensor): Summary.of_sketch(each.sketch)
            for each in baselines
        }

    def forget(self) -> None:
        self._references = {}
        for history in self._histories.values():
            history.learnt = history.reference = None

    def add(self, groups: Sequence[Sketched]) -> dict[int, float]:
        """The score of each request: that of its oddest tensor."""
        found: dict[int, float] = {}
        for group in groups:
            history, name = (
                self._histories.setdefault(group.series, _History()),
                self._series[group.series],
            )
            reference = self._references.get((name.layer, name.kind, name.tensor))
            history.reference = reference and reference.like(group.summary(slice(None)))
            for moment, score in zip(group.moments, self._scores(history, group), strict=True):
                if moment.request is not None and score > found.get(moment.request.number, 0):
                    found[moment.request.number] = score
        return found

    def release(self, current_window: int, also_open: bool) -> list[Sketch]:
        found = []
        for series, history in self._histories.items():
            is_over = history.first is not None and history.first.step < current_window
            if also_open or is_over or (history.is_odd and history.changes < _MOST_CHANGES):
                _close(history, series)
            found += history.closed
            history.closed = []
        return sorted(found, key=lambda sketch: sketch.number or 0)

    def _scores(self, history: _History, group: Sketched) -> Iterator[float]:
        steps, start = np.array([moment.step for moment in group.moments]), 0
        while start < len(steps):
            # The baseline learns between stretches, so they are short while it is young.
            known = int(history.learnt.calls) if history.learnt else 0
            length = 1 if known < _FEWEST_TO_JUDGE else max(known // 4, _FEWEST_TO_JUDGE)
            end = start + min(length, history.sketch_calls, _MOST_AT_ONCE)
            scores = _oddness(history.baseline, group, slice(start, end))
            is_odd = scores >= 1
            starts = run_starts(is_odd, steps[start:end]).tolist()
            for first, last in zip(starts, [*starts[1:], len(scores)], strict=True):
                summary = group.summary(slice(start + first, start + last))
                _append(history, group.series, summary, group.moments[start + first], is_odd[first])
            yield from scores.tolist()
            start = end


def _oddness(baseline: Summary | None, group: Sketched, calls: slice) -> Array:
    shapes = group.shapes[calls]
    if baseline is None:
        return np.zeros(len(shapes))
    is_young = baseline.calls < _FEWEST_TO_JUDGE
    if baseline.form != (group.dtype, shapes.shape[1]):
        return np.full(len(shapes), float(not is_young))
    noisiness = baseline.noisiness(shapes[:, 0], shapes.prod(axis=1))
    scores = baseline.oddness(group.features[calls], noisiness)
    is_fixed = np.equal(baseline.smallest, baseline.largest) & (baseline.calls >= _TRUSTED_CALLS)
    is_larger = (is_fixed & (shapes > baseline.largest))[:, 1:].any(axis=1)
    found: Array = np.maximum(scores, is_larger).clip(0, 1e200)
    # The first calls are ranked, below most later ones, and none of them is odd.
    return 0.1 * found / (1 + found) if is_young else found


def _append(history: _History, series: int, summary: Summary, first: Moment, is_odd: bool) -> None:
    if not is_odd and (history.learnt is None or history.learnt.form == summary.form):
        history.learnt = (
            history.learnt.merged(summary, _MEMORY_CALLS) if history.learnt else summary
        )
    if history.first is not None and history.first.step != first.step:
        _close(history, series)
        history.changes = 0
    if history.open is not None:
        is_change = is_odd != history.is_odd and history.changes < _MOST_CHANGES
        if is_change or history.open.form != summary.form:
            history.changes += 1
            _close(history, series)
    if history.open is None:
        history.open, history.first, history.is_odd = summary, first, is_odd
    else:
        history.open = history.open.merged(summary)
    if history.open.calls >= history.sketch_calls:
        _close(history, series)


def _close(history: _History, series: int) -> None:
    if history.open is not None and history.first is not None and history.first.request is not None:
        number, label = history.first.request
        label = None if label is None else as_name(label)
        history.closed.append(history.open.to_sketch(series, history.first.step, number, label))
    history.open = None
