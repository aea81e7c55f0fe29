"""The fused CPU kernel."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate, count

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import cpu_loops
from layerwatch._kernels.base import (
    FIELDS,
    JITTER,
    LARGEST_OFFSET,
    ROW_BYTES,
    Collected,
    Kernel,
    Positions,
    Values,
    is_dense,
    sample_dtype,
    sample_positions,
    sample_size,
)
from layerwatch._kernels.cpu_formats import CODES
from layerwatch._torch.devices import parallel_for_address
from layerwatch_proto.parts import Array

# Threads of our own would compete with torch's, which spin between its operators.
_pool = (ctypes.c_void_p * 2)(parallel_for_address(), cpu_loops.scan_share.address)
_POOL = ctypes.addressof(_pool)
# These skip numba's choice among signatures, and with it its check of the arguments' types.
_scan, _pick, _row_sizes = (
    each.get_overload(each.signatures[0])
    for each in (cpu_loops.scan, cpu_loops.pick, cpu_loops.row_sizes)
)
_SPARE_ARRAYS, _MOST_SPARE_LENGTHS = 64, 4


class NumbaKernel(Kernel):
    """Reads a tensor on the CPU once, in loops that numba has compiled."""

    name = "numba"
    dtypes = frozenset(CODES)

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._rows = np.empty((0, len(FIELDS)))
        self._address = self._used = self._room = 0
        # Arrays for the sizes of so many rows, each with its address.
        self._spare: dict[int, list[tuple[Array, int]]] = {}

    def scan(self, tensor: Tensor) -> int:
        return self.scan_many([tensor])[0]

    def try_scan(self, tensor: Tensor) -> int | None:
        """The tests of `fits` stand here again, so that the tensor is asked each thing once."""
        code = CODES.get(tensor.dtype)
        if code is None or tensor.is_nested or tensor.is_neg():
            return None
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # Sparse, or otherwise without storage.
            return None
        if address <= LARGEST_OFFSET or not (numel := tensor.numel()):
            return None
        if not (tensor.is_contiguous() or is_dense(tensor)):
            return None
        row = self._used
        if row == self._room:
            self._grow(row + 1)
        target = self._address + row * ROW_BYTES
        self.found_nonfinite = not _scan(address, numel, code, target, _POOL)
        self._used = row + 1
        return row

    def scan_many(self, tensors: Sequence[Tensor]) -> Sequence[int]:
        return self._scan_spans(_spans(tensors))

    def scan_stretches(self, values: Array, sizes: Sequence[int]) -> Sequence[int]:
        address, itemsize = values.ctypes.data, values.itemsize
        code = CODES[torch.float64 if itemsize == 8 else torch.float32]
        stretches = zip(accumulate(sizes, initial=0), sizes, strict=False)
        spans = [(address + start * itemsize, size, code) for start, size in stretches]
        return self._scan_spans(np.array(spans, np.int64))

    def gather(self, tensors: Sequence[Tensor]) -> Array:
        is_wide = sample_dtype(tensors) is torch.float64
        values = np.empty(sum(map(sample_size, tensors)), np.float64 if is_wide else np.float32)
        cpu_loops.gather(_spans(tensors), JITTER, values.view(np.uint8), is_wide)
        return values

    def sample(self, tensor: Tensor) -> Array:
        numel, dtype = tensor.numel(), tensor.dtype
        if dtype is torch.float64:
            return self.gather((tensor,))
        positions = sample_positions(numel)
        values = np.empty(len(positions), np.float32)
        _pick(tensor.data_ptr(), CODES[dtype], positions, values)
        return values

    def change(self, old: Array, new: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            difference: Array = new - old
        difference[new == old] = 0
        return difference

    def pick(self, tensor: Tensor, positions: Positions) -> Array:
        picked = np.empty(len(positions.offsets), np.float32)
        _pick(tensor.data_ptr(), CODES[tensor.dtype], positions.offsets, picked)
        return picked

    def row_sizes(self, tensor: Tensor, axis: int, rows: int) -> Values:
        numel = tensor.numel()
        if axis or not tensor.is_contiguous():
            # The rows must lie one after the other, as they also do with channels last.
            is_outermost = rows == 1 or tensor.stride(axis) * tensor.shape[axis] == numel
            if not (is_outermost and is_dense(tensor)):
                return super().row_sizes(tensor, axis, rows)
        sizes, target = (self._spare.get(rows) or self._make_spare(rows)).pop()
        address, code = tensor.data_ptr(), CODES[tensor.dtype]
        self.found_nonfinite = not _row_sizes(address, rows, numel // rows, code, target, _POOL)
        return sizes

    def collect(self) -> Collected:
        rows = self._rows[: self._used].copy()
        self._used = 0
        return Collected((), lambda: rows)

    def _scan_spans(self, spans: Array) -> range:
        rows = range(self._used, self._used + len(spans))
        if rows.stop > self._room:
            self._grow(rows.stop)
        target = self._address + rows.start * ROW_BYTES
        self.found_nonfinite = not cpu_loops.scan_spans(spans, target, _POOL)
        self._used = rows.stop
        return rows

    def _make_spare(self, rows: int) -> list[tuple[Array, int]]:
        """Many at once: in a hook, whose caches are cold, making one takes longer than the scan."""
        if len(self._spare) > _MOST_SPARE_LENGTHS:
            self._spare.clear()
        block = np.empty((_SPARE_ARRAYS, rows))
        addresses = count(block.ctypes.data, block.strides[0])
        self._spare[rows] = list(zip(block, addresses, strict=False))
        return self._spare[rows]

    def _grow(self, least: int) -> None:
        grown = np.resize(self._rows, (max(2 * least, 1024), len(FIELDS)))
        self._rows, self._address, self._room = grown, grown.ctypes.data, len(grown)


def _spans(tensors: Sequence[Tensor]) -> Array:
    return np.array([(t.data_ptr(), t.numel(), CODES[t.dtype]) for t in tensors], np.int64)
