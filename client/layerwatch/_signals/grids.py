"""Which elements of a tensor a probe reads. They depend only on its shape."""

import math
from functools import lru_cache

import numpy as np

from layerwatch._kernels.base import Positions
from layerwatch_proto.limits import DIMENSIONS
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import CELLS

UNITS = 64
_READS_PER_UNIT = 64
_MOST_PER_CELL, _MOST_PER_CELL_AND_ITEM = 64, 16
# Every third element that is read has its neighbour read too.
NEIGHBOUR_EVERY = 3
# A dimension this small is taken for channels, each of which gets cells of its own.
_MOST_CHANNELS = 4
_JITTER = np.random.RandomState(0).random_sample((DIMENSIONS + 1, UNITS, _MOST_PER_CELL))


class CellGrid(Positions):
    """The elements that a sketch reads: as many from each of an item's cells, across the batch.

    The offsets are those of the cells in turn, and then of the neighbours along the last axis.
    """

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.shape = shape = tuple(shape)
        sizes = shape[1:] or (1,)
        wanted = -(-math.prod(shape) // CELLS)
        self.per_cell = reads = min(wanted, _MOST_PER_CELL, _MOST_PER_CELL_AND_ITEM * shape[0])
        bins = _bins(sizes)
        places = np.unravel_index(np.arange(CELLS) % math.prod(bins), bins)
        # Each cell reads from all over the batch.
        index = [_scaled((np.arange(reads) + _JITTER[0, :CELLS, :1]) / reads, shape[0])]
        for axis, (place, count, size) in enumerate(zip(places, bins, sizes, strict=True), 1):
            index.append(_scaled((place[:, None] + _JITTER[axis, :CELLS, :reads]) / count, size))
        offsets = sum(each * stride for each, stride in zip(index, strides, strict=False))
        along = index[len(shape) - 1]
        direction = np.where(along + 1 < shape[-1], 1, -1) * (shape[-1] > 1)
        neighbours = np.ravel(offsets + direction * strides[-1])[::NEIGHBOUR_EVERY]
        super().__init__(np.concatenate([np.ravel(offsets), neighbours]))


class UnitGrid(Positions):
    """Some of a layer's units, each at many places. A unit is a channel, or else a feature."""

    def __init__(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        axis = 1 if len(shape) > 3 else len(shape) - 1
        self.width = shape[axis]
        self.units = min(self.width, UNITS)
        others = [each for each in range(len(shape)) if each != axis]
        places = math.prod(shape) // self.width
        self.reads = min(places, _READS_PER_UNIT)
        jitter = _JITTER[0, : self.units, : self.reads]
        chosen = _scaled((np.arange(self.reads) + jitter) / self.reads, places)
        index = np.unravel_index(chosen, [shape[each] for each in others])
        units = np.arange(self.units)[:, None] * self.width // self.units
        offsets = sum(each * strides[other] for each, other in zip(index, others, strict=True))
        super().__init__(np.ravel(offsets + units * strides[axis]))


cell_grid = lru_cache(maxsize=512)(CellGrid)
unit_grid = lru_cache(maxsize=256)(UnitGrid)


def _scaled(fractions: Array, size: int) -> Array:
    index: Array = np.minimum((fractions * size).astype(np.int64), size - 1)
    return index


def _bins(sizes: tuple[int, ...]) -> list[int]:
    bins, left = [1] * len(sizes), CELLS
    for done, axis in enumerate(
        sorted(range(len(sizes)), key=lambda axis: sizes[axis] > _MOST_CHANNELS)
    ):
        is_channels = sizes[axis] <= _MOST_CHANNELS
        fair = left if is_channels else int(left ** (1 / (len(sizes) - done)) + 1e-9)
        bins[axis] = min(sizes[axis], fair)
        left //= bins[axis]
    return bins
