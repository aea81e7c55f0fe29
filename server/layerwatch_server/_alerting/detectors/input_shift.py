"""A lasting change in the inputs: gross in every call, or faint and shown by many together."""

import math
from typing import ClassVar

import numpy as np
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto.messages import Mode, ProfileKind
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import ABS_MEAN, HALVES, Summary
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import explain_difference, subject
from layerwatch_server._alerting.inputs.table_tracker import Change, ScoredProfile
from layerwatch_server._alerting.inputs.table_words import finding_of
from layerwatch_server._alerting.inputs.tracker import BaselineTracker, Mark, ScoredSketch, Stretch

_USUAL_STRETCHES = 3
# A faint shift must last for this many stretches, so that a few alike batches do not count.
_LASTING_STRETCHES = 3
# Inputs that move by themselves must be this odd.
_MOVING_ODDNESS = 10
# Calls that differ from each other by less than this share of the usual variance may be one user's,
# and must go on for this many.
_BURST_VARIANCE, _GROSS_BURST_VARIANCE, _BURST_CALLS = 0.65, 0.1, 640
# A change whose latest calls lie this many times farther out than its mean has crept in.
_GRADUAL_FACTOR = 1.3
_PROFILE_STEPS = 32


class ShiftSettings(Settings):
    """The settings of `input_shift` and `output_shift`."""

    sigmas: float = Field(
        default=7.0, ge=5, description="How far beyond chance a feature must move."
    )
    effect: float = Field(
        default=0.35, ge=0.25, description="And how far, in deviations between single items."
    )


class InputShift(Detector[ShiftSettings]):
    """The inputs have changed, and stay changed."""

    name = "input_shift"
    plot = Plot("input", "std")
    defaults = ShiftSettings()
    caused_by: ClassVar[tuple[str, ...]] = (
        "input_form",
        "repeated_input",
        "input_drift",
        "odd_input",
        "non_finite",
    )
    can_lag = True
    modes: ClassVar[tuple[Mode, ...]] = ("train", "serve")
    kind: ClassVar[str] = "input"
    profiles: ClassVar[tuple[ProfileKind, ...]] = ("columns", "channels")

    # By tensor: how many stretches in a row have been usual, or have not.
    usual_stretches: dict[str, int] = {}
    moved_stretches: dict[str, int] = {}
    # Of each tensor's latest stretches.
    varieties: dict[str, list[float]] = {}

    def on_sketch(self, scored: ScoredSketch) -> None:
        if scored.name.kind != self.kind or scored.is_validation or scored.baseline is None:
            return
        tracker, key = scored.tracker, scored.key
        is_steady = not self.context.do_inputs_move
        if tracker.odd is not None:
            self.usual_stretches[key] = 0
            is_gross = is_steady or scored.oddness >= _MOVING_ODDNESS
            is_long = tracker.odd.length >= self._length(scored, 1 / 2)
            if is_long and is_gross:
                self._fire(scored, tracker.odd.first, tracker.odd.summary.mean)
        elif scored.stretch is not None and tracker.level is not None:
            moves, settings = tracker.excursions, self.settings
            if tracker.is_serving:
                earlier = self.varieties.get(key, [])[-_BURST_CALLS // tracker.periods.stretch :]
                self.varieties[key] = [*earlier, _variety(scored.stretch, scored.baseline)]
            has_moved = moves.effect >= settings.effect * tracker.leeway * self.leeway(scored)
            has_moved &= moves.sigmas >= settings.sigmas
            length = self._length(scored, _LASTING_STRETCHES)
            has_lasted = has_moved & (moves.length >= length)
            # Chance may have begun the excursion, and a burst shows only two stretches later.
            moved = self.moved_stretches[key] = (self.moved_stretches.get(key, 0) + 1) * int(
                has_moved.any()
            )
            is_settled = moved >= _LASTING_STRETCHES or not tracker.is_serving
            if has_lasted.any() and is_steady and is_settled:
                feature = int(np.argmax(moves.sigmas * has_lasted))
                if key not in self.findings and _is_gradual(tracker, feature):
                    tracker.follow()
                else:
                    self._fire(scored, moves.began(feature), scored.stretch.summary.mean)
            usual = 0 if moves.are_suspect else self.usual_stretches.get(key, 0) + 1
            self.usual_stretches[key] = usual
            if usual >= _USUAL_STRETCHES:
                self.clear(scored.step, key)

    def on_profile(self, scored: ScoredProfile) -> None:
        if scored.profile.kind not in self.profiles:
            return
        changes = [each for each in scored.changes if each.against != "first"]
        known = self.findings.get(scored.key)
        if not changes:
            self.clear(scored.profile.step, scored.key)
        elif not self.context.do_inputs_move or self.context.mode == "serve":
            finding = self.finding(scored, changes)
            if known is None:
                self.report(finding, scored.key)
            elif _columns(known) != _columns(finding):
                onset = {"step": known.step, "since": known.since, "label": known.label}
                self.report(replace(finding, **onset), scored.key)

    def on_accept(self, step: int) -> None:
        self.clear_all(step)

    def finding(self, scored: ScoredProfile, changes: list[Change]) -> Finding:
        return replace(finding_of(scored, changes), uncertainty=self._uncertainty())

    def leeway(self, scored: ScoredSketch) -> float:
        """A table's faint changes are for its profiles, which know a rhythm and a heavy tail."""
        is_table = scored.baseline is not None and scored.baseline.is_table
        return math.inf if is_table and self.context.mode == "serve" else 1.0

    def may_be_burst(self, scored: ScoredSketch) -> bool:
        """One anywhere in the longest excursion counts, since chance may prolong that."""
        longest = max(int(scored.tracker.excursions.stretches.max()), _LASTING_STRETCHES)
        varieties = np.array(self.varieties.get(scored.key, [1])[-longest:])
        is_narrow = varieties < _BURST_VARIANCE
        # A short burst fills only one stretch.
        return bool(
            (is_narrow[1:] & is_narrow[:-1]).any() or varieties.min() < _GROSS_BURST_VARIANCE
        )

    def _length(self, scored: ScoredSketch, stretches: float) -> float:
        """How long a change must last."""
        tracker = scored.tracker
        if tracker.odd is None:
            is_burst = self.may_be_burst(scored)
        else:
            is_burst = 0 < _variety(tracker.odd, scored.baseline) < _GROSS_BURST_VARIANCE
        return (
            _BURST_CALLS if is_burst and tracker.is_serving else stretches * tracker.periods.stretch
        )

    def _uncertainty(self) -> int:
        return 1 if self.context.mode == "serve" else _PROFILE_STEPS

    def _fire(self, scored: ScoredSketch, since: Mark, features: Array) -> None:
        tracker = scored.tracker
        baseline = tracker.level.summary if tracker.level else scored.baseline
        if scored.key in self.findings or baseline is None:
            return
        explanation = explain_difference(features, baseline)
        against = " The baseline is a reference run, or pinned." if tracker.reference else ""
        self.report(
            Finding(
                step=scored.step,
                since=since.step,
                uncertainty=0 if tracker.is_serving or tracker.odd else tracker.periods.stretch,
                layer="" if self.kind == "input" else None,
                label=since.label,
                summary=f"{subject(scored)} has been {explanation.state} since {since}.{against}",
                advice=self.advice(explanation.advice),
                measure=explanation.measure,
                observed=explanation.observed,
                expected=explanation.expected,
            ),
            scored.key,
        )

    def advice(self, usual: str) -> str:
        return usual


def _is_gradual(tracker: BaselineTracker, feature: int) -> bool:
    if not tracker.is_serving or tracker.reference or not (tracker.recent and tracker.level):
        return False
    latest = tracker.recent.mean[feature] - tracker.level.summary.mean[feature]
    return bool(latest / tracker.excursions.deviation[feature] > _GRADUAL_FACTOR)


def _columns(finding: Finding) -> set[int]:
    return {each.index for each in finding.features}


def _variety(calls: Stretch, baseline: Summary | None) -> float:
    """Their variance against the baseline's. Rescaled calls are narrow only in proportion."""
    if baseline is None:
        return 1.0
    pairs = [
        [x.variance[own].sum() for x in (calls.summary, baseline)] for own in (HALVES[0], ABS_MEAN)
    ]
    ratio = min((now / usual for now, usual in pairs if usual > 0), default=1.0)
    return float(ratio / min(calls.summary.unit / baseline.unit, 1) ** 2)
