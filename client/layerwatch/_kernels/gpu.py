"""The fused GPU kernel: what to launch, and where the results collect."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from layerwatch._kernels import gpu_programs, self_check
from layerwatch._kernels.base import (
    FIELDS,
    JITTER,
    ROW_BYTES,
    SAMPLE_SIZE,
    Collected,
    Kernel,
    KernelError,
    sample_dtype,
)
from layerwatch._kernels.self_check import SelfCheck
from layerwatch._kernels.transfer import to_device
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import Array

TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float64: tl.float64,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.bool: tl.uint8,
}
_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2}
_FIRST_WITH_FLOAT8 = (8, 9)

_PARTIAL_ROWS = 1 << 17
_TILE_BYTES = 16 * gpu_programs.TILE_VECTORS.value
# Enough programs to fill a large GPU, each long enough to repay its final reduction, and short
# enough that its float32 sums stay accurate.
_PROGRAMS = 4096
_FEWEST_TILES, _MOST_TILES = 4, 256
_TILES_AMONG_MANY = 32


class TritonKernel(Kernel):
    """Reads a tensor on an NVIDIA GPU once, in programs that Triton has compiled."""

    name = "triton"
    dtypes = frozenset(TRITON_DTYPES)
    largest = 1 << 33

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Triton's interpreter runs the programs on the CPU.
        self._is_cuda = device.type == "cuda"
        # Triton launches on the current device. A negative index leaves that as it is.
        self._on_device = torch.cuda.device(device.index if self._is_cuda else -1)
        self._compiled: dict[tuple[int, ...], Any] = {}
        if self._is_cuda and torch.cuda.get_device_capability(device) < _FIRST_WITH_FLOAT8:
            self.dtypes = self.dtypes - _FLOAT8
        self._partials = self._empty((_PARTIAL_ROWS, len(FIELDS)), torch.float64)
        self._jitter = to_device(JITTER, device)
        self._starts = [0]
        self._merged: list[Tensor] = []
        self._rows = 0
        self._check: SelfCheck | None = None
        if device not in self_check.passed:
            self._check = SelfCheck(self, device)

    def scan(self, tensor: Tensor) -> int:
        numel, tile = tensor.numel(), _TILE_BYTES // tensor.itemsize
        chunk = tile * min(max(-(-numel // (tile * _PROGRAMS)), _FEWEST_TILES), _MOST_TILES)
        programs = -(-numel // chunk)
        arguments = (tensor.data_ptr(), numel, chunk, self._room_for(programs))
        self._launch(
            gpu_programs.scan_tensor, programs, *arguments, variant=(TRITON_DTYPES[tensor.dtype],)
        )
        self._starts.append(self._starts[-1] + programs)
        self._rows += 1
        return self._rows - 1

    def scan_many(self, tensors: Sequence[Tensor]) -> list[int]:
        rows = np.empty(len(tensors), np.int64)
        for dtype, members in _by_dtype(tensors).items():
            addresses, numels = np.array(
                [(tensors[i].data_ptr(), tensors[i].numel()) for i in members], np.int64
            ).T
            rows[members] = self._scan_spans(addresses, numels, dtype)
        numbers: list[int] = rows.tolist()
        return numbers

    def scan_stretches(self, values: Tensor, sizes: Sequence[int]) -> list[int]:
        numels = np.array(sizes, np.int64)
        addresses = values.data_ptr() + (np.cumsum(numels) - numels) * values.itemsize
        numbers: list[int] = self._scan_spans(addresses, numels, values.dtype).tolist()
        return numbers

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        table = np.array([(tensor.data_ptr(), tensor.numel(), 0) for tensor in tensors], np.int64)
        sizes = np.minimum(table[:, 1], SAMPLE_SIZE)
        table[:, 2] = np.cumsum(sizes) - sizes
        values = self._empty((int(sizes.sum()),), sample_dtype(tensors))
        for dtype, members in _by_dtype(tensors).items():
            entries = to_device(table[members], self.device)
            addresses = (entries.data_ptr(), self._jitter.data_ptr(), values.data_ptr())
            constants = (TRITON_DTYPES[dtype], TRITON_DTYPES[values.dtype], SAMPLE_SIZE)
            self._launch(gpu_programs.gather_samples, len(members), *addresses, variant=constants)
        return values

    def collect(self) -> Collected:
        try:
            self._merge()
            return Collected(self._merged, partial(_checked_rows, self._check))
        finally:
            self._starts, self._merged, self._rows = [0], [], 0

    def _scan_spans(self, addresses: Array, numels: Array, dtype: torch.dtype) -> Array:
        """Scan the spans in one launch, or in halves if their partial rows would not fit."""
        chunk = _TILES_AMONG_MANY * _TILE_BYTES // dtype.itemsize
        if numels.sum() > chunk * _PARTIAL_ROWS // 2:
            chunk = _MOST_TILES * _TILE_BYTES // dtype.itemsize
        chunks = -(-numels // chunk)
        ends = np.cumsum(chunks)
        programs = int(ends[-1])
        if programs > _PARTIAL_ROWS:
            halves = zip(np.array_split(addresses, 2), np.array_split(numels, 2), strict=True)
            return np.concatenate([self._scan_spans(*half, dtype) for half in halves])
        starts = (np.arange(programs) - np.repeat(ends - chunks, chunks)) * chunk
        table = np.column_stack(
            [
                np.repeat(addresses, chunks) + starts * dtype.itemsize,
                np.minimum(np.repeat(numels, chunks) - starts, chunk),
            ]
        )
        entries = to_device(table, self.device)
        arguments = (entries.data_ptr(), self._room_for(programs))
        self._launch(
            gpu_programs.scan_chunks, programs, *arguments, variant=(TRITON_DTYPES[dtype],)
        )
        self._starts += (self._starts[-1] + ends).tolist()
        self._rows += len(numels)
        return np.arange(self._rows - len(numels), self._rows)

    def _room_for(self, programs: int) -> int:
        """The address of that many free partial rows."""
        if self._starts[-1] + programs > _PARTIAL_ROWS:
            self._merge()
        return self._partials.data_ptr() + self._starts[-1] * ROW_BYTES

    def _merge(self) -> None:
        count = len(self._starts) - 1
        if not count:
            return
        rows = self._empty((count, len(FIELDS)), torch.float64)
        starts = to_device(np.array(self._starts, np.int64), self.device)
        addresses = (self._partials.data_ptr(), starts.data_ptr(), rows.data_ptr())
        self._launch(gpu_programs.merge_partials, count, *addresses)
        self._merged.append(rows)
        self._starts = [0]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        with isolated():
            return torch.empty(shape, dtype=dtype, device=self.device)

    def _launch(
        self, program: Any, count: int, *values: int, variant: tuple[Any, ...] = ()
    ) -> None:
        # Rows that are under way still need their merge, and are refused as they arrive.
        if self._check is not None and program is not gpu_programs.merge_partials:
            self._check.verify()
        key = (id(program), *map(id, variant))
        try:
            # A compiled kernel launches several times faster than the function that made it.
            with self._on_device:
                if compiled := self._compiled.get(key):
                    compiled[(count, 1, 1)](*values, *variant)
                else:
                    launch = program[(count,)]
                    self._compiled[key] = launch(*values, *variant, enable_fp_fusion=True)
        except Exception as error:
            raise KernelError(f"{type(error).__name__}: {error}") from error


def _by_dtype(tensors: Sequence[Tensor]) -> dict[torch.dtype, list[int]]:
    members: dict[torch.dtype, list[int]] = {}
    for index, tensor in enumerate(tensors):
        members.setdefault(tensor.dtype, []).append(index)
    return members


def _checked_rows(check: SelfCheck | None, *merged: Array) -> Array:
    if check is not None and merged:
        check.verify()
    return np.concatenate([np.empty((0, len(FIELDS))), *merged])
