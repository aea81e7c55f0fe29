"""Tanh and sigmoid units that sit at their limits, where they pass no gradient."""

from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto import messages
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# Saturation must last for this many samples, so that one odd batch does not count.
_SAMPLES = 3
# Sound units saturate slowly as they become sure. A rise by this much in a few samples is not that.
_SUDDEN_RISE = 0.3


class SaturationSettings(Settings):
    """The settings of `saturated_units`."""

    level: float = Field(
        default=0.97, gt=0, le=1, description="The mean square output, scaled to 1."
    )
    sudden_level: float = Field(
        default=0.8, gt=0, le=1, description="If it leaps there, or starts there."
    )


class SaturatedUnits(Detector[SaturationSettings]):
    """Most of a hidden tanh or sigmoid layer's outputs lie at the ends of its range."""

    name = "saturated_units"
    plot = Plot("output")
    defaults = SaturationSettings()
    can_lag = True

    recent: RecentValues = field(default_factory=RecentValues)
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        sites, output = self.layout.sites, sample.output
        is_tanh, is_sigmoid = sites.role == messages.TANH, sites.role == messages.SIGMOID
        if not (is_tanh | is_sigmoid).any():
            return
        level = np.where(is_tanh, output.rms, 2 * np.hypot(output.mean - 0.5, output.spread)) ** 2
        # A confident final probability is the goal, and no fault.
        last_weight = self.layout.weights.order[self.layout.weights.order < np.inf].max(initial=0)
        is_hidden = (is_tanh | is_sigmoid) & (sites.order < last_weight) & sample.gradient.exists
        values = self.recent.fit(len(level)).values
        usual = np.nan_to_num(np.fmin.reduce(values[-3:]), nan=float(self.context.start_step > 0))
        is_sudden = (level > self.settings.sudden_level) & (level - usual > _SUDDEN_RISE)
        is_saturated = is_hidden & ((level > self.settings.level) | is_sudden)
        self.streaks.judge(
            self, sample, is_saturated, _SAMPLES, partial(self._finding, sample, level, usual)
        )
        if sample.is_remembered:
            self.recent.add(level, is_hidden & ~is_saturated)

    def _finding(
        self, sample: LayerSample, level: Array, usual: Array, columns: Array, since: int
    ) -> Finding:
        column = self.layout.sites.first(columns)
        layer = self.layout.sites.layer(column)
        return Finding(
            step=sample.step,
            since=since,
            layer=self.layout.origin(layer),
            summary=f"{quoted(layer)}{and_others(len(columns), 'layer')} saturated at step "
            f"{since}, and passes little gradient.",
            advice="Check the scale of the weights and the inputs before it.",
            measure="mean square output, scaled to 1",
            observed=level[column],
            expected=usual[column] or None,
        )
