"""Reads a few elements of a tensor, for its sketch or its dead units. Hold the journal's lock."""

from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._hooks.observer import Moment
from layerwatch._recording import layouts
from layerwatch._recording.dead_units import UnitProbe
from layerwatch._recording.features import Probe
from layerwatch._recording.grids import cell_grid, unit_grid
from layerwatch._recording.ledger import Ledger
from layerwatch_proto import limits
from layerwatch_proto.messages import DEAD_UNITS

# However densely layers are sampled, dead units are counted no more often.
_UNITS_EVERY = 10


class Prober:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._journal = ledger.journal
        self._meter = ledger.journal.meter
        self._sketched: set[tuple[Site, str]] = set()
        self._series: dict[tuple[Site, str, str], int] = {}
        self._counted_at: dict[Site, int] = {}

    def probe(
        self, site: Site, name: str, tensor: Tensor, moment: Moment, tickets: list[int]
    ) -> None:
        """`tickets` are those of the tensor's statistics."""
        if not layouts.is_plain(tensor) or tensor.numel() < 2 or tensor.ndim > limits.DIMENSIONS:
            return
        if not site.layer.is_root:
            if site.kind == "output" and tensor.ndim > 1 and not moment.is_validation:
                self._count_units(site, tensor, moment)
        # In training, outputs and the inputs that another model computes change as they learn.
        elif moment.request is not None or (site.kind == "input" and tensor.grad_fn is None):
            self._sketch(site, name, tensor, moment, tickets)

    def are_units_due(self, site: Site, moment: Moment) -> bool:
        last = self._counted_at.get(site)
        return last is None or not 0 < moment.step - last < _UNITS_EVERY

    def _sketch(
        self, site: Site, name: str, tensor: Tensor, moment: Moment, tickets: list[int]
    ) -> None:
        series = self._series.get((site, name, moment.phase))
        if series is None:
            if (
                len(self._sketched) == limits.SKETCHED_TENSORS
                and (site, name) not in self._sketched
            ):
                return
            self._sketched.add((site, name))
            series = self._ledger.series(site.layer, site.kind, name, tensor, moment)
            self._series[site, name, moment.phase] = series
        grid = cell_grid(tuple(tensor.shape), tensor.stride())
        if (pick := self._meter.pick(tensor, grid)) is not None:
            self._journal.page.probes.append(
                Probe(series, moment, tensor.dtype, grid, tickets, pick)
            )

    def _count_units(self, site: Site, tensor: Tensor, moment: Moment) -> None:
        if not self.are_units_due(site, moment):
            return
        self._counted_at[site] = moment.step
        grid = unit_grid(tuple(tensor.shape), tensor.stride())
        if (pick := self._meter.pick(tensor, grid)) is not None:
            # The sender fills in the value.
            for ticket in self._ledger.record(site.layer, "state", DEAD_UNITS, 0.0, moment):
                self._journal.page.unit_probes.append(UnitProbe(site, grid, ticket, pick))
