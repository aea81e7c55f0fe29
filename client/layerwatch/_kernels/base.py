"""What every kernel does, and the rows in which it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels.transfer import to_device
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import COUNTS, MOMENTS, PART, Array

# A row is these fields as float64, which holds counts exactly up to 2^53.
FIELDS = (*COUNTS, *MOMENTS)
ROW_BYTES = 8 * len(FIELDS)
SAMPLE_SIZE = 2048
# A vector: on the device, or an array from a kernel that has none.
Values = Tensor | Array
# Without storage, a tensor's address is just its offset in bytes.
LARGEST_OFFSET = 1 << 44
_MOST_INDICES = 512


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
    """Offsets into a tensor's memory, in elements."""

    def __init__(self, offsets: Array) -> None:
        self.offsets = np.ascontiguousarray(offsets, np.int64)
        self.span = int(offsets.max()) + 1


class Kernel(ABC):
    """Reduces tensors of one device, on one stream, without waiting for the results.

    Except to `try_scan`, callers pass only tensors that it `fits`. `pieces` cuts others to fit.
    """

    name: ClassVar[str]
    dtypes: frozenset[torch.dtype]
    largest: ClassVar[int] = 1 << 62

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Whether its results come later, and only by a download.
        self.is_deferred = device.type != "cpu"
        # Whether the latest tensor held a NaN or an infinity. False where that would mean waiting.
        self.found_nonfinite = False
        self._indices: dict[Positions, Tensor] = {}

    def fits(self, tensor: Tensor) -> bool:
        """Whether it can read this tensor of a plain type as it is."""
        return (
            tensor.dtype in self.dtypes
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and 0 < tensor.numel() <= self.largest
            and (tensor.is_contiguous() or is_dense(tensor))
            and not tensor.is_neg()
            and has_data(tensor)
        )

    @abstractmethod
    def scan(self, tensor: Tensor) -> int:
        """Reduce a tensor, and return the number of its row among those next collected."""

    def try_scan(self, tensor: Tensor) -> int | None:
        """`scan`, or None if the tensor does not fit."""
        return self.scan(tensor) if self.fits(tensor) else None

    def scan_many(self, tensors: Sequence[Tensor]) -> Sequence[int]:
        return [self.scan(tensor) for tensor in tensors]

    def scan_stretches(self, values: Any, sizes: Sequence[int]) -> Sequence[int]:
        """Reduce consecutive stretches of what `gather` or `change` gave, each to a row."""
        with isolated():
            return self.scan_many(values.split_with_sizes(sizes))

    @abstractmethod
    def gather(self, tensors: Sequence[Tensor]) -> Values:
        """Each tensor's values at its `sample_positions`, end to end, as `sample_dtype`."""

    def sample(self, tensor: Tensor) -> Values:
        """`gather` for one."""
        return self.gather((tensor,))

    def change(self, old: Any, new: Any) -> Values:
        """From one result of `gather` to another. An infinite value that stays so has none."""
        with isolated():
            difference: Tensor = (new - old).masked_fill_(new == old, 0)
        return difference

    def pick(self, tensor: Tensor, positions: Positions) -> Values:
        """The values at these positions, as float32. The tensor may have any strides."""
        index = self._indices.get(positions)
        if index is None:
            if len(self._indices) == _MOST_INDICES:
                self._indices.clear()
            index = self._indices[positions] = to_device(positions.offsets, tensor.device)
        with isolated():
            return tensor.as_strided((positions.span,), (1,)).index_select(0, index).float()

    def row_sizes(self, tensor: Tensor, axis: int, rows: int) -> Values:
        """The root mean square of each of that many equal slices along the axis.

        A slice that holds NaN gives NaN, and one that holds an infinity gives that. So does one
        whose squares overflow, past 1e19 in float32.
        """
        with isolated():
            values = tensor.detach().movedim(axis, 0) if tensor.ndim else tensor.detach()[None]
            slices = values.unflatten(0, (rows, -1))
            wide = torch.float64 if tensor.dtype is torch.float64 else torch.float32
            norms: Tensor = torch.linalg.vector_norm(
                slices, dim=tuple(range(1, slices.ndim)), dtype=wide
            )
            self.found_nonfinite = not (self.is_deferred or norms.isfinite().all())
            return norms.mul_((rows / tensor.numel()) ** 0.5)

    @abstractmethod
    def collect(self) -> Collected:
        """Hand over the rows so far. Numbering starts again."""


def has_data(tensor: Tensor) -> bool:
    """FSDP frees the storage of tensors that keep their shape, and `vmap` wraps tensors in none."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    return address > LARGEST_OFFSET or address > tensor.storage_offset() * tensor.itemsize


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order of dimensions."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride != expected:
                return False
            expected *= size
    return True


def as_parts(rows: Array) -> Array:
    """Rows in the form in which they merge and travel, with no series or step yet."""
    parts = np.zeros(len(rows), PART)
    for name, column in zip(FIELDS, rows.T, strict=True):
        parts[name] = column
    return parts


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
