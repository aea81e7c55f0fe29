"""Weights that have a gradient and an optimizer, and yet do not move."""

from functools import partial

import numpy as np
from msgspec import field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

# A gradient under this share of the weight's highest may be too small to move it.
_PUSHED_SHARE = 0.01
# How many samples it must stand still. A warm-up may hold a rate at zero for a while.
_SAMPLES, _SAMPLES_AT_START = 3, 6


class StuckParameters(Detector[Settings]):
    """Updates have stopped, and no schedule brought the learning rate down."""

    name = "stuck_parameters"
    plot = Plot("update", "ratio")
    defaults = Settings()
    caused_by = (
        "hasty_schedule",
        "rounded_updates",
        "vanishing_gradients",
        "missing_gradients",
        "dead_units",
        "saturated_units",
        "loss_scale_collapse",
        "update_ratio",
        "poor_initialization",
        "weight_jump",
        "non_finite",
    )
    worsens = True

    moments: Array = empty()
    has_moved: Array = empty()
    highest_gradients: Array = empty()
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        if sample.has_overflowed or not sample.update.exists.any():
            return
        layout, width, gradient = self.layout, len(self.layout.weights), sample.param_grad.l2
        moments, before = sample.param.mean + sample.param.spread, widened(self.moments, width)
        self.moments = moments
        self.has_moved = widened(self.has_moved, width, 0) + (abs(moments - before) > 0)
        self.highest_gradients = np.fmax(widened(self.highest_gradients, width), gradient)
        rates = self.progress.rates
        faded = [group for group, rate in rates.items() if rate.has_faded or rate.change > 0]
        cut = [group for group, rate in rates.items() if rate.cut_from is not None]
        is_pushed = gradient > _PUSHED_SHARE * self.highest_gradients
        is_pushed &= not self.progress.has_converged
        is_still = (moments == before) & is_pushed & ~np.isin(layout.group, faded)
        is_stuck = (is_still | (np.isin(layout.group, cut) & (gradient > 0))) & layout.is_matrix
        is_stuck &= sample.update.exists & ~sample.is_unoptimized & (layout.group >= 0)
        samples = np.where(self.has_moved > 0, _SAMPLES, _SAMPLES_AT_START)
        self.streaks.judge(self, sample, is_stuck, samples, partial(self._finding, sample))

    def _finding(self, sample: LayerSample, columns: Array, since: int) -> Finding:
        weights = self.layout.weights
        first = weights.first(columns)
        rate = self.progress.rates.get(int(self.layout.group[first]))
        names = [weights.layer(column) for column in columns.tolist()]
        is_all = len(columns) == (self.layout.is_matrix & sample.param_grad.exists).sum()
        cause = ""
        if rate is not None and (rate.cut_from or not rate.value):
            fell = f"fell from {number(rate.cut_from)} to" if rate.cut_from else "is"
            cause = f" The learning rate {fell} {number(rate.value)}."
        what = f"{quoted(*weights.names[first])}{and_others(len(columns), 'weight')}"
        return Finding(
            step=sample.step,
            since=since,
            uncertainty=2 * sample.gap,
            layer=None
            if is_all
            else self.layout.common_layer(names) or self.layout.origin(names[0]),
            summary=f"{'The weights' if is_all else what} stopped moving at step {since}, though "
            f"there are gradients.{cause}",
            advice="Check the learning rate and its schedule, and that the weights' dtype can hold "
            "so small an update.",
            measure="update ratio",
            observed=float(np.nan_to_num(sample.update.ratio[first])),
            expected=1e-3,
        )
