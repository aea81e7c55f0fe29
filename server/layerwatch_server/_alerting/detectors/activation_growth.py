"""Outputs that grow exponentially, or that have slowly become huge."""

import math

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, quoted
from layerwatch_server._alerting.growth import Growth
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# An output that was huge from the start is the initialisation's doing.
_LEAST_GROWTH_IF_LARGE = 30
# A batch under this share of the usual size is too noisy to enter the history.
_LEAST_BATCH_SHARE = 0.5
# Small outputs may grow. Logits go from nothing to about 10 as a model becomes sure.
_LEAST_SIZE, _LEAST_SIZE_IF_LEARNING = 3, 30
# With less log growth than this in the history, the message starts from the run's early size.
_RECENT_LOG_GROWTH = 0.3


class ActivationGrowthSettings(Settings):
    """The settings of `activation_growth`."""

    factor: float = Field(default=3.0, gt=1, description="Of growth over eight samples.")
    size: float = Field(default=1e3, gt=0, description="Or a root mean square that it grows to.")


class ActivationGrowth(Detector[ActivationGrowthSettings]):
    """A layer's output keeps growing exponentially, or has grown huge."""

    name = "activation_growth"
    plot = Plot("output")
    defaults = ActivationGrowthSettings()
    can_lag = worsens = True

    growth: Growth = field(default_factory=Growth)
    early: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if not sample.is_remembered or self.progress.batch_share < _LEAST_BATCH_SHARE:
            return
        sizes, recent = sample.output.rms, self.growth.sizes
        self.growth.add(sample, np.where(sample.output.numel > 1, sizes, np.nan), self.context)
        early = widened(self.early, len(sizes))
        self.early = np.where(early > 0, early, recent.high)
        grows = self.growth.is_alarming(self.settings.factor, self.context)
        grows &= sizes > (_LEAST_SIZE_IF_LEARNING if self.growth.is_learning else _LEAST_SIZE)
        is_huge = (sizes > self.settings.size) & (recent.low > _LEAST_GROWTH_IF_LARGE * self.early)
        # A model that learns to predict large values needs large activations.
        is_huge &= not self.progress.has_learnt
        self.streaks.judge(self, sample, grows | is_huge, 1, self._finding)

    def _finding(self, columns: Array, since: int) -> Finding:
        sites, growth = self.layout.sites, self.growth
        # Layers after the origin may cross the threshold before it does.
        leading = sites.first(columns)
        alike = np.flatnonzero(growth.is_steady(math.exp(growth.total[leading] / 2)))
        column = sites.first(np.append(alike, leading))
        start = growth.sizes.values[0] if growth.total[column] > _RECENT_LOG_GROWTH else self.early
        layer = sites.layer(column)
        return growth.finding(f"The output of {quoted(layer)}", layer, column, start[column])
