"""Compares the ranks of a distributed run with each other."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from msgspec.structs import replace
from pydantic import Field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.detector import Detector, Settings
from layerwatch_server._alerting.finding import Finding, Plot, and_others, quoted, times
from layerwatch_server._alerting.peers import Digest, RankComparison, SampleDigest

_COMPARISONS = 4
_COMPARISONS_TO_CLEAR = 3
# Replicas' digests may differ by this share through rounding alone.
_TOLERANCE = 1e-6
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

    agreements: dict[str, int] = {}

    @classmethod
    def can_harm(cls, key: str) -> bool:
        """Equal batches only waste the other ranks."""
        return key != _SAME_DATA

    def on_digest(self, digest: Digest) -> None:
        if not isinstance(digest, SampleDigest):
            return
        context, rank = self.context, self.context.rank
        comparison = context.peers.add(digest.step, rank)
        for shard, (series, values) in digest.weights.items():
            first, *theirs = comparison.firsts.setdefault(shard, (rank, series, values))
            if first != rank:
                _compare(comparison, (rank, first), (series, values), theirs)
        if digest.input_rms is not None:
            comparison.inputs[rank] = digest.input_rms
        if digest.loss is not None:
            comparison.losses[rank] = digest.loss
        if len(comparison.arrived) == context.world_size:
            context.peers.finish(digest.step)
            self._conclude(comparison, digest.step)
        self._follow(digest.step)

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
        peers = self.context.peers
        peers.drifted -= comparison.compared
        differing = {n for _, each in comparison.differing.values() for n in each.tolist()}
        peers.agreed_at.update(dict.fromkeys(comparison.compared - differing, step))
        if not comparison.differing:
            # A replica measures only some of its weights in each sample.
            earlier = peers.streaks.get("weights") if peers.drifted else None
            return replace(earlier[-1], step=step) if earlier else None
        self.layout.refresh()
        odd, others = min(comparison.differing), len(comparison.arrived) - 1
        other, series = comparison.differing[odd]
        peers.drifted.update(series.tolist())
        columns = np.unique(self.layout.column[series])
        names = [self.layout.weights.layer(column) for column in columns.tolist()]
        if len(comparison.differing) == others > 1 and all(
            np.array_equal(series, each) for _, each in comparison.differing.values()
        ):
            who = f"of rank {other} have differed from those of the others"
        else:
            who = "of ranks {} and {} have differed".format(*sorted([other, odd]))
        first = self.layout.weights.names[self.layout.weights.first(columns)]
        agreed = max(peers.agreed_at.get(each, -1) for each in series.tolist())
        return Finding(
            step=step,
            since=step,
            layer=self.layout.common_layer(names),
            summary=f"The weights {who} since step {step}, in {quoted(*first)}"
            f"{and_others(len(columns), 'parameter')}, of {len(comparison.compared)} compared then."
            + f" They were last seen to agree at step {agreed}."
            * (agreed >= 0),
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


def _compare(
    comparison: RankComparison,
    ranks: tuple[int, int],
    ours: Sequence[Array],
    theirs: Sequence[Array],
) -> None:
    series, here, there = np.intersect1d(ours[0], theirs[0], True, return_indices=True)
    differs = abs(ours[1][here] - theirs[1][there]) > _TOLERANCE * abs(theirs[1][there])
    comparison.compared.update(series.tolist())
    if differs.any():
        comparison.differing[ranks[0]] = ranks[1], series[differs]
