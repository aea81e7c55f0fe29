"""What the transport is given to send."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from layerwatch_proto.messages import (
    CheckNote,
    Cost,
    Detail,
    Gap,
    LayerInfo,
    OddCall,
    Series,
    Skip,
    TrackerName,
    Welcome,
)
from layerwatch_proto.parts import Parts


@dataclass(frozen=True)
class Draft:
    """The contents of a run's next batches, before they are cut to size and numbered."""

    parts: Parts
    cost: Cost
    # How far the source has been read. A flush waits for a mark to be stored.
    mark: int = 0
    # The step to which the run went back, if this begins a new attempt.
    restart_at: int | None = None
    first_taken: int | None = None
    layers: list[LayerInfo] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    calls: list[OddCall] = field(default_factory=list)
    details: list[Detail] = field(default_factory=list)
    checks: list[CheckNote] = field(default_factory=list)
    links: dict[TrackerName, str] = field(default_factory=dict)


class Source(Protocol):
    """Where a run's sender gets its drafts."""

    @property
    def series(self) -> Sequence[Series]:
        """All series so far. A part's `series` is a position here."""

    @property
    def has_news(self) -> bool: ...

    @property
    def is_urgent(self) -> bool:
        """Whether it should be read before its usual time."""

    def build(self, is_flush: bool) -> Draft: ...

    def use_baselines(self, welcome: Welcome) -> None: ...

    def accept(self) -> None:
        """A user has accepted the inputs as the new normal."""


class LocalReader(Protocol):
    """Whatever reads a run's drafts in its own process."""

    def add(self, draft: Draft, is_flush: bool) -> None: ...

    def links(self) -> dict[TrackerName, str]:
        """To the runs of the trackers that it passes them on to."""

    def rest(self) -> None:
        """The run has ended, and nothing is waiting."""
