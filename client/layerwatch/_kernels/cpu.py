"""The fused CPU kernel."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import cpu_loops
from layerwatch._kernels.base import (
    FIELDS,
    Collected,
    Kernel,
    Positions,
    sample_dtype,
    sample_positions,
)
from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.pieces import LARGEST_OFFSET
from layerwatch_proto.parts import Array

_CODES = {
    torch.float32: cpu_loops.FLOAT32,
    torch.bfloat16: cpu_loops.BFLOAT16,
    torch.float16: cpu_loops.FLOAT16,
    torch.float64: cpu_loops.FLOAT64,
    torch.int64: cpu_loops.INT64,
    torch.int32: cpu_loops.INT32,
    torch.int16: cpu_loops.INT16,
    torch.int8: cpu_loops.INT8,
    torch.uint8: cpu_loops.UINT8,
    torch.bool: cpu_loops.BOOL,
}
_ROW_BYTES = 8 * len(FIELDS)


class NumbaKernel(Kernel):
    name = "numba"
    dtypes = frozenset(_CODES)

    def __init__(self) -> None:
        self._rows = np.empty((1024, len(FIELDS)))
        self._address = self._rows.ctypes.data
        self._used = 0
        self._nonfinite: set[int] = set()

    def scan(self, tensor: Tensor) -> int:
        return self._scan(tensor.data_ptr(), tensor.numel(), _CODES[tensor.dtype])

    def scan_if_simple(self, tensor: Tensor) -> int | None:
        code = _CODES.get(tensor.dtype)
        if code is None or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
            return None
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # Sparse, or otherwise without storage.
            return None
        is_simple = (
            address > LARGEST_OFFSET and tensor.is_contiguous() and (numel := tensor.numel())
        )
        return self._scan(address, numel, code) if is_simple else None

    def scan_stretches(self, values: Tensor, sizes: Sequence[int]) -> list[int]:
        address, code, itemsize = values.data_ptr(), _CODES[values.dtype], values.itemsize
        spans = zip(accumulate(sizes, initial=0), sizes, strict=False)
        return [self._scan(address + start * itemsize, size, code) for start, size in spans]

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        positions = [sample_positions(tensor.numel()) for tensor in tensors]
        dtype = sample_dtype(tensors)
        with isolated():
            values = torch.empty(sum(map(len, positions)), dtype=dtype, device="cpu")
        target, wide = values.data_ptr(), dtype is torch.float64
        for tensor, chosen in zip(tensors, positions, strict=True):
            cpu_loops.gather(tensor.data_ptr(), _CODES[tensor.dtype], chosen, target, wide)
            target += len(chosen) * dtype.itemsize
        return values

    def pick(self, tensor: Tensor, positions: Positions) -> Array:
        picked: Array = cpu_loops.pick(tensor.data_ptr(), _CODES[tensor.dtype], positions.offsets)
        return picked

    def collect(self) -> Collected:
        rows = self._rows[: self._used].copy()
        self._used, self._nonfinite = 0, set()
        return Collected((), lambda: rows)

    def is_known_nonfinite(self, row: int) -> bool:
        return row in self._nonfinite

    def _scan(self, address: int, numel: int, code: int) -> int:
        row = self._used
        if row == len(self._rows):
            grown = np.concatenate([self._rows, np.empty_like(self._rows)])
            self._rows, self._address = grown, grown.ctypes.data
        if not cpu_loops.scan(address, numel, code, self._address + row * _ROW_BYTES):
            self._nonfinite.add(row)
        self._used = row + 1
        return row
