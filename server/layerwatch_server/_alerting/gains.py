"""Sudden changes in how much of the output's gradient reaches each layer.

A gradient's size varies by orders of magnitude from batch to batch, but does so at all layers
alike. Its gain, the ratio to the gradient at the model's output, is steady.
"""

from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct, field

from layerwatch_proto import messages
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues
from layerwatch_server._alerting.detector import Detector
from layerwatch_server._alerting.finding import Finding, quoted, times
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.streaks import Streaks

# After this long, the new gains are taken for the normal ones.
_ADAPT_STEPS = 300
# How many samples a change must last. Weights' gradients also vary with their layers' inputs.
_OUTPUT_SAMPLES, _WEIGHT_SAMPLES = 2, 3


class _Side(Struct):
    """The history of one kind of gradient: that of the outputs, or that of the weights."""

    gains: RecentValues = field(default_factory=RecentValues)
    norms: RecentValues = field(default_factory=RecentValues)
    streaks: Streaks = field(default_factory=Streaks)

    def compare(self, sample: LayerSample, norms: Array, factor: float) -> tuple[Array, Array]:
        """Which have changed by the factor, and each one's gain against its usual."""
        gains = norms / sample.top_gradient
        self.gains.fit(len(norms))
        self.norms.fit(len(norms))
        low, high = self.gains.low, self.gains.high
        slack = np.sqrt(high / low)
        # With several heads, a gain also changes when only the last head's gradient does.
        has_changed = gains > high * factor * slack if factor > 1 else gains < low * factor / slack
        if has_changed.any():
            has_changed &= norms > 0
            if factor > 1:
                has_changed &= norms > self.norms.low * factor
            else:
                has_changed &= norms < self.norms.high * factor
        change: Array = gains / np.sqrt(low * high)
        is_old = self.streaks.steps(sample, len(norms)) > _ADAPT_STEPS
        is_usual = (gains > 0) & ~has_changed
        for recent, values in ((self.gains, gains), (self.norms, norms)):
            recent.forget(is_old)
            if sample.is_remembered:
                recent.add(values, is_usual)
        return has_changed, change


class GainShift(Struct):
    """Finds the layer at which the gradient's gain has suddenly risen or fallen."""

    outputs: _Side = field(default_factory=_Side)
    weights: _Side = field(default_factory=_Side)

    def judge(self, detector: Detector[Any], sample: LayerSample, factor: float) -> None:
        """Look for rises by the factor, or if it is below 1, for falls."""
        if not sample.top_gradient > 0:
            return
        layout = detector.layout
        norms = np.where(sample.gradient.numel > 1, sample.gradient.l2, np.nan)
        has_changed, change = self.outputs.compare(sample, norms, factor)
        describe = partial(self._of_outputs, layout, sample, change)
        self.outputs.streaks.judge(detector, sample, has_changed, _OUTPUT_SAMPLES, describe)

        is_explained = has_changed.any()
        norms = np.where(layout.is_matrix, sample.param_grad.l2, np.nan)
        has_changed, change = self.weights.compare(sample, norms, factor)
        # Clipping scales all of them alike.
        is_clipped = factor < 1 and has_changed.sum() > max((change > 0).sum() / 2, 1)
        describe = partial(_of_weights, layout, sample, change)
        flagged = has_changed & (not is_explained and not is_clipped)
        self.weights.streaks.judge(detector, sample, flagged, _WEIGHT_SAMPLES, describe, "weights ")

    @staticmethod
    def blame(layout: Layout, sample: LayerSample, last_changed: int) -> str | None:
        """The change lies between this site and the next: in a hook here, or in that layer."""
        sites = layout.sites
        later = np.flatnonzero(sample.gradient.exists & (sites.order > sites.order[last_changed]))
        is_custom = len(later) and sites.role[sites.first(later)] == messages.CUSTOM
        return layout.origin(sites.layer(sites.first(later) if is_custom else last_changed))

    def _of_outputs(
        self, layout: Layout, sample: LayerSample, change: Array, columns: Array, since: int
    ) -> Finding:
        last = layout.sites.last(columns)
        layer = self.blame(layout, sample, last)
        return Finding(
            step=sample.step,
            since=since,
            layer=layer,
            summary=f"Gradients have been {times(change[last])} from {quoted(layer or '')} back "
            f"since step {since}.",
            advice="Check that layer's backward pass and hooks, and the layer after it.",
            measure="gradient against its usual share",
            observed=change[last],
            expected=1.0,
        )


def _of_weights(
    layout: Layout, sample: LayerSample, change: Array, columns: Array, since: int
) -> Finding:
    weights = layout.weights
    worst = int(columns[np.abs(np.log(change[columns])).argmax()])
    return Finding(
        step=sample.step,
        since=since,
        layer=layout.common_layer([weights.layer(column) for column in columns.tolist()]),
        summary=f"The gradient of {quoted(*weights.names[worst])} has been {times(change[worst])} "
        f"since step {since}.",
        advice="Check for a hook or a penalty on it, and the size of its layer's input.",
        measure="gradient against its usual share",
        observed=change[worst],
        expected=1.0,
    )
