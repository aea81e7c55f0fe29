"""Compares the ranks of a distributed run with each other."""

import math
from functools import partial
from statistics import median

import numpy as np
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted, times
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.layout import Slot
from layerwatch_server._alerting.peers import RankComparison
from layerwatch_server._alerting.steps import Step

_COMPARISONS = 4
_COMPARISONS_TO_CLEAR = 3
# Replicas' digests may differ by this share through rounding alone.
_TOLERANCE = 1e-6
# Under this share of the first loss, ranks' losses differ many times over by chance.
_CONVERGED_SHARE = 0.05
_SAME_DATA = "same data"


class RankSettings(Settings):
    """The settings of `rank_difference`."""

    factor: float = Field(
        default=3.0, gt=1, description="How many times an input or a loss must differ."
    )


class RankDifference(Detector[RankSettings]):
    """Replicas' weights differ, one rank's data or loss stand out, or all get the same data."""

    name = "rank_difference"
    plot = Plot("param")
    defaults = RankSettings()
    caused_by = ("input_shift", "odd_input", "repeated_input", "input_form")
    worsens = True

    # By series: into how many shards it is split, or NaN if that is not known.
    shards: Array = empty()
    agreements: dict[str, int] = {}

    @classmethod
    def can_harm(cls, key: str) -> bool:
        """Equal batches only waste the other ranks."""
        return key != _SAME_DATA

    def on_rows(self, rows: Array, origins: Array) -> None:
        if self.context.world_size > 1:
            self.shards = widened(self.shards, len(self.layout.slot)).copy()
            self.shards[rows["series"]] = np.where(
                origins["may_be_split"], np.nan, origins["shards"]
            )

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        context, layout = self.context, self.layout
        if context.world_size == 1:
            return
        shards = widened(self.shards, len(layout.slot))
        weights = np.full(len(layout.weights), np.nan)
        replicated = layout.column[(layout.slot == Slot.PARAM) & (shards == 1)]
        weights[replicated] = sample.param.l2[replicated] + sample.param.mean[replicated]
        comparison = context.peers.add(sample.step, context.rank, weights)
        width = min(len(weights), len(comparison.weights))
        ours, theirs = weights[:width], comparison.weights[:width]
        if len(differing := np.flatnonzero(abs(ours - theirs) > _TOLERANCE * abs(theirs))):
            comparison.differing[context.rank] = differing
        if step.input_numel and shards[step.input_series] == context.world_size:
            comparison.inputs[context.rank] = step.input_rms
        loss = self.progress.losses.main
        if loss is not None and loss.level > _CONVERGED_SHARE * loss.first:
            comparison.losses[context.rank] = loss.level
        if len(comparison.arrived) == context.world_size:
            context.peers.finish(sample.step)
            self._conclude(comparison, sample.step)
        self._follow(sample.step)

    def _conclude(self, comparison: RankComparison, step: int) -> None:
        verdicts = {
            "weights": self._of_weights(comparison, step),
            "input": self._of_outlier(comparison.inputs, "input's size", "", step),
            "loss": self._of_outlier(comparison.losses, "loss", None, step),
            _SAME_DATA: self._of_same_data(comparison, step),
        }
        for key, finding in verdicts.items():
            streak = self.context.peers.streaks.get(key, [])
            self.context.peers.streaks[key] = [*streak, finding][:_COMPARISONS] if finding else []

    def _follow(self, step: int) -> None:
        """Whichever rank arrives last draws the conclusions, and all take them up."""
        for key, streak in self.context.peers.streaks.items():
            self.agreements[key] = 0 if streak else self.agreements.get(key, 0) + 1
            if len(streak) == _COMPARISONS and key not in self.findings:
                self.report(replace(streak[0], step=streak[-1].step), key)
            elif self.agreements[key] >= _COMPARISONS_TO_CLEAR:
                self.clear(step, key)

    def _of_weights(self, comparison: RankComparison, step: int) -> Finding | None:
        if not comparison.differing:
            return None
        odd, others = sorted(comparison.differing), len(comparison.arrived) - 1
        columns = comparison.differing[odd[0]]
        names = [self.layout.weights.layer(column) for column in columns.tolist()]
        if len(odd) == others > 1 and all(
            map(partial(np.array_equal, columns), comparison.differing.values())
        ):
            who = f"of rank {comparison.rank} have differed from those of the others"
        else:
            who = "of ranks {} and {} have differed".format(*sorted([comparison.rank, odd[0]]))
        first = self.layout.weights.names[self.layout.weights.first(columns)]
        return Finding(
            step=step,
            since=step,
            layer=self.layout.common_layer(names),
            summary=f"The weights {who} since step {step}, in {quoted(*first)}"
            f"{and_others(len(columns), 'parameter')}.",
            advice="Check that the model is called through its DDP wrapper, outside `no_sync`, "
            "and that all ranks clip, skip and step alike.",
        )

    def _of_outlier(
        self, values: dict[int, float], what: str, layer: str | None, step: int
    ) -> Finding | None:
        if len(values) < self.context.world_size or min(values.values()) <= 0:
            return None
        # Of two ranks, the second is taken for the odd one.
        usual = median(values.values()) if len(values) > 2 else values[min(values)]
        rank = max(values, key=lambda each: abs(math.log(values[each] / usual)))
        if 1 / self.settings.factor < values[rank] / usual < self.settings.factor:
            return None
        return Finding(
            step=step,
            since=step,
            layer=layer,
            summary=f"The {what} on rank {rank} has been {times(values[rank] / usual)} than on the "
            f"other ranks since step {step}.",
            advice="Check that rank's shard of the data, and its device.",
            measure=what,
            observed=values[rank],
            expected=usual,
        )

    def _of_same_data(self, comparison: RankComparison, step: int) -> Finding | None:
        peers, sizes = self.context.peers, set(comparison.inputs.values())
        if len(comparison.inputs) < self.context.world_size or len(sizes) > 1:
            return None
        # An input such as a mask or a position is the same everywhere, and at every step.
        (size,), last = sizes, peers.last_input
        peers.last_input = size
        if size == last:
            return None
        return Finding(
            step=step,
            since=step,
            layer="",
            summary=f"All ranks have had the same batches since step {step}.",
            advice="Give each rank its own data, as with a `DistributedSampler`.",
        )
