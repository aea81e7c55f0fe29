"""Growth that does not slow down. Healthy weights and activations grow too, ever more slowly."""

import math
from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, number, quoted
from layerwatch_server._alerting.sample import Sample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Recent, Streaks, empty, widened

_LARGE_ACTIVATION = 1e3


class GrowthSettings(Settings):
    weights: float = Field(
        default=1.8, gt=1, description="The factor of growth over eight samples."
    )
    activations: float = Field(default=3.0, gt=1, description="The same, for activations.")


class SteadyGrowth(Detector[GrowthSettings]):
    """Weights or activations keep growing exponentially, or have grown huge."""

    name = "steady_growth"
    defaults = GrowthSettings()
    caused_by = (
        "update_ratio",
        "piling_gradients",
        "input_shift",
        "input_drift",
        "poor_initialization",
        "weight_jump",
    )
    can_lag = worsens = True

    weights: Recent = field(default_factory=Recent)
    outputs: Recent = field(default_factory=Recent)
    early_outputs: Array = empty()
    steps: list[int] = []
    losses: list[float] = []
    weight_streaks: Streaks = field(default_factory=Streaks)
    output_streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: Sample, step: Step) -> None:
        if not sample.is_remembered or self.progress.batch_share < 0.5:
            return
        loss = self.progress.losses.main
        self.steps = [*self.steps[-7:], sample.step]
        self.losses = [*self.losses[-7:], loss.level if loss else math.nan]
        weights, outputs = sample.param.rms, sample.output.rms
        self.weights.fit(len(weights)).add(weights, weights > 0)
        self.outputs.fit(len(outputs)).add(outputs, (outputs > 0) & (sample.output.numel > 1))
        early = widened(self.early_outputs, len(outputs))
        self.early_outputs = np.where(early > 0, early, self.outputs.high)
        # A model that is leaving a plateau, or warming up, grows in just this way.
        is_learning = self.losses[-1] < self.losses[0] - 0.15 * abs(self.losses[0])
        is_judged = not self.progress.was_disturbed(sample.step, 70)
        is_judged &= (
            sample.step - self.context.start_step >= 100 or self.losses[-1] > self.losses[0]
        )

        settings = self.settings
        patience = 3.0 if is_learning else 1.0
        grows = _grows(self.weights, settings.weights**patience) & is_judged
        describe = partial(self._finding, sample, True)
        self.weight_streaks.judge(self, sample, grows & (weights > 0.02), 1, describe, "weights ")
        grows = _grows(self.outputs, settings.activations**patience) & is_judged & (outputs > 1)
        grows |= (outputs > _LARGE_ACTIVATION) & (self.outputs.low > 30 * self.early_outputs)
        self.output_streaks.judge(self, sample, grows, 1, partial(self._finding, sample, False))

    def _finding(self, sample: Sample, of_weights: bool, columns: Array, since: int) -> Finding:
        names = self.layout.weights if of_weights else self.layout.sites
        values = (self.weights if of_weights else self.outputs).values
        growth = np.log(values[-1] / values[0])
        if of_weights:
            column = int(columns[growth[columns].argmax()])
            what = quoted(*names.names[column])
            alike = np.flatnonzero(growth > 0.6 * growth[column]).tolist()
            layer = self.layout.common_layer([names.layer(each) for each in alike])
        else:
            # Layers after the origin may cross the threshold before it does.
            leading = names.first(columns)
            alike = np.flatnonzero(_grows(self.outputs, math.exp(growth[leading] / 2))).tolist()
            column = names.first(np.array([leading, *alike]))
            what, layer = f"The output of {quoted(names.layer(column))}", names.layer(column)
        start = values[0, column] if growth[column] > 0.3 else self.early_outputs[column]
        return Finding(
            step=sample.step,
            since=self.steps[0],
            layer=layer or None,
            summary=f"{what} keeps growing, from a size of {number(start)} to "
            f"{number(values[-1, column])} by step {sample.step}.",
            advice="Check the sign of the weight decay, the learning rate and the normalisation.",
            measure="root mean square",
            observed=values[-1, column],
            expected=start,
        )


def _grows(recent: Recent, factor: float) -> Array:
    """Over all of the history, without one leap, and about as fast at its end as at its start."""
    gains = np.diff(np.log(recent.values), axis=0)
    total, half = gains.sum(axis=0), len(gains) // 2
    is_steady = ((gains > 0).sum(axis=0) >= len(gains) - 1) & (gains.max(axis=0) < 0.45 * total)
    keeps_pace = gains[-half:].sum(axis=0) > 0.85 * gains[:half].sum(axis=0)
    found: Array = (total > math.log(factor)) & is_steady & keeps_pace
    return found
