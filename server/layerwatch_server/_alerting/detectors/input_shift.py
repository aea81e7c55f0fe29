"""A lasting change in the inputs: gross in every call, or faint and shown by many together."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from layerwatch_proto.messages import Mode
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import explain_difference, subject
from layerwatch_server._alerting.inputs.tracker import Mark, ScoredSketch

_USUAL_STRETCHES = 3
# A faint shift must last for this many stretches, so that a few alike batches do not count.
_LASTING_STRETCHES = 3
# Inputs that move by themselves must be this odd.
_MOVING_ODDNESS = 10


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
    )
    can_lag = True
    modes: ClassVar[tuple[Mode, ...]] = ("train", "serve")
    kind: ClassVar[str] = "input"

    usual_stretches: dict[str, int] = {}

    def on_sketch(self, scored: ScoredSketch) -> None:
        if scored.name.kind != self.kind or scored.is_validation or scored.baseline is None:
            return
        tracker, key = scored.tracker, scored.key
        is_steady = not self.context.do_inputs_move
        if tracker.odd is not None:
            self.usual_stretches[key] = 0
            is_gross = is_steady or scored.oddness >= _MOVING_ODDNESS
            if tracker.odd.length >= tracker.periods.stretch // 2 and is_gross:
                self._fire(scored, tracker.odd.first, tracker.odd.summary.mean)
        elif scored.stretch is not None and tracker.level is not None:
            moves, settings = tracker.excursions, self.settings
            has_moved = moves.effect >= settings.effect * tracker.leeway
            has_moved &= moves.sigmas >= settings.sigmas
            has_lasted = has_moved & (moves.length >= _LASTING_STRETCHES * tracker.periods.stretch)
            if has_lasted.any() and is_steady:
                feature = int(np.argmax(moves.sigmas * has_lasted))
                self._fire(scored, moves.began(feature), scored.stretch.summary.mean)
            usual = 0 if moves.are_suspect else self.usual_stretches.get(key, 0) + 1
            self.usual_stretches[key] = usual
            if usual >= _USUAL_STRETCHES:
                self.clear(scored.step, key)

    def _fire(self, scored: ScoredSketch, since: Mark, features: Array) -> None:
        tracker = scored.tracker
        baseline = tracker.level.summary if tracker.level else scored.baseline
        if scored.key in self.findings or baseline is None:
            return
        explanation = explain_difference(features, baseline)
        against = " The baseline is the reference run." if tracker.reference else ""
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
