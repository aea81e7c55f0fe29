"""The kernel of plain torch operations, for any device.

It never reads a value on the host, and uses float64 only for tensors that already are float64.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels.base import (
    FIELDS,
    JITTER,
    SAMPLE_SIZE,
    Collected,
    Kernel,
    sample_dtype,
)
from layerwatch._kernels.transfer import to_device
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import Array

_WIDE_INTEGERS = (torch.int64, torch.int32)
# The integer type with a float's bits, and the mask of the exponent among them.
_EXPONENT_BITS = {
    torch.float32: (torch.int32, 0xFF << 23),
    torch.float64: (torch.int64, 0x7FF << 52),
}


class TorchKernel(Kernel):
    """Reduces a tensor with torch's own operators, which is slower, and works everywhere."""

    name = "torch"
    dtypes = frozenset(
        {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.bool}
        | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
    )
    # This bounds the temporaries, and keeps counts exact in float32.
    largest = 1 << 22

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._jitter: Tensor | None = None
        self._numels: list[int] = []
        # Summaries by the dtype of their tensor's arithmetic, each with its row.
        self._summaries: dict[torch.dtype, dict[int, Tensor]] = {}
        self._pivots: dict[int, Tensor] = {}

    def scan(self, tensor: Tensor) -> int:
        row = len(self._numels)
        with isolated():
            values = _in_memory_order(tensor)
            floats = values if values.dtype is torch.float64 else values.float()
            if values.dtype in _WIDE_INTEGERS:
                self._pivots[row] = pivot = values.min().long()
                summary = _summarise(floats, _above(values.long(), pivot))
            else:
                summary = _summarise(floats)
            self.found_nonfinite = not self.is_deferred and any(summary.tolist()[1:3])
        self._summaries.setdefault(summary.dtype, {})[row] = summary
        self._numels.append(tensor.numel())
        return row

    def gather(self, tensors: Sequence[Tensor]) -> Tensor:
        dtype = sample_dtype(tensors)
        with isolated():
            return torch.cat([self._sample(_in_memory_order(t)).to(dtype) for t in tensors])

    def collect(self) -> Collected:
        groups = [self._pivots, *self._summaries.values()]
        with isolated():
            stacked = [torch.stack(list(group.values())) for group in groups if group]
        to_rows = partial(_to_rows, self._numels, [list(group) for group in groups if group])
        self._numels, self._summaries, self._pivots = [], {}, {}
        return Collected(stacked, to_rows)

    def _sample(self, values: Tensor) -> Tensor:
        if len(values) <= SAMPLE_SIZE:
            return values
        if self._jitter is None:
            self._jitter = to_device(JITTER, self.device)
        edges = torch.arange(SAMPLE_SIZE + 1, device=self.device) * len(values) // SAMPLE_SIZE
        return values.index_select(0, edges[:-1] + (self._jitter * edges.diff() >> 31))


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.detach().as_strided((tensor.numel(),), (1,))


def _above(integers: Tensor, pivot: Tensor) -> Tensor:
    """How far each integer lies above the smallest, which float32 can hold though they cannot."""
    distance = (integers - pivot).float()
    return torch.where(distance < 0, distance + 2.0**64, distance)


def _summarise(values: Tensor, offsets: Tensor | None = None) -> Tensor:
    """What `_to_rows` needs. `offsets`, if given, stand in for the values in mean and spread."""
    finite = values.isfinite()
    count, nans = finite.sum(), values.isnan().sum()
    low = values.where(finite, torch.inf).min()
    high = values.where(finite, -torch.inf).max()
    # Dividing by a power of two is exact, and keeps squares in range at any magnitude.
    bits, exponent_mask = _EXPONENT_BITS[values.dtype]
    limits = torch.finfo(values.dtype)
    magnitude = torch.maximum(high, -low).clamp(limits.tiny, limits.max / 4)
    unit = (magnitude.view(bits) & exponent_mask).view(values.dtype)
    divisor = count.clamp(min=1)
    scaled = values.where(finite, 0) / unit
    abs_mean = scaled.abs().sum() / divisor
    if offsets is not None:
        scaled = offsets / unit
    # The mean is a center plus a residual, which the host adds in float64.
    center = scaled.sum() / divisor
    centered = (scaled - center).where(finite, 0)
    residual = centered.sum() / divisor
    variance = (centered - residual).where(finite, 0).square().sum() / divisor
    counts = torch.stack([(values == 0).sum(), nans, len(values) - count - nans])
    moments = torch.stack([low, high, unit, center, residual, variance, abs_mean])
    return torch.cat([counts.to(values.dtype), moments])


def _to_rows(numels: list[int], row_numbers: list[list[int]], *stacked: Array) -> Array:
    summaries, pivots = np.zeros((len(numels), 10)), np.zeros(len(numels))
    for numbers, values in zip(row_numbers, stacked, strict=True):
        (pivots if values.ndim == 1 else summaries)[numbers] = values
    zeros, nans, infs, low, high, unit, center, residual, variance, abs_mean = summaries.T
    mean = pivots + (center + residual) * unit
    moments = np.array([mean, np.sqrt(variance) * unit, low, high, abs_mean * unit])
    constant = (low == high) & (pivots == 0)
    moments[0, constant], moments[1, constant] = low[constant], 0.0
    moments[:, nans + infs == numels] = 0.0
    return np.vstack([numels, zeros, nans, infs, moments]).T.reshape(-1, len(FIELDS))
