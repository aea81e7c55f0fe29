"""A model's outputs answer to changes that its inputs' features miss (arXiv 1810.11953)."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from layerwatch_server._alerting.detectors.input_shift import InputShift, ShiftSettings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.change_test import angle
from layerwatch_server._alerting.inputs.table_tracker import Change, ScoredProfile
from layerwatch_server._alerting.inputs.table_words import Account, of_column
from layerwatch_server._alerting.inputs.tracker import ScoredSketch

# Where predictions have profiles, sketches need only show the large changes sooner.
_PROFILED_LEEWAY = 3.0
# The mean confidence must move this far, or what it lacks to 1 must change by this factor.
_CONFIDENCE_STEP, _DOUBT_FACTOR = 0.05, 1.5


class OutputShift(InputShift):
    """The outputs of a served model have changed, and stay changed."""

    name = "output_shift"
    plot = Plot("output")
    defaults = ShiftSettings()
    caused_by = (*InputShift.caused_by, "input_shift", "unfamiliar_inputs")
    modes = ("serve",)
    kind = "output"
    profiles = ("predictions",)

    has_predictions: bool = False
    has_columns: bool = False

    def on_profile(self, scored: ScoredProfile) -> None:
        self.has_predictions |= scored.profile.kind == "predictions"
        self.has_columns |= scored.profile.kind == "columns"
        if scored.changes and "confidence" in (names := scored.profile.names or ()):
            kept = [x for x in scored.changes if names[x.column] != "confidence" or _matters(x)]
            scored = dataclasses.replace(scored, changes=kept)
        super().on_profile(scored)

    def may_be_burst(self, scored: ScoredSketch) -> bool:
        """Where only some columns are one user's, the outputs still vary widely."""
        return self.has_columns or super().may_be_burst(scored)

    def leeway(self, scored: ScoredSketch) -> float:
        return _PROFILED_LEEWAY if self.has_predictions else 1.0

    def finding(self, scored: ScoredProfile, changes: list[Change]) -> Finding:
        names, finding = scored.profile.names or [], super().finding(scored, changes)
        told = [_account(each, names[each.column] if names else "value") for each in changes]
        return replace(
            finding,
            layer=None,
            summary=f"Since about {changes[0].since}, {'; '.join(x.said for x in told)}.",
            advice=self.advice(""),
            measure=told[0].measure,
            observed=told[0].observed,
            expected=told[0].expected,
            features=[],
            plot=None,
        )

    def advice(self, usual: str) -> str:
        return "Check what the requests hold, and whether the weights or the mode have changed."


def _matters(change: Change) -> bool:
    """Where a model is equally sure of everything, chance cannot explain even a tiny change."""
    less, more = sorted(1 - float(each.mean()) for each in (change.points, change.usual))
    return not (more - less < _CONFIDENCE_STEP and more < _DOUBT_FACTOR * less)


def _account(change: Change, name: str) -> Account:
    classes = np.unique(np.concatenate([change.points, change.usual]))
    if name != "class" or np.isnan(classes[-1]):
        own = of_column(change)
        return own._replace(said=f"the model's {name} {own.said}")
    now, usual = ((each[:, None] == classes).mean(axis=0) for each in (change.points, change.usual))
    at = int(np.abs(angle(now) - angle(usual)).argmax())
    said = f"class {classes[at]:.0f} is {now[at]:.0%} of the predictions, against {usual[at]:.0%}"
    return Account(said, "", f"share of class {classes[at]:.0f}", now[at], usual[at])
