"""Weights that grow exponentially. Those that began at zero grow for long, and that is sound."""

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted
from layerwatch_server._alerting.growth import Growth
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# A bias or a gain under this size is within what sound trainings reach.
_LEAST_VECTOR_SIZE = 2
# Matrices with this share of the fastest one's log growth have the same cause.
_ALIKE_SHARE = 0.6


class WeightGrowthSettings(Settings):
    """The settings of `weight_growth`."""

    factor: float = Field(default=1.8, gt=1, description="Of growth over eight samples.")


class WeightGrowth(Detector[WeightGrowthSettings]):
    """A parameter keeps growing exponentially, beyond the size of a usual initialisation."""

    name = "weight_growth"
    plot = Plot("param")
    defaults = WeightGrowthSettings()
    can_lag = worsens = True

    growth: Growth = field(default_factory=Growth)
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if not sample.is_remembered:
            return
        layout, sizes = self.layout, sample.param.rms
        # A weight that was gone for a while, as under pruning, has no steady course.
        self.growth.sizes.fit(len(sizes)).forget(~sample.param.exists)
        self.growth.add(sample, sizes, self.context)
        is_large = np.where(
            layout.is_matrix, sizes * np.sqrt(layout.fan_in) > 1, sizes > _LEAST_VECTOR_SIZE
        )
        grows = self.growth.is_alarming(self.settings.factor, self.context)
        self.streaks.judge(self, sample, grows & is_large, 1, self._finding)

    def _finding(self, columns: Array, since: int) -> Finding:
        weights, total = self.layout.weights, self.growth.total
        column = int(columns[total[columns].argmax()])
        is_alike = (total > _ALIKE_SHARE * total[column]) & self.layout.is_matrix
        alike = np.flatnonzero(is_alike).tolist()
        layer = self.layout.common_layer([weights.layer(each) for each in (column, *alike)])
        start = self.growth.sizes.values[0, column]
        return self.growth.finding(quoted(*weights.names[column]), layer, column, start)
