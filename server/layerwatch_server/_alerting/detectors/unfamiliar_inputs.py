"""Requests that the model's own hidden features show to be unlike the usual ones."""

import numpy as np

from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot
from layerwatch_server._alerting.inputs.table_tracker import ScoredProfile

# A request is unfamiliar if it scores higher than this share of the baseline's did.
_USUAL_SHARE = 0.98
# Up to this width, a table's own columns tell a fault from the night's requests, and scores do not.
_FEW_COLUMNS = 48


class UnfamiliarInputs(Detector[Settings]):
    """A lasting share of the requests is unlike anything that the served model usually gets."""

    name = "unfamiliar_inputs"
    plot = Plot("output")
    defaults = Settings()
    caused_by = ("input_form", "repeated_input", "input_drift", "input_shift", "odd_input")
    can_lag = True
    modes = ("serve",)

    has_columns: bool = False

    def on_profile(self, scored: ScoredProfile) -> None:
        self.has_columns |= (
            scored.profile.kind == "columns" and scored.profile.width <= _FEW_COLUMNS
        )
        if scored.profile.kind != "scores":
            return
        changes = [each for each in scored.changes if each.against != "first"]
        if not changes:
            self.clear(scored.profile.step, scored.key)
        elif scored.key not in self.findings:
            change, since = changes[0], changes[0].since
            limit = np.nanquantile(change.usual, _USUAL_SHARE)
            now, usual = (float((each > limit).mean()) for each in (change.points, change.usual))
            if now < 2 * usual:
                now, usual = change.share, change.usual_share
            finding = Finding(
                step=scored.profile.step,
                since=since.step,
                uncertainty=1,
                severity="info" if self.has_columns else "warning",
                layer="",
                label=since.label,
                summary=f"Since about {since}, {now:.0%} of the requests have been unfamiliar to "
                f"the model, by its last hidden features, against {usual:.0%} before.",
                advice="Look at the kept calls, for a new source, language or kind of input.",
                measure="share of unfamiliar requests",
                observed=now,
                expected=usual,
            )
            self.report(finding, scored.key)

    def on_accept(self, step: int) -> None:
        self.clear_all(step)
