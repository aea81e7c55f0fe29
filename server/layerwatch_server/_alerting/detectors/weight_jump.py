"""Weights that change between two samples by far more than the optimizer accounts for."""

from functools import partial

import numpy as np
from msgspec import field
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import RecentValues, empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, number, quoted
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.streaks import Streaks

_FAINTEST = 1e-3
_FEWEST_SAMPLES = 3
# Recent changes are projected over at least this many steps, since single steps vary widely.
_FEWEST_STEPS = 10
# The steps between two samples may each have had an update this many times the one that was seen.
_UPDATE_FACTOR = 2
# A weight that was frozen at zero and begins to train changes by less than this many `_FAINTEST`.
_FROM_ZERO_FACTOR = 100
# A matrix is reset if its spread had grown by this factor, and only that share of the gain is left.
_GROWN_FACTOR, _LEFT_SHARE = 1.15, 0.4


class WeightJumpSettings(Settings):
    """The settings of `weight_jump`."""

    share: float = Field(
        default=0.25, gt=0, description="The least change, against the weight's size."
    )
    factor: float = Field(
        default=10.0, gt=1, description="And against its recent changes and updates."
    )


class WeightJump(Detector[WeightJumpSettings]):
    """Something other than the optimizer has rescaled, shifted or replaced a parameter."""

    name = "weight_jump"
    plot = Plot("param")
    defaults = WeightJumpSettings()
    caused_by = (
        "update_ratio",
        "loss_divergence",
        "weight_growth",
        "activation_growth",
        "piling_gradients",
        "input_shift",
        "odd_input",
        "poor_initialization",
    )

    means: Array = empty()
    spreads: Array = empty()
    seen_at: Array = empty()
    first_spreads: Array = empty()
    # How fast each has changed of late, for each step, and how many samples it has had.
    paces: RecentValues = field(default_factory=RecentValues)
    streaks: Streaks = field(default_factory=Streaks)

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        param, width = sample.param, len(sample.param.rms)
        means, spreads = widened(self.means, width), widened(self.spreads, width)
        change, before = (
            np.hypot(param.mean - means, param.spread - spreads),
            np.hypot(means, spreads),
        )
        # A weight may miss samples, as when pruning renames it for a while.
        seen_at = widened(self.seen_at, width)
        paces, gap = (
            self.paces.fit(width).values,
            np.fmax(sample.step - seen_at, max(sample.gap, 1)),
        )
        is_known = (paces >= 0).sum(axis=0) >= _FEWEST_SAMPLES
        explained = np.fmax(
            self.settings.factor * np.fmax.reduce(paces) * np.fmax(gap, _FEWEST_STEPS),
            _UPDATE_FACTOR * sample.update.rms * gap,
        )
        has_jumped = (
            is_known
            & (change > np.fmax(explained, self.settings.share * before))
            & (change > _FAINTEST)
        )
        has_jumped &= (before > 0) | (change > _FROM_ZERO_FACTOR * _FAINTEST)
        is_reset = self._is_reset(param.spread, spreads)
        has_jumped = (has_jumped | is_reset) & ~self._is_synced(sample)
        describe = partial(self._finding, sample, before, change, is_reset)
        self.streaks.judge(self, sample, has_jumped, 1, describe)
        if sample.is_remembered:
            self.paces.add(change / gap, (change >= 0) & ~has_jumped)
        self.means = np.where(param.exists, param.mean, means)
        self.spreads = np.where(param.exists, param.spread, spreads)
        self.seen_at = np.where(param.exists, sample.step, seen_at)

    def _is_synced(self, sample: LayerSample) -> Array:
        """A target network, or an average, is set to the weights of which it is a copy."""
        param, original = sample.param, self.layout.original
        distance = np.hypot(
            param.mean - param.mean[original], param.spread - param.spread[original]
        )
        found: Array = (original >= 0) & (distance < self.settings.share * param.rms[original])
        return found

    def _is_reset(self, spreads: Array, earlier: Array) -> Array:
        """A matrix has grown in training, and has now lost most of that at once."""
        first = widened(self.first_spreads, len(spreads))
        self.first_spreads = first = np.where(np.isnan(first), spreads, first)
        has_grown = self.layout.is_matrix & (earlier > _GROWN_FACTOR * first) & (first > 0)
        is_back = np.abs(spreads - first) < _LEFT_SHARE * (earlier - first)
        found: Array = has_grown & is_back
        return found

    def _finding(
        self,
        sample: LayerSample,
        before: Array,
        change: Array,
        is_reset: Array,
        columns: Array,
        since: int,
    ) -> Finding:
        weights, after = self.layout.weights, sample.param.rms
        excess = change[columns] / np.maximum(before[columns], 0.01)
        worst = int(columns[excess.argmax()])
        # The others may have been dragged along by the gradients that it caused.
        main = columns[excess > excess.max() / 3]
        return Finding(
            step=sample.step,
            since=since,
            layer=self.layout.common_layer([weights.layer(each) for each in main.tolist()]),
            summary=f"{quoted(*weights.names[worst])}{and_others(len(columns), 'parameter')} "
            f"jumped between steps {since - sample.gap} and {since}, from a size of "
            f"{number(before[worst])} to {number(after[worst])}."
            + (
                " That is where it began, so it seems to be initialised again."
                * bool(is_reset[worst])
            ),
            advice="Check for code that loads, resets or rescales weights, and for a huge update.",
            measure="root mean square",
            observed=after[worst],
            expected=before[worst],
        )
