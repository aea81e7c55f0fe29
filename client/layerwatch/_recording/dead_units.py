"""The share of a rectifier's units that never fire. Runs on the sender's thread."""

from typing import NamedTuple

import numpy as np

from layerwatch._hooks.layers import Site
from layerwatch._recording.grids import UnitGrid
from layerwatch_proto.parts import Array

# A unit is dead once this many readings in a row were silent. One batch would flatter sparsity.
_SILENT_READINGS = 128
# GELU and its kin never quite reach zero.
_FAINTEST = 1e-4
_MOST_WIDTHS = 10_000


class UnitProbe(NamedTuple):
    site: Site
    grid: UnitGrid
    # Of the row that is to hold the share, and of the values read.
    ticket: int
    pick: int


class DeadUnits:
    def __init__(self) -> None:
        # A module that is called at several widths stands for several layers.
        self._silences: dict[tuple[Site, int], Array] = {}

    def share(self, probe: UnitProbe, values: Array) -> float:
        grid, key = probe.grid, (probe.site, probe.grid.width)
        is_silent = (np.abs(values.reshape(grid.units, -1)) < _FAINTEST).all(axis=1)
        silences = np.where(is_silent, self._silences.get(key, 0) + grid.reads, 0)
        if len(self._silences) == _MOST_WIDTHS:
            self._silences.clear()
        self._silences[key] = silences
        return int(np.count_nonzero(silences >= _SILENT_READINGS)) / grid.units
