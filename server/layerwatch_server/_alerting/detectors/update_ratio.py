"""The size of updates against that of the weights. About 1e-3 is healthy (CS231n)."""

import math
from functools import partial
from statistics import median

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# A weight that starts at zero moves by a large share of itself for this many samples.
_YOUNG_SAMPLES = 4
# How many samples a high ratio, and a low one, must last. A few hard or easy batches do not count.
_HIGH_SAMPLES, _LOW_SAMPLES = 4, 5
# Weights grow so fast under huge updates that the ratio soon looks sound again. So one sample is
# enough if it is the first, and this many times `high`.
_WILD_FACTOR = 10
# Or if the rate has just leapt this many times, and the ratio is within this factor of `high`.
_LEAP_FACTOR, _NEAR_FACTOR = 20, 10
# A learning rate that rose within this many steps is warming up, and low ratios are expected.
_WARM_UP_STEPS = 30
# A layer is named only if its ratio is this many times the median.
_STANDS_OUT_FACTOR = 10


class RatioSettings(Settings):
    """The settings of `update_ratio`."""

    high: float = Field(default=0.1, gt=0, description="A ratio that must not last.")
    low: float = Field(default=1e-6, gt=0, description="One that some weight must exceed.")


class UpdateRatio(Detector[RatioSettings]):
    """Updates are far too large or too small for the weights, as with a wrong learning rate."""

    name = "update_ratio"
    plot = Plot("update", "ratio")
    defaults = RatioSettings()
    caused_by = (
        "piling_gradients",
        "poor_initialization",
        "vanishing_gradients",
        "dead_units",
        "saturated_units",
        "missing_gradients",
        "stuck_parameters",
        "weight_jump",
        "activation_jump",
        "exploding_gradients",
        "input_shift",
        "odd_input",
        "repeated_input",
    )
    worsens = True

    ages: Array = empty()
    # The median ratio over the weights, at the latest samples.
    medians: list[float] = []
    too_high: Streaks = field(default_factory=Streaks)
    too_low: Streaks = field(default_factory=Streaks)
    leaps: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        ratio = sample.update.ratio
        moves = self.layout.is_matrix & (ratio > 0) & (ratio < np.inf)
        if not moves.any():
            return
        self.ages = widened(self.ages, len(ratio), 0) + moves * sample.is_remembered
        is_high = moves & (ratio > self.settings.high) & (self.ages > _YOUNG_SAMPLES)
        self.too_high.judge(
            self, sample, is_high, _HIGH_SAMPLES, partial(self._high, sample, moves), "high "
        )

        typical, rates = float(np.median(ratio[moves])), self.progress.rates.values()
        is_wild = typical > _WILD_FACTOR * self.settings.high and sample.is_first
        has_leapt = any(
            r.leapt_at == sample.step and r.value >= _LEAP_FACTOR * (r.leapt_from or 0)
            for r in rates
        )
        is_leap = (
            has_leapt and typical > self.settings.high / _NEAR_FACTOR and len(self.medians) > 4
        )
        describe = partial(self._leap, sample, typical)
        self.leaps.judge(self, sample, moves & (is_wild or is_leap), 1, describe, "leap ")

        is_explained = self.progress.has_converged or any(
            rate.has_faded or rate.rose_within(_WARM_UP_STEPS, sample.step) for rate in rates
        )
        is_low = ratio[moves].max() < self.settings.low and not is_explained
        describe = partial(self._low, sample)
        self.too_low.judge(self, sample, moves & is_low, _LOW_SAMPLES, describe, "low ")
        if sample.is_remembered:
            self.medians = [*self.medians[-7:], typical]

    def _high(self, sample: LayerSample, moves: Array, columns: Array, since: int) -> Finding:
        weights, ratio = self.layout.weights, sample.update.ratio
        worst = int(columns[ratio[columns].argmax()])
        layer = self.layout.common_layer([weights.layer(each) for each in columns.tolist()])
        stands_out = ratio[worst] > _STANDS_OUT_FACTOR * np.median(ratio[moves])
        return Finding(
            step=sample.step,
            since=since,
            layer=layer if stands_out else None,
            summary=f"Each step has changed {quoted(*weights.names[worst])}"
            f"{and_others(len(columns), 'weight')} by about {ratio[worst]:.0%} since step {since}.",
            advice="Lower the learning rate, or check the weight decay.",
            measure="update ratio",
            observed=ratio[worst],
            expected=1e-3,
        )

    def _leap(self, sample: LayerSample, typical: float, columns: Array, since: int) -> Finding:
        rate = max((each.value for each in self.progress.rates.values()), default=math.nan)
        return Finding(
            step=sample.step,
            since=since,
            summary=f"At step {since}, a learning rate of {number(rate)} changed the typical "
            f"weight by {typical:.0%} in one step.",
            advice="Lower the learning rate, or check its schedule.",
            measure="update ratio",
            observed=typical,
            expected=median(self.medians) if self.medians else 1e-3,
        )

    def _low(self, sample: LayerSample, columns: Array, since: int) -> Finding:
        largest = float(sample.update.ratio[columns].max())
        return Finding(
            step=sample.step,
            since=since,
            summary=f"No weight has changed by more than {number(largest)} of itself in a step "
            f"since step {since}.",
            advice="Check the learning rate, the clipping threshold and the scale of the loss.",
            measure="update ratio",
            observed=largest,
            expected=1e-3,
        )
