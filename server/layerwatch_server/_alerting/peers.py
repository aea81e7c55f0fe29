"""What the ranks of one attempt tell of their steps, and where that is compared."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from layerwatch_proto import signals
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.columns import empty, widened
from layerwatch_server._alerting.finding import Finding
from layerwatch_server._alerting.layout import Layout, Slot
from layerwatch_server._alerting.progress import Progress
from layerwatch_server._alerting.steps import Step

_MOST_STEPS = 512
# Under this share of the first loss, ranks' losses differ many times over by chance.
_CONVERGED_SHARE = 0.05
_PARAM = int(Slot.PARAM)


class SampleDigest(NamedTuple):
    """One rank's sampled step."""

    step: int
    # By the shards that they are of: some series of parameters, and a number for each.
    weights: dict[int, tuple[Array, Array]]
    input_rms: float | None
    loss: float | None


class TimingDigest(NamedTuple):
    """The seconds of one rank's step, and those until its backward pass."""

    step: int
    seconds: float
    lead: float


Digest = SampleDigest | TimingDigest


class Digester(Struct):
    """Makes one rank's digests."""

    # By series: which shard it is and of how many, or NaN if that is not known.
    shard: Array = empty()
    shards: Array = empty()

    def note_origins(self, rows: Array, origins: Array, layout: Layout) -> None:
        for name in ("shard", "shards"):
            known = widened(getattr(self, name), len(layout.slot)).copy()
            known[rows["series"]] = np.where(origins["may_be_split"], np.nan, origins[name])
            setattr(self, name, known)

    def of(self, step: Step, layout: Layout, progress: Progress, ranks: int) -> list[Digest]:
        found: list[Digest] = []
        lead, seconds = step.facts.get(signals.LEAD_SECONDS), step.signal(signals.STEP_SECONDS)
        if lead is not None and seconds is not None:
            found.append(TimingDigest(step.number, seconds.mean, lead))
        if step.sample is not None and not step.sample.is_ruined:
            shards = widened(self.shards, len(layout.slot))
            is_own = step.input_numel and shards[step.input_series] == ranks
            loss = progress.losses.main
            level = loss.level if loss and loss.level > _CONVERGED_SHARE * loss.first else None
            weights = self._weights(step.rows, layout)
            found.append(
                SampleDigest(step.number, weights, step.input_rms if is_own else None, level)
            )
        return found

    def _weights(self, rows: Array, layout: Layout) -> dict[int, tuple[Array, Array]]:
        rows = rows.compress(layout.slot.take(rows["series"]) == _PARAM)
        series = rows["series"].copy()
        values = np.hypot(rows["mean"], rows["spread"]) * np.sqrt(rows["numel"]) + rows["mean"]
        values[rows["nans"] + rows["infs"] > 0] = np.nan
        shard, shards = (
            widened(x, len(layout.slot)).take(series) for x in (self.shard, self.shards)
        )
        shard = np.where(shards == 1, -1, shard)
        own = {int(each): shard == each for each in np.unique(shard[shards >= 1])}
        return {key: (series[is_own], values[is_own]) for key, is_own in own.items()}


@dataclass
class RankComparison:
    """The digests that an attempt's ranks have handed in for one step."""

    # By shard: the first rank to arrive with it, and its series and their numbers.
    firsts: dict[int, tuple[int, Array, Array]] = field(default_factory=dict)
    # By rank: the one that it differs from, and in which series. Then all series that two had.
    differing: dict[int, tuple[int, Array]] = field(default_factory=dict)
    compared: set[int] = field(default_factory=set)
    inputs: dict[int, float] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    arrived: set[int] = field(default_factory=set)


class Peers:
    """The comparisons under way among an attempt's ranks, shared by their detectors.

    It is not stored. After a restart, ranks are compared from their next samples on.
    """

    def __init__(self) -> None:
        self._comparisons: dict[int, RankComparison] = {}
        # For each kind of difference: the findings of consecutive comparisons that show it.
        self.streaks: dict[str, list[Finding]] = {}
        # The series that differed when they were last compared.
        self.drifted: set[int] = set()
        # By series: the last step at which it was compared and agreed.
        self.agreed_at: dict[int, int] = {}
        self.last_input: float | None = None
        # By rank: how long its steps have lately taken to reach their backward pass.
        self.leads: dict[int, float] = {}

    def add(self, step: int, rank: int) -> RankComparison:
        if step not in self._comparisons:
            if len(self._comparisons) >= _MOST_STEPS:
                del self._comparisons[min(self._comparisons)]
            self._comparisons[step] = RankComparison()
        self._comparisons[step].arrived.add(rank)
        return self._comparisons[step]

    def finish(self, step: int) -> None:
        del self._comparisons[step]
