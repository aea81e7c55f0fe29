"""Cuts a tensor of any layout into pieces that a kernel can read."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from operator import attrgetter

import torch
from torch import Tensor

from layerwatch._kernels.base import LARGEST_OFFSET, Kernel, has_data, is_dense
from layerwatch._torch.modes import isolated

# A piece that must be copied has at most this many elements, which bounds scratch memory.
_COPY_ELEMENTS = 1 << 22

_dtype_of = attrgetter("dtype")
_WIDENED = {
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e4m3fnuz: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.float8_e5m2fnuz: torch.float32,
    torch.float8_e8m0fnu: torch.float32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.float64,
}


class UnmeasurableError(Exception):
    """A tensor cannot be measured. The text is the reason that the run shows."""


def all_fit(tensors: Sequence[Tensor], kernel: Kernel) -> bool:
    """`Kernel.fits` for many, with no Python call for each. It may also be False if they do."""
    try:
        numels = list(map(Tensor.numel, tensors))
        return (
            kernel.dtypes.issuperset(map(_dtype_of, tensors))
            and 0 < min(numels) <= max(numels) <= kernel.largest
            and all(map(is_dense, filterfalse(Tensor.is_contiguous, tensors)))
            and not any(map(Tensor.is_neg, tensors))
            and min(map(Tensor.data_ptr, tensors)) > LARGEST_OFFSET
        )
    except RuntimeError:
        return False


def measurable(tensor: Tensor, kernel: Kernel) -> Iterator[Tensor]:
    """Pieces that fit the kernel, and together hold each element of a strided tensor once."""
    if kernel.fits(tensor):
        yield tensor
        return
    dtype = tensor.dtype if tensor.dtype in kernel.dtypes else _WIDENED.get(tensor.dtype)
    if dtype is None:
        raise UnmeasurableError(f"unsupported dtype {tensor.dtype}")
    if not tensor.numel():
        return
    if not has_data(tensor):
        raise UnmeasurableError("tensor without storage")
    with isolated():
        remaining = [tensor.detach()]
    while remaining:
        piece = remaining.pop()
        with isolated():
            if piece.numel() > min(_COPY_ELEMENTS, kernel.largest):
                outermost = max(
                    range(piece.ndim), key=lambda d: (piece.shape[d] > 1, piece.stride(d))
                )
                remaining += reversed(piece.chunk(2, outermost))
                continue
            if not kernel.fits(piece):
                piece = piece.to(dtype, copy=True)
        yield piece
