"""Where the ranks of one attempt leave digests of their samples, to be compared."""

from dataclasses import dataclass, field

from layerwatch_proto.parts import Array
from layerwatch_server._alerting.finding import Finding

_MOST_STEPS = 512


@dataclass
class Meeting:
    """One step's digests."""

    # The replicated parameters of the first rank to arrive, and where each other rank's differ.
    rank: int
    weights: Array
    differing: dict[int, Array] = field(default_factory=dict)
    inputs: dict[int, float] = field(default_factory=dict)
    losses: dict[int, float] = field(default_factory=dict)
    arrived: set[int] = field(default_factory=set)


class Peers:
    """It is not stored. After a restart, ranks are compared from their next samples on."""

    def __init__(self) -> None:
        self._meetings: dict[int, Meeting] = {}
        # For each kind of difference: the findings of the latest meetings running that showed it.
        self.streaks: dict[str, list[Finding]] = {}
        self.last_input: float | None = None

    def meet(self, step: int, rank: int, weights: Array) -> Meeting:
        if step not in self._meetings and len(self._meetings) >= _MOST_STEPS:
            del self._meetings[min(self._meetings)]
        meeting = self._meetings.setdefault(step, Meeting(rank, weights))
        meeting.arrived.add(rank)
        return meeting

    def adjourn(self, step: int) -> None:
        del self._meetings[step]
