"""What every kernel does, and the rows in which it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.transfer import to_device
from layerwatch_proto.parts import COUNTS, MOMENTS, Array

# A row is these fields as float64, which holds counts exactly up to 2^53.
FIELDS = (*COUNTS, *MOMENTS)
ROW_BYTES = 8 * len(FIELDS)
SAMPLE_SIZE = 2048
# A vector: on the device, or an array from a kernel that has none.
Values = Tensor | Array


class KernelError(Exception):
    """The kernel does not work here, so another must take over."""


class Collected(NamedTuple):
    """Results that may still be on a device, and how their host copies become rows."""

    tensors: Sequence[Tensor]
    to_rows: Callable[..., Array]

    def wait(self) -> Array:
        if not self.tensors:
            return self.to_rows()
        with isolated():
            return self.to_rows(*(each.cpu().numpy() for each in self.tensors))


class Positions:
    """Offsets into a tensor's memory, in elements, and the copy that each kernel has of them."""

    def __init__(self, offsets: Array) -> None:
        self.offsets = np.ascontiguousarray(offsets, np.int64)
        self.span = int(offsets.max()) + 1
        self.copies: dict[Kernel, Tensor] = {}


class Kernel(ABC):
    """Reduces tensors of one device, on one stream, without waiting for the results.

    Callers pass tensors that are dense in memory, in any order of dimensions, not empty, of one
    of `dtypes`, and of at most `largest` elements. `pieces.measurable` cuts others to fit.
    """

    name: ClassVar[str]
    dtypes: frozenset[torch.dtype]
    largest: ClassVar[int] = 1 << 62
    # Since the last collection. If it is False, so is `is_known_nonfinite` for every row.
    may_know_of_nonfinite = False

    @abstractmethod
    def scan(self, tensor: Tensor) -> int:
        """Reduce a tensor, and return the number of its row among those next collected."""

    def scan_if_simple(self, tensor: Tensor) -> int | None:
        """`scan` for a tensor that nobody has checked. It may decline any."""
        return None

    def scan_many(self, tensors: Sequence[Tensor]) -> Sequence[int]:
        return [self.scan(tensor) for tensor in tensors]

    def scan_stretches(self, values: Any, sizes: Sequence[int]) -> Sequence[int]:
        """Reduce consecutive stretches of what `gather` or `change` gave, each to a row."""
        with isolated():
            return self.scan_many(values.split_with_sizes(sizes))

    @abstractmethod
    def gather(self, tensors: Sequence[Tensor]) -> Values:
        """Each tensor's values at its `sample_positions`, end to end, as `sample_dtype`."""

    def change(self, old: Any, new: Any) -> Values:
        """From one result of `gather` to another. An infinite value that stays so has none."""
        with isolated():
            difference: Tensor = (new - old).masked_fill_(new == old, 0)
        return difference

    def pick(self, tensor: Tensor, positions: Positions) -> Values:
        """The values at these positions, as float32. The tensor may have any strides."""
        index = positions.copies.get(self)
        if index is None:
            index = positions.copies[self] = to_device(positions.offsets, tensor.device)
        with isolated():
            return tensor.as_strided((positions.span,), (1,)).index_select(0, index).float()

    @abstractmethod
    def collect(self) -> Collected:
        """Hand over the rows so far. Numbering starts again."""

    def is_known_nonfinite(self, row: int) -> bool:
        """Whether a row counts a NaN or an infinity. False where finding out would mean waiting."""
        return False


def sample_size(tensor: Tensor) -> int:
    return min(tensor.numel(), SAMPLE_SIZE)


def sample_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return torch.float64 if torch.float64 in [each.dtype for each in tensors] else torch.float32


# A sample takes one element from each of SAMPLE_SIZE equal stretches of memory, at an offset
# that is fixed but patternless, so that it cannot line up with a channel.
JITTER = np.random.RandomState(0).randint(0, 1 << 31, SAMPLE_SIZE, dtype=np.int64)


@lru_cache(maxsize=256)
def sample_positions(numel: int) -> Array:
    if numel <= SAMPLE_SIZE:
        return np.arange(numel)
    edges = np.arange(SAMPLE_SIZE + 1) * numel // SAMPLE_SIZE
    positions: Array = edges[:-1] + (JITTER * np.diff(edges) >> 31)
    return positions
