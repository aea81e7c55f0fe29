"""Outputs that leave the range of their recent samples by a large factor."""

from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues, empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted, times
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# After this long, the new level is taken for the normal one.
_ADAPT_STEPS = 300
_FEWEST_ELEMENTS = 16
_SLACK_AFTER_UNFREEZING = 5
# One odd batch can throw one sample out. So a jump must last for several, unless it is this many
# times the threshold, in a batch of over this share of the usual size.
_SAMPLES, _GROSS_EXCESS, _LEAST_BATCH_SHARE = 2, 10, 0.5
# An earlier layer that is this many times outside its recent range may be the origin.
_ORIGIN_FACTOR = 1.5
# If the typical weight has grown this many times, no one layer is to blame.
_BLOWN_UP_FACTOR = 1.5


class ActivationJumpSettings(Settings):
    """The settings of `activation_jump`."""

    up: float = Field(
        default=3.0, gt=1, description="How many times above the highest recent size."
    )
    down: float = Field(default=5.0, gt=1, description="How many times below the lowest.")


class ActivationJump(Detector[ActivationJumpSettings]):
    """A layer's output has suddenly become much larger or smaller."""

    name = "activation_jump"
    plot = Plot("output")
    defaults = ActivationJumpSettings()

    recent: RecentValues = field(default_factory=RecentValues)
    # Their sizes at the last sample that was in range.
    weights: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        size, recent = sample.output.rms, self.recent.fit(len(sample.output.rms))
        low, high = recent.low, recent.high
        # A series that ranges widely, as a young adapter's does, must go that much farther.
        slack = np.sqrt(high / low)
        if self.progress.was_unfrozen(sample.step):
            slack *= _SLACK_AFTER_UNFREEZING
        excess = (
            np.fmax(size / (high * self.settings.up), low / (size * self.settings.down)) / slack
        )
        is_measured = (sample.output.numel >= _FEWEST_ELEMENTS) & (size > 0)
        # A target network's outputs leap at each sync.
        is_out = is_measured & (excess > 1) & ~self.layout.is_copy
        # After a layer that is dropped, or dead, only biases are left.
        is_out &= (size > low) | ~(sample.output.zero_share == 1).any()
        is_full_batch = self.progress.batch_share > _LEAST_BATCH_SHARE
        samples = np.where(excess > _GROSS_EXCESS, 1, _SAMPLES) if is_full_batch else _SAMPLES
        weights = sample.param.rms
        self.weights = widened(self.weights, len(weights)) if is_out.any() else weights.copy()
        self.streaks.judge(self, sample, is_out, samples, partial(self._finding, sample, excess))
        recent.forget(self.streaks.steps(sample, len(size)) > _ADAPT_STEPS)
        if sample.is_remembered:
            recent.add(size, is_measured & ~is_out)

    def _finding(self, sample: LayerSample, excess: Array, columns: Array, since: int) -> Finding:
        sites, size = self.layout.sites, sample.output.rms
        usual = np.median(self.recent.values, axis=0)
        change = np.abs(np.log(size / usual))
        # The first layer to show a good part of the change, though it may not be far enough out.
        first = sites.first(columns)
        is_beyond = size > _ORIGIN_FACTOR * self.recent.high
        is_beyond |= size < self.recent.low / _ORIGIN_FACTOR
        alike = np.flatnonzero(is_beyond & (size > 0) & (change >= change[first] / 2))
        column = sites.first(np.append(alike, first))
        layer = sites.layer(column)
        # Once updates have thrown all weights off, the first layer changes whatever the cause.
        is_blown_up = np.nanmedian(np.append(sample.param.rms / self.weights, 1)) > _BLOWN_UP_FACTOR
        return Finding(
            step=sample.step,
            since=since,
            layer=None if is_blown_up else self.layout.origin(layer),
            summary=f"The output of {quoted(layer)} became {times(size[column] / usual[column])} "
            f"at step {since}{', and later layers followed' if len(columns) > 1 else ''}.",
            advice="Check that layer's code and weights, and the code just before it.",
            measure="root mean square",
            observed=size[column],
            expected=usual[column],
        )
