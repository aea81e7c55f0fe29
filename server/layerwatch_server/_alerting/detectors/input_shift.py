"""A lasting change in the inputs: gross in every call, or faint and shown by many together."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from layerwatch_proto.messages import Mode
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.account import account, subject
from layerwatch_server._alerting.inputs.track import Mark, Reading

_USUAL_STRETCHES = 3


class ShiftSettings(Settings):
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

    def on_reading(self, reading: Reading) -> None:
        if reading.name.kind != self.kind or reading.is_validation or reading.baseline is None:
            return
        track, key = reading.track, reading.key
        is_steady = not self.context.do_inputs_move
        if track.odd is not None:
            self.usual_stretches[key] = 0
            is_gross = is_steady or reading.oddness >= 10
            if track.odd.length >= track.pace.stretch // 2 and is_gross:
                self._fire(reading, track.odd.first, track.odd.summary.mean)
        elif reading.stretch is not None and track.level is not None:
            moves, settings = track.excursions, self.settings
            has_moved = moves.effect >= settings.effect * track.leeway
            has_moved &= moves.sigmas >= settings.sigmas
            has_lasted = has_moved & (moves.length >= 3 * track.pace.stretch)
            if has_lasted.any() and is_steady:
                feature = int(np.argmax(moves.sigmas * has_lasted))
                self._fire(reading, moves.began(feature), reading.stretch.summary.mean)
            usual = 0 if moves.are_suspect else self.usual_stretches.get(key, 0) + 1
            self.usual_stretches[key] = usual
            if usual >= _USUAL_STRETCHES:
                self.clear(reading.step, key)

    def _fire(self, reading: Reading, since: Mark, features: Array) -> None:
        track = reading.track
        baseline = track.level.summary if track.level else reading.baseline
        if reading.key in self.findings or baseline is None:
            return
        told = account(features, baseline)
        against = " The baseline is the reference run." if track.reference else ""
        self.report(
            Finding(
                step=reading.step,
                since=since.step,
                uncertainty=0 if track.is_serving or track.odd else track.pace.stretch,
                layer="" if self.kind == "input" else None,
                label=since.label,
                summary=f"{subject(reading)} has been {told.state} since {since}.{against}",
                advice=self.advice(told.advice),
                measure=told.measure,
                observed=told.observed,
                expected=told.expected,
            ),
            reading.key,
        )

    def advice(self, usual: str) -> str:
        return usual
