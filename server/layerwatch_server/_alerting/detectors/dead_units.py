"""Rectifier units that never fire. Healthy networks often lose half of theirs, but gradually."""

from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto import messages
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues, empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# A unit may be silent for a sample or two by chance.
_SAMPLES = 3
# A mean this many deviations under zero leaves a rectifier that is no module nothing to pass.
_NEGATIVE_SIGMAS = 1.5
# Sparse gradients are usual behind a rectifier, so nearly all of this one must be zeros.
_SHUT_SHARE = 0.99
# Healthy layers lose up to this share of their units, so a rise counts only beyond it.
_USUAL_SHARE = 0.5


class DeadSettings(Settings):
    """The settings of `dead_units`."""

    share: float = Field(default=0.95, gt=0, le=1, description="Of a layer's units.")
    rise: float = Field(
        default=0.35, gt=0, le=1, description="Or a rise of the share within three samples."
    )


class DeadUnits(Detector[DeadSettings]):
    """Nearly all of a layer's units have died, or many have at once."""

    name = "dead_units"
    plot = Plot("output", "zero_share")
    defaults = DeadSettings()
    can_lag = True

    recent: RecentValues = field(default_factory=RecentValues)
    shares: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        output, sites = sample.output, self.layout.sites
        # The client counts them less often than it may sample.
        known = widened(self.shares, len(sites))
        share = self.shares = np.where(sample.dead_share >= 0, sample.dead_share, known)
        # Before a rectifier that is no module, outputs are negative and get no gradient.
        is_negative = (output.mean < -_NEGATIVE_SIGMAS * output.spread) & (output.numel > 1)
        shut_share = max(self.settings.share, _SHUT_SHARE)
        is_shut = is_negative & (sample.gradient.zero_share >= shut_share)
        ordered = np.argsort(sites.order)
        if is_shut.any():
            is_shut[ordered[:-1]] &= sites.role[ordered[1:]] != messages.RECTIFIER
            is_shut &= (sample.top_gradient > 0) & (np.arange(len(sites)) != sample.top)
        # Zeros from positive inputs are not the rectifier's work: the layer has been dropped.
        is_dropped = np.zeros(len(sites), bool)
        earlier, later = ordered[:-1], ordered[1:]
        is_dropped[later] = (output.zero_share[later] == 1) & (output.max[earlier] > 0)
        is_dropped[later] &= output.numel[later] == output.numel[earlier]
        is_trained = sample.gradient.exists & ~is_dropped
        # Many units die in the first steps of a sound training too, so a rise needs a history.
        usual = self.recent.fit(len(sites)).high
        has_risen = (share - usual >= self.settings.rise) & (share >= _USUAL_SHARE)
        is_dead = is_trained & ((share >= self.settings.share) | has_risen | is_shut)
        shown = np.where(is_shut, sample.gradient.zero_share, share)
        self.streaks.judge(
            self, sample, is_dead, _SAMPLES, partial(self._finding, sample, shown, usual)
        )
        if sample.is_remembered:
            self.recent.add(share, (share >= 0) & ~is_dead)

    def _finding(
        self, sample: LayerSample, share: Array, usual: Array, columns: Array, since: int
    ) -> Finding:
        column = self.layout.sites.first(columns)
        layer = self.layout.sites.layer(column)
        more = f", as have many in {len(columns) - 1} more" if len(columns) > 1 else ""
        return Finding(
            step=sample.step,
            since=since,
            # A unit counts as dead only after it has been silent for a sample or two.
            uncertainty=20,
            layer=self.layout.origin(layer),
            summary=f"{share[column]:.0%} of the units of {quoted(layer)} have been dead since "
            f"step {since}{more}.",
            advice="Check the bias and the weights before it, and lower the learning rate.",
            measure="share of dead units",
            observed=share[column],
            expected=usual[column],
        )
