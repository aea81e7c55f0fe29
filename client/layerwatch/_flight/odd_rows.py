"""Finds the rows of a step that stand out. Runs on the sender's thread.

A row is compared with the median row at the same boundary, in logarithms, against the spread of the
batch there. It can stand out in three ways. Of each, the clearest place is reported:
- by its input or activation;
- by how much its gradient has grown since the model's output;
- by its gradient at the model's output, as a row with a wrong target does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from layerwatch._base.text import as_name
from layerwatch._steps.moment import MicroBatch
from layerwatch_proto.boundaries import MOST_ODD_ROWS, NONFINITE_SCORE, Side
from layerwatch_proto.messages import OddRows, Row
from layerwatch_proto.parts import Array

# The standard deviation of a normal sample, for each unit of its median absolute deviation.
_DEVIATIONS = 1.48
# Inside the model, a row must differ by this factor, and by this many deviations.
_LEAST_FACTOR, _LEAST_DEVIATIONS = 2.0, 6.0
# Going back, batch norm leaves a row less far ahead.
_MIXED_DEVIATIONS = 3.0
# Nearly equal rows, as after a norm, would make any difference look large.
_LEAST_SPREAD, _LEAST_OUTPUT_SPREAD = 0.1, 0.02
# A blank or padded row is infinitely small, and must not outrank one that has exploded.
_MOST_SMALL_FACTOR = 4.0
# At the output, gradients are bounded under cross-entropy, so a few deviations are much.
_OUTPUT_DEVIATIONS = 3.0
# If more than this share of a batch stands out, none of it does.
_MOST_SHARE = 0.25
_TINY, _HUGE = 1e-35, 1e35
# A step that never ends is taken in pieces.
_MOST_HELD = 4096


class Place(NamedTuple):
    """One series of the flight recorder."""

    series: int
    side: Side


class _Unit(NamedTuple):
    """The micro-batches of one step that passed the same places, and their rows side by side."""

    step: int
    batches: list[MicroBatch]
    sizes: Array


class RowComparison:
    """Holds the sizes of a step's rows until it is over, and then compares them."""

    def __init__(self) -> None:
        self._held: dict[MicroBatch, tuple[list[Place], list[Array]]] = {}

    def add(self, batch: MicroBatch, place: Place, sizes: Array) -> None:
        if (held := self._held.get(batch)) is None:
            held = self._held[batch] = [], []
        held[0].append(place)
        held[1].append(sizes)

    def has_gradient(self, batch: MicroBatch) -> bool:
        return batch in self._held and self._held[batch][0][-1].side == "grad_output"

    def forget(self) -> None:
        self._held = {}

    def release(self, open_step: int | None) -> list[OddRows]:
        """Of all steps but that one. Alike steps go together, which saves a loop over them."""
        steps: dict[tuple[int, tuple[Place, ...]], list[MicroBatch]] = defaultdict(list)
        for batch, (places, _) in self._held.items():
            if batch.step != open_step or len(self._held) > _MOST_HELD:
                steps[batch.step, tuple(places)].append(batch)
        alike: dict[tuple[tuple[Place, ...], int], list[_Unit]] = defaultdict(list)
        for (step, form), batches in steps.items():
            pieces = [np.array(self._held.pop(batch)[1]) for batch in batches]
            sizes = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
            if sizes.shape[1] > 1:
                alike[form, sizes.shape[1]].append(_Unit(step, batches, sizes))
        with np.errstate(all="ignore"):
            found = [odd for (form, _), units in alike.items() for odd in _compare(form, units)]
        return sorted(found, key=lambda odd: odd.step)


def _compare(places: tuple[Place, ...], units: list[_Unit]) -> Iterator[OddRows]:
    # By step, place and row.
    sizes = np.stack([unit.sizes for unit in units])
    is_sound = np.isfinite(sizes).all(axis=2)
    for number in np.flatnonzero(~is_sound.all(axis=1)).tolist():
        yield from _nonfinite(places, units[number])
    logs = np.log(sizes.clip(_TINY, _HUGE).astype(np.float32))
    distances = logs - _median(logs)
    is_backward = np.array([place.side == "grad_output" for place in places])
    top = int(is_backward.argmax())
    inner = np.flatnonzero(is_backward)[1:]
    if len(inner):
        own, gains = distances[:, inner], logs[:, inner] - logs[:, top, None]
        gains -= _median(gains)
        # Batch norm mixes an exploded row into all others, which then forget their own gradients.
        is_mixed = _median(np.abs(own)) < _median(np.abs(gains))
        # A row whose gradient is small or absent does no harm by its gain.
        distances[:, inner] = np.where(is_mixed, own, np.minimum(gains, own))
    spreads = _DEVIATIONS * _median(np.abs(distances))
    forward = distances[:, ~is_backward]
    distances[:, ~is_backward] = np.abs(forward.clip(min=-math.log(_MOST_SMALL_FACTOR)))
    farthest = distances.max(axis=2)
    deviations = farthest / spreads[:, :, 0].clip(min=_LEAST_SPREAD)
    least = np.where(is_backward, _MIXED_DEVIATIONS, _LEAST_DEVIATIONS)
    is_odd = (farthest > math.log(_LEAST_FACTOR)) & (deviations > least)
    excess = sizes[:, top] - (middle := _median(sizes[:, top]))
    if is_backward.any():
        deviations[:, top] = farthest[:, top] / spreads[:, top, 0].clip(min=_LEAST_OUTPUT_SPREAD)
        spread = np.maximum(_DEVIATIONS * _median(np.abs(excess)), _LEAST_OUTPUT_SPREAD * middle)
        is_odd[:, top] = excess.max(axis=1) > _OUTPUT_DEVIATIONS * spread[:, 0]
    deviations = np.where(is_odd & is_sound, deviations, 0)

    measures = distances.copy()
    if is_backward.any():
        measures[:, top] = excess
    # A row that explodes on its way forward often has the largest gradient too.
    is_top = is_backward & (np.arange(len(places)) == top)
    for is_way in (~is_backward, is_backward & ~is_top, is_top):
        chosen = (deviations * is_way).argmax(axis=1)
        steps = np.flatnonzero((deviations * is_way).any(axis=1))
        at = steps, chosen[steps]
        odd = [units[step] for step in steps.tolist()]
        series = [places[place].series for place in at[1].tolist()]
        yield from _listed(odd, series, deviations[at], measures[at], distances[at])


def _listed(
    units: list[_Unit], series: list[int], deviations: Array, measures: Array, distances: Array
) -> Iterator[OddRows]:
    """In each unit, the rows whose measure is over half of the worst one's."""
    counts = (measures > measures.max(axis=1, keepdims=True) / 2).sum(axis=1)
    worst = np.argsort(-measures, axis=1)[:, :MOST_ODD_ROWS]
    scores = np.exp(np.take_along_axis(distances, worst, 1).astype(np.float64))
    columns = (each.tolist() for each in (deviations, counts, worst, scores))
    for unit, number, deviation, count, rows, factors in zip(units, series, *columns, strict=True):
        if 0 < count <= max(_MOST_SHARE * measures.shape[1], 1):
            listed = [_row(unit, *pair) for pair in zip(rows[:count], factors, strict=False)]
            yield OddRows(number, unit.step, _rounded(deviation), listed)


def _nonfinite(places: tuple[Place, ...], unit: _Unit) -> Iterator[OddRows]:
    """On each side, the first place that has any. A batch norm then spreads them to all rows."""
    seen = set()
    for place, is_broken in zip(places, ~np.isfinite(unit.sizes), strict=True):
        if place.side not in seen and is_broken.any():
            seen.add(place.side)
            if not is_broken.all():
                broken = np.flatnonzero(is_broken)[:MOST_ODD_ROWS].tolist()
                rows = [_row(unit, each, NONFINITE_SCORE) for each in broken]
                yield OddRows(place.series, unit.step, NONFINITE_SCORE, rows)


def _row(unit: _Unit, position: int, score: float) -> Row:
    for batch in unit.batches:
        if position < batch.rows:
            break
        position -= batch.rows
    label = as_name(str(batch.labels[position])) if isinstance(batch.labels, list) else None
    return Row(batch.first_row + position, label, _rounded(score))


def _median(values: Array) -> Array:
    """The lower one, so that of two rows the larger stands out. Sorting beats `np.median`."""
    middle = (values.shape[-1] - 1) // 2
    return np.sort(values, axis=-1)[..., middle : middle + 1]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
