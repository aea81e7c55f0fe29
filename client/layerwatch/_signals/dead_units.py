"""The share of a rectifier's units that never fire."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._kernels import layouts
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Reader, Signal
from layerwatch._signals.grids import UnitGrid, unit_grid
from layerwatch._steps.moment import Moment
from layerwatch_proto import limits
from layerwatch_proto.messages import DEAD_UNITS, RECTIFIER
from layerwatch_proto.parts import Array

# However densely layers are sampled, units are read no more often.
_EVERY = 10
# A unit is dead once this many readings in a row were silent. One batch would flatter sparsity.
_SILENT_READINGS = 128
# GELU and its kin never quite reach zero.
_FAINTEST = 1e-4
_MOST_WIDTHS = 10_000


class _Probe(NamedTuple):
    """What was read of one output."""

    site: Site
    grid: UnitGrid
    # The ids of the row that is to hold the share, and of the values read.
    row: int
    pick: int


class DeadUnits(Signal):
    """Reads some of each rectifier's units at many places, and counts those that stay silent."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._read_at: dict[Site, int] = {}
        # A module that is called at several widths stands for several layers.
        self._silences: dict[tuple[Site, int], Array] = {}

    def reader(self, site: Site) -> Reader | None:
        is_wanted = site.kind == "output" and site.layer.role == RECTIFIER
        return partial(self._read, site) if is_wanted and not site.layer.is_root else None

    def derive(self, notes: list[Any], table: RowTable) -> None:
        for probe in notes:
            share = self._share(probe, table.picked(probe.pick))
            table.rows[table.index(probe.row)] = (1, not share, 0, 0, share, 0, *[share] * 3)

    def _read(
        self, site: Site, name: str, tensor: Tensor, series: int, rows: list[int], moment: Moment
    ) -> None:
        last = self._read_at.get(site)
        if moment.is_validation or (last is not None and 0 < moment.index - last < _EVERY):
            return
        if not layouts.is_plain(tensor) or tensor.numel() < 2:
            return
        if not 1 < tensor.ndim <= limits.DIMENSIONS:
            return
        self._read_at[site], buffers = moment.index, self._recorder.buffers
        grid = unit_grid(tensor.shape, tensor.stride())
        if (pick := buffers.reducer.pick(tensor, grid)) is not None:
            # The sender fills in the value.
            for row in self._recorder.write(site.layer.name, "state", DEAD_UNITS, 0.0, moment):
                buffers.open.notes[self].append(_Probe(site, grid, row, pick))

    def _share(self, probe: _Probe, values: Array) -> float:
        grid, key = probe.grid, (probe.site, probe.grid.width)
        is_silent = (np.abs(values.reshape(grid.units, -1)) < _FAINTEST).all(axis=1)
        silences = np.where(is_silent, self._silences.get(key, 0) + grid.reads, 0)
        if len(self._silences) == _MOST_WIDTHS:
            self._silences.clear()
        self._silences[key] = silences
        return int(np.count_nonzero(silences >= _SILENT_READINGS)) / grid.units
