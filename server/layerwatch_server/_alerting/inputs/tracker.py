"""Follows one input or output: learns its baseline, and measures each sketch against it.

A baseline must not learn the anomaly that it reports. So odd calls are never learnt, and the
others only in stretches, once the stream has shown that they did not begin a change.
"""

import math
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from layerwatch_proto import sketches
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import Summary
from layerwatch_server._alerting.inputs.level import Level, zeros
from layerwatch_server._alerting.inputs.order import BatchOrder
from layerwatch_server._store.rows import SeriesName


class Periods(Struct, frozen=True):
    """How long a baseline's phases last, in steps of a training or in calls of a service."""

    warm_up: int
    stretch: int
    anchor_stretches: int


_TRAINING = Periods(warm_up=20, stretch=10, anchor_stretches=12)
_SERVING = Periods(warm_up=100, stretch=32, anchor_stretches=32)
# Before these, a baseline judges no call, and a level no stretch.
_FEWEST_CALLS, _FEWEST_STRETCHES = 8, 3
# A stretch continues an excursion from the first, and is held back from the second.
_LEANING_SIGMAS, _SUSPECT_SIGMAS, _SUSPECT_EFFECT = 2.0, 5.0, 0.25
_LEANING_EFFECT = _SUSPECT_EFFECT / 2
# A stretch that leans this many times farther than those before it begins an excursion of its own.
_NEW_EXCURSION_FACTOR = 3
# Single calls are judged by a reference until the stream's own baseline is this many warm-ups old.
_OWN_BASELINE_WARM_UPS = 2
_MOST_HELD, _MOST_MARKS, _MOST_FORMS = 4, 64, 16
_RECENT_STRETCHES = 4
_TEXT_LEEWAY = 3.0
# The largest index follows the batch's size to within this factor.
_INDEX_SLACK = 1.5


class Mark(Struct, frozen=True):
    """The step or the request at which something happened, as an alert names it."""

    step: int
    number: int | None = None
    label: str | None = None

    def __str__(self) -> str:
        if self.label is not None:
            return f"request `{self.label}`"
        return f"step {self.step}" if self.number is None else f"call {self.number}"


class Stretch(Struct):
    """Consecutive calls, summarised as one."""

    first: Mark
    summary: Summary
    length: int


def extended(stretch: Stretch | None, more: Stretch) -> Stretch:
    if stretch is None or stretch.summary.form != more.summary.form:
        return more
    return Stretch(
        stretch.first, stretch.summary.merged(more.summary), stretch.length + more.length
    )


class Excursions(Struct):
    """For each feature, the consecutive stretches that have all leant to one side of the level."""

    stretches: Array = field(default_factory=zeros)
    length: Array = field(default_factory=zeros)
    calls: Array = field(default_factory=zeros)
    deviation: Array = field(default_factory=zeros)
    sigmas: Array = field(default_factory=zeros)
    effect: Array = field(default_factory=zeros)
    # Of the latest stretches, and of the first of the longest excursion.
    marks: list[Mark] = []

    def add(self, stretch: Stretch, level: Level) -> None:
        summary = stretch.summary
        deviation = summary.mean - level.summary.mean
        leans = np.abs(level.sigmas(deviation, summary.calls, summary)) >= _LEANING_SIGMAS
        leans &= level.effect(deviation) >= _LEANING_EFFECT
        goes_on = leans & (deviation * self.deviation > 0)
        goes_on &= abs(deviation) < _NEW_EXCURSION_FACTOR * abs(self.deviation)
        self.stretches = leans * (self.stretches * goes_on + 1)
        self.length = leans * (self.length * goes_on + stretch.length)
        self.calls = self.calls * goes_on + summary.calls
        earlier = self.deviation * goes_on
        self.deviation = leans * (earlier + (deviation - earlier) * summary.calls / self.calls)
        self.sigmas = np.abs(level.sigmas(self.deviation, self.calls, summary))
        self.effect = level.effect(self.deviation)
        self.marks = [*self.marks, stretch.first][-max(int(self.stretches.max()), 1) :]
        del self.marks[1:-_MOST_MARKS]

    def began(self, feature: int) -> Mark:
        return self.marks[-min(int(self.stretches[feature]), len(self.marks))]

    @property
    def are_suspect(self) -> bool:
        return bool(((self.sigmas >= _SUSPECT_SIGMAS) & (self.effect >= _SUSPECT_EFFECT)).any())


@dataclass
class ScoredSketch:
    """One sketch with its distance from the baseline, as the input detectors receive it."""

    name: SeriesName
    key: str
    tracker: "BaselineTracker"
    calls: Stretch
    is_validation: bool
    # None while the baseline is too young to judge by.
    baseline: Summary | None = None
    # The call that lies farthest out, and how far. Odd from 1 on, and left at 0 if plainly not.
    extreme: Array | None = None
    oddness: float = 0.0
    # Its dtype or number of dimensions is new.
    is_foreign: bool = False
    # The stretch that it completed.
    stretch: Stretch | None = None

    @property
    def step(self) -> int:
        return self.calls.first.step


class BaselineTracker(Struct):
    """Learns the baseline of one input or output, and scores each new sketch against it."""

    is_serving: bool
    reference: Level | None = None
    own: Level | None = None
    # The stream's level as it first was, and the mean of its latest stretches.
    anchor: Level | None = None
    recent: Summary | None = None
    length: int = 0
    forms: list[tuple[str, int]] = []
    open: Stretch | None = None
    held: list[Summary] = []
    excursions: Excursions = field(default_factory=Excursions)
    # The latest calls, while all of them are odd.
    odd: Stretch | None = None
    order: BatchOrder = field(default_factory=BatchOrder)

    @property
    def periods(self) -> Periods:
        return _SERVING if self.is_serving else _TRAINING

    @property
    def is_warm(self) -> bool:
        return self.reference is not None or self.length >= self.periods.warm_up

    @property
    def level(self) -> Level | None:
        """What a lasting change is measured against."""
        is_ready = self.own is not None and self.own.stretches >= _FEWEST_STRETCHES
        return self.reference or (self.own if is_ready else None)

    @property
    def leeway(self) -> float:
        """A corpus that is read in order changes its subject, and with it its ids."""
        is_text = self.own is not None and sketches.holds_ids(self.own.summary.dtype)
        return _TEXT_LEEWAY if is_text and not self.is_serving else 1.0

    def read(self, name: SeriesName, key: str, sketch: Sketch) -> ScoredSketch:
        summary, mark = Summary.of_sketch(sketch), Mark(sketch.step, sketch.number, sketch.label)
        if self.reference is not None and summary.is_table and not self.reference.summary.is_table:
            self.reference = replace(self.reference, summary=self.reference.summary.like(summary))
        calls = Stretch(mark, summary, sketch.calls if self.is_serving else 1)
        scored = ScoredSketch(name, key, self, calls, sketch.validation, self._baseline())
        if sketch.validation:
            return scored
        if (baseline := scored.baseline) is not None:
            if _are_indices_of_a_smaller_batch(summary, baseline):
                return scored
            is_new_form = summary.form != baseline.form and summary.form not in self.forms
            scored.is_foreign = is_new_form and self.is_warm
            is_plain = summary.calls == 1 and baseline.is_plain(summary.mean)
            if not is_plain and _are_comparable(summary, baseline):
                scored.oddness, scored.extreme = _oddness(summary, baseline)
        is_odd = scored.oddness >= 1
        self.odd = extended(self.odd, calls) if is_odd else None
        if not is_odd:
            if not self.is_serving and name.kind == "input":
                self.order.add(summary.mean)
            scored.stretch = self._take(calls, scored.is_foreign)
        return scored

    def follow(self) -> None:
        """The excursion is part of a rhythm, so the baseline goes along."""
        for each in self.held if self.own and not self.reference else ():
            self.own.learn(each)  # type: ignore[union-attr]
        self.held, self.excursions = [], Excursions()

    def _baseline(self) -> Summary | None:
        # Even in the warm-up, a gross outlier must be kept out, or it would hide all later ones.
        if self.own and self.length >= (
            _OWN_BASELINE_WARM_UPS * self.periods.warm_up if self.reference else _FEWEST_CALLS
        ):
            return self.own.summary
        return self.reference.summary if self.reference else None

    def _take(self, calls: Stretch, is_foreign: bool) -> Stretch | None:
        summary = calls.summary
        # Services often warm up on blank inputs.
        if self.own is None and not summary.high[sketches.SPREAD] and not summary.is_mask:
            return None
        is_warming = self.length < self.periods.warm_up
        if is_warming and not is_foreign and summary.form not in self.forms:
            self.forms = [*self.forms, summary.form][:_MOST_FORMS]
        if self.own is None:
            self.own = Level(summary)
        elif summary.form != self.own.summary.form:
            self.length += calls.length * is_warming
            return None
        elif is_warming:
            self.own.summary = self.own.summary.merged(summary)
        self.length += calls.length
        if is_warming and self.reference is None:
            return None
        self.open = extended(self.open, calls)
        if self.open.length < self.periods.stretch:
            return None
        stretch, self.open = self.open, None
        self._weigh(stretch, self.own)
        return stretch

    def _weigh(self, stretch: Stretch, own: Level) -> None:
        summary, level = stretch.summary, self.level
        memory = _RECENT_STRETCHES * summary.calls
        self.recent = self.recent.merged(summary, memory) if self.recent else summary
        if level is not None and _are_comparable(summary, level.summary):
            self.excursions.add(stretch, level)
        self.held.append(summary)
        if len(self.held) > _MOST_HELD and self.excursions.are_suspect:
            # It has lasted too long to be chance.
            self.held = self.held[-_MOST_HELD:]
        elif not self.excursions.are_suspect:
            *settled, latest = self.held
            for each in settled if len(settled) < _MOST_HELD else ():
                own.learn(each)
            self.held = [latest]
        if self.anchor is None and own.stretches >= self.periods.anchor_stretches:
            self.anchor = replace(own)


def _are_comparable(summary: Summary, baseline: Summary) -> bool:
    return sketches.holds_ids(summary.dtype) == sketches.holds_ids(baseline.dtype)


def _are_indices_of_a_smaller_batch(summary: Summary, baseline: Summary) -> bool:
    """Such as a graph's edges or a text's positions, which shrink with it where ids do not."""
    is_whole = summary.form == baseline.form and sketches.holds_ids(summary.dtype)
    if not is_whole or baseline.is_mask or summary.high[sketches.MAX] >= baseline.low[sketches.MAX]:
        return False
    size = summary.numel / baseline.numel
    expected = size * baseline.mean[sketches.MAX]
    is_in_proportion = expected / _INDEX_SLACK <= summary.mean[sketches.MAX] + 1
    return size < 1 and is_in_proportion and summary.mean[sketches.MAX] <= expected * _INDEX_SLACK


def _oddness(summary: Summary, baseline: Summary) -> tuple[float, Array]:
    extremes = np.array([summary.low, summary.high] if summary.calls > 1 else [summary.mean])
    noisiness = baseline.noisiness(summary.smallest[0] or 1, math.prod(summary.smallest) or 1)
    scores = baseline.oddness(extremes, np.full(len(extremes), noisiness))
    return float(scores.max()), extremes[scores.argmax()]
