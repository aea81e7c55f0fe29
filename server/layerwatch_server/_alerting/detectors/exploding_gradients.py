"""Gradients that are far larger than those at the model's output, or than they just were."""

from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted, times
from layerwatch_server._alerting.gains import GainShift
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# The gain must stay high for this many samples, so that one hard batch does not count.
_SAMPLES = 3
# One layer is named only if it accounts for this share of the gain's logarithm.
_ONE_LAYER_SHARE = 0.6


class ExplodingSettings(Settings):
    """The settings of `exploding_gradients`."""

    gain: float = Field(default=1e4, gt=1, description="Against the gradient at the output.")
    factor: float = Field(default=8.0, gt=1, description="Or a sudden rise by this factor.")


class ExplodingGradients(Detector[ExplodingSettings]):
    """Gradients swell on their way back through the model, or suddenly grow at one layer."""

    name = "exploding_gradients"
    plot = Plot("grad_output", "l2")
    defaults = ExplodingSettings()
    worsens = True

    shift: GainShift = field(default_factory=GainShift)
    swollen: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if sample.has_overflowed or not sample.top_gradient > 0:
            return
        self.shift.judge(self, sample, self.settings.factor)
        gain = sample.gradient.l2 / sample.top_gradient
        # The gradient of a tiny activation before a norm is huge, and harmless.
        size = np.fmin(sample.output.rms, 1)
        is_swollen = (gain * size > self.settings.gain) & (not self.progress.has_converged)
        self.swollen.judge(
            self, sample, is_swollen, _SAMPLES, partial(self._finding, sample, gain), "depth "
        )

    def _finding(self, sample: LayerSample, gain: Array, columns: Array, since: int) -> Finding:
        sites = self.layout.sites
        last, worst = sites.last(columns), float(gain[columns].max())
        later = gain[(sites.order > sites.order[last]) & (gain > 0)]
        is_one_layer = len(later) and gain[last] / later.max() > worst**_ONE_LAYER_SHARE
        layer = self.shift.blame(self.layout, sample, last) if is_one_layer else None
        where = f"at {quoted(layer)}" if layer else "layer by layer"
        return Finding(
            step=sample.step,
            since=since,
            layer=layer,
            summary=f"Since step {since}, gradients swell {where}, and end {times(worst)} than "
            "at the output.",
            advice="Check the scale of the weights, and add normalisation or clipping.",
            measure="gradient norm against the output's",
            observed=worst,
            expected=1.0,
        )
