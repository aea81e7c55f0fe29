"""A change so slow that the baseline has followed it."""

import numpy as np
from msgspec.structs import replace
from pydantic import Field

from layerwatch_server._alerting.detector import Clock, Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.explanation import explain_difference, subject
from layerwatch_server._alerting.inputs.reference import key_of
from layerwatch_server._alerting.inputs.table_tracker import ScoredProfile
from layerwatch_server._alerting.inputs.table_words import finding_of
from layerwatch_server._alerting.inputs.tracker import ScoredSketch

# A drift must show in this many consecutive stretches, so that a passing change does not count.
_STRETCHES = 3
# It ends only under this share of the threshold, so that the alert does not flap.
_CLEAR_SHARE = 0.5
_DAY_SECONDS = 86_400


class DriftSettings(Settings):
    """The settings of `input_drift`."""

    sigmas: float = Field(
        default=8.0, ge=3, description="How far beyond chance a feature must move."
    )
    effect: float = Field(
        default=0.6, gt=0, description="And how far, in deviations between single items."
    )


class InputDrift(Detector[DriftSettings]):
    """The inputs have slowly moved away from what they were at first."""

    name = "input_drift"
    plot = Plot("input", "std")
    defaults = DriftSettings()
    caused_by = ("input_form", "repeated_input", "input_shift", "odd_input")
    can_lag = worsens = True
    modes = ("train", "serve")

    streaks: dict[str, int] = {}
    # When each finding was made.
    began: dict[str, float] = {}

    def on_sketch(self, scored: ScoredSketch) -> None:
        tracker, key = scored.tracker, scored.key
        anchor, recent = tracker.anchor, tracker.recent
        if scored.name.kind != "input" or scored.stretch is None or self.context.do_inputs_move:
            return
        if tracker.is_serving and scored.calls.summary.is_table:
            return
        # A reference never moves, so against one, drift shows as a shift.
        if anchor is None or recent is None or tracker.reference or tracker.excursions.are_suspect:
            self.streaks[key] = 0
            return
        deviation = recent.mean - anchor.summary.mean
        sigmas = np.abs(anchor.sigmas(deviation, recent.calls, recent)) / self.settings.sigmas
        effect = anchor.effect(deviation) / tracker.leeway
        excess = np.minimum(sigmas, effect / self.settings.effect).max()
        # After a shift has ended, the recent mean takes a while to come back. A stretch does not.
        latest = anchor.effect(scored.stretch.summary.mean - anchor.summary.mean).max()
        is_away = excess >= 1 and latest >= self.settings.effect / 2
        self.streaks[key] = self.streaks.get(key, 0) + 1 if is_away else 0
        if excess < _CLEAR_SHARE:
            self.clear(scored.step, key)
        elif self.streaks[key] >= _STRETCHES and key not in self.findings:
            explanation, mark = (
                explain_difference(recent.mean, anchor.summary),
                scored.stretch.first,
            )
            finding = Finding(
                step=scored.step,
                since=mark.step,
                layer="",
                label=mark.label,
                summary=f"{subject(scored)} has drifted, and by {mark} is {explanation.state}.",
                advice=explanation.advice,
                measure=explanation.measure,
                observed=explanation.observed,
                expected=explanation.expected,
            )
            self.report(self._by_age(finding), key)

    def on_profile(self, scored: ScoredProfile) -> None:
        if scored.profile.kind not in ("columns", "channels") or self.context.do_inputs_move:
            return
        changes = [x for x in scored.changes if x.against == "first"]
        if not changes:
            self.clear(scored.profile.step, scored.key)
        elif (whole := self.findings.get(key := "/".join(key_of(scored.name)))) is not None:
            # The input as a whole has shown it sooner.
            features = whole.features or finding_of(scored, changes).features
            self.report(replace(whole, features=features), key)
        elif scored.key not in self.findings:
            self.report(self._by_age(finding_of(scored, changes)), scored.key)

    def on_accept(self, step: int) -> None:
        self.clear_all(step)

    def on_time(self, clock: Clock) -> None:
        self.began = {key: self.began.get(key, clock.now) for key in self.findings}
        for key, finding in self.findings.items():
            if finding.own_severity == "info" and clock.now - self.began[key] > _DAY_SECONDS:
                self.report(replace(finding, severity="warning"), key)

    def _by_age(self, finding: Finding) -> Finding:
        """A service's inputs may follow the hour, so a drift warns once it has lasted a day."""
        return replace(finding, severity="info") if self.context.mode == "serve" else finding
