"""Where the ranks of one attempt leave digests of their samples, to be compared."""

from dataclasses import dataclass, field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.finding import Finding

_MOST_STEPS = 512


@dataclass
class RankComparison:
    """The digests that an attempt's ranks have handed in for one step."""

    # The replicated parameters of the first rank to arrive, and where each other rank's differ.
    rank: int
    weights: Array
    differing: dict[int, Array] = field(default_factory=dict)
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
        self.last_input: float | None = None
        # By rank: how long its steps have lately taken to reach their backward pass.
        self.leads: dict[int, float] = {}

    def add(self, step: int, rank: int, weights: Array) -> RankComparison:
        if step not in self._comparisons and len(self._comparisons) >= _MOST_STEPS:
            del self._comparisons[min(self._comparisons)]
        comparison = self._comparisons.setdefault(step, RankComparison(rank, weights))
        comparison.arrived.add(rank)
        return comparison

    def finish(self, step: int) -> None:
        del self._comparisons[step]
