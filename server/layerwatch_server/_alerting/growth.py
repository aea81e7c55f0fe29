"""Growth that does not slow down. Healthy weights and activations grow too, ever more slowly."""

import math

import numpy as np
from msgspec import Struct, field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues
from layerwatch_server._alerting.detector import Context
from layerwatch_server._alerting.finding import Finding, number
from layerwatch_server._alerting.layer_sample import LayerSample

_SETTLING_STEPS = 100
# While the loss falls fast, the factor of growth must be raised to this power.
_PATIENCE_IF_LEARNING = 3
# A loss that has fallen by this share over the history is falling fast.
_LEARNING_SHARE = 0.15
# For this many steps after a warm-up or unfreezing, sound sizes grow exponentially too.
_DISTURBED_STEPS = 70
# If one sample has this share of the log growth, it is a jump, which other detectors report.
_LEAP_SHARE = 0.45
# Sound growth slows down, so the second half must keep this share of the first half's pace.
_PACE_SHARE = 0.85


class Growth(Struct):
    """Each column's recent sizes beside the loss, from which exponential growth shows."""

    sizes: RecentValues = field(default_factory=RecentValues)
    steps: list[int] = []
    losses: list[float] = []

    @property
    def total(self) -> Array:
        """The logarithm of each column's growth over the history."""
        found: Array = np.log(self.sizes.last / self.sizes.values[0])
        return found

    @property
    def is_learning(self) -> bool:
        return self.losses[-1] < self.losses[0] - _LEARNING_SHARE * abs(self.losses[0])

    def add(self, sample: LayerSample, sizes: Array, context: Context) -> None:
        loss = context.progress.losses.main
        self.steps = [*self.steps[-7:], sample.step]
        self.losses = [*self.losses[-7:], loss.level if loss else math.nan]
        self.sizes.fit(len(sizes)).add(sizes, sizes > 0)

    def is_alarming(self, factor: float, context: Context) -> Array:
        """A model that is leaving a plateau, or warming up, grows in just this way."""
        step, first, last = self.steps[-1], self.losses[0], self.losses[-1]
        has_settled = step - context.start_step >= _SETTLING_STEPS or last > first
        is_judged = has_settled and not context.progress.was_disturbed(step, _DISTURBED_STEPS)
        power = _PATIENCE_IF_LEARNING if self.is_learning else 1
        return self.is_steady(factor**power) & is_judged

    def is_steady(self, factor: float) -> Array:
        """Over all of the history, without one leap, and about as fast at its end as at first."""
        has_grown: Array = self.sizes.last > 0.999 * factor * self.sizes.values[0]
        if not has_grown.any():
            return has_grown
        gains = np.diff(np.log(self.sizes.values), axis=0)
        total, half = gains.sum(axis=0), len(gains) // 2
        is_even = (gains > 0).sum(axis=0) >= len(gains) - 1
        is_even &= gains.max(axis=0) < _LEAP_SHARE * total
        keeps_pace = gains[-half:].sum(axis=0) > _PACE_SHARE * gains[:half].sum(axis=0)
        found: Array = (total > math.log(factor)) & is_even & keeps_pace
        return found

    def finding(self, what: str, layer: str | None, column: int, start: float) -> Finding:
        sizes = self.sizes.values[:, column]
        gains = np.diff(np.log(sizes))
        # The history may begin before the growth does.
        onset = int(np.argmax(gains > gains.mean() / 2))
        return Finding(
            step=self.steps[-1],
            since=self.steps[onset + 1],
            uncertainty=self.steps[onset + 1] - self.steps[onset] - 1,
            layer=layer or None,
            summary=f"{what} keeps growing, from a size of {number(start)} to {number(sizes[-1])} "
            f"by step {self.steps[-1]}.",
            advice="Check the signs of the loss and the weight decay, the rate and the norms.",
            measure="root mean square",
            observed=sizes[-1],
            expected=start,
        )
