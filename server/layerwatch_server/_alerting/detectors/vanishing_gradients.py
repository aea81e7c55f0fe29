"""Gradients that are far smaller than those at the model's output, or than they just were."""

import math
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

# How many samples a collapse, and faint layers, must last. One easy batch does not count.
_COLLAPSE_SAMPLES, _FAINT_SAMPLES = 3, 4
# With fewer samples, the usual size of the output's gradient is not known.
_FEWEST_SAMPLES = 8
# A collapse goes on while the gradient is under this share of its highest.
_COLLAPSED_SHARE = 1e-3
# A gain that has risen this many times since it was first faint is mending itself.
_RECOVERY_FACTOR = 10
# One layer is named only if it accounts for this share of the gain's logarithm.
_ONE_LAYER_SHARE = 0.6


class VanishingSettings(Settings):
    """The settings of `vanishing_gradients`."""

    gain: float = Field(default=1e-4, gt=0, lt=1, description="Against the gradient at the output.")
    factor: float = Field(default=20.0, gt=1, description="Or a sudden fall by this factor.")


class VanishingGradients(Detector[VanishingSettings]):
    """Gradients fade on their way back through the model, or suddenly shrink at one layer."""

    name = "vanishing_gradients"
    plot = Plot("grad_output", "l2")
    defaults = VanishingSettings()
    worsens = True

    shift: GainShift = field(default_factory=GainShift)
    first_gain: float = 0.0
    faint: Streaks = field(default_factory=Streaks)
    collapsed: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if sample.has_overflowed or sample.top is None:
            return
        self.shift.judge(self, sample, 1 / self.settings.factor)
        self._judge_depth(sample)
        recent = self.progress.recent_top_gradients
        usual = min(recent) if len(recent) >= _FEWEST_SAMPLES else 0.0
        has_fallen = 0 < sample.top_gradient < usual / self.settings.factor**2
        is_ongoing = bool(self.collapsed.keys) or self.collapsed.state.size > 0
        # Once it has fallen, the recent gradients are the fallen ones.
        has_fallen |= (
            is_ongoing
            and sample.top_gradient < _COLLAPSED_SHARE * self.progress.highest_top_gradient
        )
        flagged = np.array([has_fallen and (is_ongoing or not self.progress.has_converged)])
        self.collapsed.judge(
            self, sample, flagged, _COLLAPSE_SAMPLES, partial(self._collapse, sample), "all"
        )

    def _judge_depth(self, sample: LayerSample) -> None:
        """All layers up to some depth must be faint. A faint branch of a residual block is not."""
        sites = self.layout.sites
        gain = np.where(sample.gradient.numel > 1, sample.gradient.l2 / sample.top_gradient, np.nan)
        ordered = np.argsort(sites.order, kind="stable")
        best_so_far = np.empty(len(gain))
        best_so_far[ordered] = np.fmax.accumulate(gain[ordered])
        is_faint = (best_so_far < self.settings.gain) & (gain > 0)
        if is_faint.any():
            first = float(gain[sites.first(np.flatnonzero(is_faint))])
            # An adaptive optimizer often grows out of it within a few dozen steps.
            is_recovering = 0 < self.first_gain < first / _RECOVERY_FACTOR and not self.faint.keys
            if is_recovering or not self.faint.state.size:
                self.first_gain = first
            is_faint &= not is_recovering
        self.faint.judge(
            self, sample, is_faint, _FAINT_SAMPLES, partial(self._faint, sample, gain), "depth "
        )

    def _faint(self, sample: LayerSample, gain: Array, columns: Array, since: int) -> Finding:
        sites = self.layout.sites
        first, last = sites.first(columns), sites.last(columns)
        # One layer is the origin if it alone accounts for most of the loss.
        ordered = np.flatnonzero(gain > 0)
        ordered = ordered[np.argsort(sites.order[ordered], kind="stable")]
        drops = np.diff(np.log(np.maximum.accumulate(gain[ordered])))
        is_one_layer = len(drops) and drops.max() > -_ONE_LAYER_SHARE * math.log(gain[first])
        layer = (
            self.shift.blame(self.layout, sample, int(ordered[drops.argmax()]))
            if is_one_layer
            else None
        )
        where = f"at {quoted(layer)}" if layer else "layer by layer"
        return Finding(
            step=sample.step,
            since=since,
            layer=layer,
            summary=f"Since step {since}, gradients fade {where}, and those up to "
            f"{quoted(sites.layer(last))} are at least {times(gain[last])} than at the output.",
            advice="Check the activations and the scale of the weights, or add skip connections.",
            measure="gradient norm against the output's",
            observed=gain[first],
            expected=1.0,
        )

    def _collapse(self, sample: LayerSample, columns: Array, since: int) -> Finding:
        usual = max(self.progress.recent_top_gradients)
        return Finding(
            step=sample.step,
            since=since,
            summary=f"All gradients became {times(sample.top_gradient / usual)} at step {since}.",
            advice="Check how the loss is scaled and reduced.",
            measure="gradient norm at the output",
            observed=sample.top_gradient,
            expected=usual,
        )
