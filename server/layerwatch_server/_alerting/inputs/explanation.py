"""Puts into words how inputs differ from their baseline."""

import math
from typing import NamedTuple

from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import (
    ABS_MEAN,
    HALVES,
    LOG_LENGTH,
    MAX,
    MEAN,
    MIN,
    ROUGHNESS,
    SPREAD,
    ZEROS,
    Summary,
    holds_ids,
)
from layerwatch_server._alerting.finding import number, quoted, times
from layerwatch_server._alerting.inputs.tracker import ScoredSketch

_CHECK_LOADER = "Check the data source and the loader."
_CHECK_SCALING = "Check the scaling and normalisation of the data."
_CHECK_PADDING = "Check truncation and padding."
# By the number of dimensions: a table, a series, and images.
_ROUGHNESS_ADVICE = dict.fromkeys((1, 2), "Check the order and the units of the columns.") | {
    3: "Check for added noise, resampling, or a reshape in place of a permute.",
    4: "Check for added noise, blur, resizing, or a reshape in place of a permute.",
}

# These choose the words for a difference that a detector has already found. Each is the least
# change that is worth naming, so that noise in one feature does not hide the real one.
# As logarithms of ratios:
_LENGTH_CHANGE, _SIZE_CHANGE, _ROUGHNESS_CHANGE = 0.3, 0.1, 0.15
# As shares of the elements:
_REPEATS_CHANGE, _MOVED_IDS, _ZEROS_CHANGE = 0.1, 0.05, 0.1
# In the baseline's units:
_MEAN_CHANGE = 0.15
# Under a rescaling, size and spread change alike: they differ by under this share of the change.
_RESCALING_SLACK = 0.3
# A spread that has changed this many times is named as a rescaling whatever the size did.
_GROSS_SCALE = 3
# An extreme is out of range this many times farther out than any in the baseline.
_RANGE_FACTOR = 2
# Ratios stay finite and positive, so that they have a logarithm.
_TINY, _HUGE = 1e-30, 1e30


class Explanation(NamedTuple):
    """How an input differs from its baseline, in words and in one pair of numbers."""

    # What follows "has been" or "was".
    state: str
    advice: str
    measure: str
    observed: float
    expected: float


def subject(scored: ScoredSketch) -> str:
    name = scored.name
    owner = f" of {quoted(name.layer)}" if name.layer else ""
    return f"The {name.kind} `{name.tensor}`{owner}"


def explain_difference(now: Array, baseline: Summary) -> Explanation:
    """The plainest difference that the features `now` show."""
    usual = baseline.mean
    if now[SPREAD] == 0 < usual[SPREAD]:
        state = "blank" if now[MEAN] == 0 else f"constant at {number(now[MEAN])}"
        return Explanation(state, _CHECK_LOADER, "std", 0.0, usual[SPREAD])
    if abs(now[LOG_LENGTH] - usual[LOG_LENGTH]) > _LENGTH_CHANGE and holds_ids(baseline.dtype):
        sizes = math.exp(now[LOG_LENGTH]), math.exp(usual[LOG_LENGTH])
        state = f"{sizes[0]:.0f} long, against {sizes[1]:.0f}"
        return Explanation(state, _CHECK_PADDING, "length", *sizes)
    return _of_ids(now, baseline) if holds_ids(baseline.dtype) else _of_values(now, baseline)


def _of_ids(now: Array, baseline: Summary) -> Explanation:
    usual = baseline.mean
    if baseline.is_mask:
        state = f"{now[MEAN]:.0%} ones, against {usual[MEAN]:.0%}"
        return Explanation(state, _CHECK_PADDING, "mean", now[MEAN], usual[MEAN])
    runs = 1 - now[ROUGHNESS], 1 - usual[ROUGHNESS]
    if abs(runs[0] - runs[1]) > _REPEATS_CHANGE:
        state = f"{runs[0]:.0%} padding or repeated ids, against {runs[1]:.0%}"
        return Explanation(state, _CHECK_PADDING, "share of repeats", *runs)
    moved = float(abs(now[HALVES[0]] - usual[HALVES[0]]).sum() / 2)
    advice = "Check the tokenizer, its vocabulary, and where the text comes from."
    if moved < _MOVED_IDS:
        return Explanation(
            "arranged differently", "Check the side of the padding.", "mean", now[MEAN], usual[MEAN]
        )
    return Explanation(
        "made of other ids than usual", advice, "share of ids that moved", moved, 0.0
    )


def _of_values(now: Array, baseline: Summary) -> Explanation:
    usual, unit = baseline.mean, baseline.unit
    scale, size = _ratio(now[SPREAD], usual[SPREAD]), _ratio(now[ABS_MEAN], usual[ABS_MEAN])
    rough = _ratio(now[ROUGHNESS], usual[ROUGHNESS])
    change = abs(math.log(size))
    is_rescaled = change > _SIZE_CHANGE and abs(math.log(size / scale)) < _RESCALING_SLACK * change
    if is_rescaled or not 1 / _GROSS_SCALE < scale < _GROSS_SCALE:
        state = f"{times(size if is_rescaled else scale)} than usual"
        return Explanation(state, _CHECK_SCALING, "std", now[SPREAD], usual[SPREAD])
    if abs(now[MEAN] - usual[MEAN]) > _MEAN_CHANGE * unit:
        state = f"centred on {number(now[MEAN])}, against {number(usual[MEAN])}"
        return Explanation(state, _CHECK_SCALING, "mean", now[MEAN], usual[MEAN])
    if abs(math.log(rough)) > _ROUGHNESS_CHANGE:
        state = "noisier or more scrambled" if rough > 1 else "smoother"
        advice = _ROUGHNESS_ADVICE.get(len(baseline.smallest), _ROUGHNESS_ADVICE[4])
        measure = "difference between neighbours"
        return Explanation(f"{state} than usual", advice, measure, now[ROUGHNESS], usual[ROUGHNESS])
    if abs(now[ZEROS] - usual[ZEROS]) > _ZEROS_CHANGE:
        state = f"{now[ZEROS]:.0%} zeros, against {usual[ZEROS]:.0%}"
        advice = "Check for faint noise, an offset, or missing values."
        return Explanation(state, advice, "share of zeros", now[ZEROS], usual[ZEROS])
    for feature, edge, name in ((MAX, baseline.high, "max"), (MIN, baseline.low, "min")):
        reach = abs(edge[feature] - usual[feature])
        if abs(now[feature] - usual[feature]) > _RANGE_FACTOR * reach + unit:
            state = f"out of range, reaching {number(now[feature])}"
            return Explanation(state, _CHECK_LOADER, name, now[feature], edge[feature])
    cell = HALVES[0].start + int(abs(now[HALVES[0]] - usual[HALVES[0]]).argmax())
    advice = "Check for flips, shifts, swapped channels or columns, and another mix of classes."
    state = "arranged differently, though its mean and spread are about as usual"
    return Explanation(state, advice, "mean of one region", now[cell], usual[cell])


def _ratio(value: float, usual: float) -> float:
    return float(min(max(value, _TINY) / max(usual, _TINY), _HUGE))
