"""The fused CPU kernel."""

import ctypes
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import cpu_loops
from layerwatch._kernels.base import (
    FIELDS,
    JITTER,
    ROW_BYTES,
    Collected,
    Kernel,
    Positions,
    sample_dtype,
    sample_size,
)
from layerwatch._kernels.cpu_formats import CODES
from layerwatch._kernels.pieces import LARGEST_OFFSET, is_dense
from layerwatch_proto.parts import Array

_NONFINITE = slice(FIELDS.index("nans"), FIELDS.index("infs") + 1)

# Threads of our own would compete with torch's, which spin between its operators.
_parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
_pool = (ctypes.c_void_p * 2)(
    ctypes.cast(_parallel_for, ctypes.c_void_p), cpu_loops.scan_share.address
)
_POOL = ctypes.addressof(_pool)
# These skip numba's choice among signatures, and with it its check of the arguments' types.
_scan, _pick = (each.get_overload(each.signatures[0]) for each in (cpu_loops.scan, cpu_loops.pick))


class NumbaKernel(Kernel):
    name = "numba"
    dtypes = frozenset(CODES)

    def __init__(self) -> None:
        self._rows = np.empty((0, len(FIELDS)))
        self._address = self._used = self._room = 0

    def scan(self, tensor: Tensor) -> int:
        return self.scan_many([tensor])[0]

    def scan_if_simple(self, tensor: Tensor) -> int | None:
        code = CODES.get(tensor.dtype)
        if code is None or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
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
        if not _scan(address, numel, code, self._address + row * ROW_BYTES, _POOL):
            self.may_know_of_nonfinite = True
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

    def change(self, old: Array, new: Array) -> Array:
        with np.errstate(invalid="ignore", over="ignore"):
            difference: Array = new - old
        difference[new == old] = 0
        return difference

    def pick(self, tensor: Tensor, positions: Positions) -> Array:
        picked = np.empty(len(positions.offsets), np.float32)
        _pick(tensor.data_ptr(), CODES[tensor.dtype], positions.offsets, picked)
        return picked

    def collect(self) -> Collected:
        rows = self._rows[: self._used].copy()
        self._used, self.may_know_of_nonfinite = 0, False
        return Collected((), lambda: rows)

    def is_known_nonfinite(self, row: int) -> bool:
        return self.may_know_of_nonfinite and bool(self._rows[row, _NONFINITE].any())

    def _scan_spans(self, spans: Array) -> range:
        rows = range(self._used, self._used + len(spans))
        if rows.stop > self._room:
            self._grow(rows.stop)
        if not cpu_loops.scan_spans(spans, self._address + rows.start * ROW_BYTES, _POOL):
            self.may_know_of_nonfinite = True
        self._used = rows.stop
        return rows

    def _grow(self, least: int) -> None:
        grown = np.resize(self._rows, (max(2 * least, 1024), len(FIELDS)))
        self._rows, self._address, self._room = grown, grown.ctypes.data, len(grown)


def _spans(tensors: Sequence[Tensor]) -> Array:
    return np.array([(t.data_ptr(), t.numel(), CODES[t.dtype]) for t in tensors], np.int64)
