"""Gives each series its number."""

from layerwatch._base.notices import Notices
from layerwatch._base.text import as_name
from layerwatch._kernels.layouts import PLAIN_TYPES
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.placement import Placement, Placements
from layerwatch._sharding.slices import Slice
from layerwatch._torch.tensors import is_distributed
from layerwatch_proto import limits
from layerwatch_proto.messages import Kind, Phase, Series

_NEVER_SHARDED = (*PLAIN_TYPES, float)


class SeriesRegistry:
    """A run's series in the order of their first use. Hold the buffers' lock to add one."""

    def __init__(self, placements: Placements, notices: Notices) -> None:
        # Only ever appended to, so the sender reads it without the lock.
        self.series: list[Series] = []
        self._placements = placements
        self._notices = notices
        self._numbers: dict[tuple[object, ...], int] = {}

    def number(self, layer: str, kind: Kind, name: str, phase: Phase, value: object) -> int:
        """A distributed value's series also depends on its shard. Raises `UnmeasurableError`."""
        placement: Placement | None = None
        if type(value) not in _NEVER_SHARDED:
            if isinstance(value, Slice):
                placement = Placement(value.shard, value.shards, value.may_differ)
            elif is_distributed(value):
                placement = self._placements.of_distributed(kind, value)
        key = (layer, kind, name, phase, placement)
        if (number := self._numbers.get(key)) is None:
            if len(self.series) >= limits.SERIES_PER_RUN:
                said = f"the run has {len(self.series)} series, which is the limit, and skips new "
                self._notices.warn("series", f"{said}ones, first the {kind} {name[:100]!r}")
                raise UnmeasurableError("too many series in one run")
            placement = placement or self._placements.of_plain(kind)
            number = self._numbers[key] = len(self.series)
            self.series.append(Series(phase, as_name(layer), kind, as_name(name), *placement))
        return number
