"""What the transport is given to send."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from layerwatch_proto.messages import (
    Baseline,
    CheckNote,
    Cost,
    Gap,
    LayerInfo,
    OddCall,
    Series,
    Sketch,
    Skip,
)
from layerwatch_proto.parts import Parts

# Taking many steps at once keeps the harvesting thread's share of the GIL small.
HARVEST_SECONDS = 1.0
# While a flush waits for results from a device.
POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Harvest:
    # How far the source has been read. A flush waits for a mark to be stored.
    mark: int
    parts: Parts
    layers: list[LayerInfo]
    gaps: list[Gap]
    skips: list[Skip]
    calls: list[OddCall]
    sketches: list[Sketch]
    checks: list[CheckNote]
    cost: Cost


class Source(Protocol):
    @property
    def series(self) -> Sequence[Series]:
        """All series so far. A part's `series` is a position here."""

    def harvest(self, is_flush: bool) -> Harvest: ...

    def use_baselines(self, baselines: Sequence[Baseline]) -> None: ...
