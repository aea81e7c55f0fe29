"""Cuts a tensor of any layout into pieces that a kernel can read."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse
from operator import attrgetter

import torch
from torch import Tensor

from layerwatch._kernels.base import Kernel
from layerwatch._kernels.isolation import isolated

# A piece that must be copied has at most this many elements, which bounds scratch memory.
_COPY_ELEMENTS = 1 << 22

# Without storage, a tensor's address is just its offset in bytes.
LARGEST_OFFSET = 1 << 44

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
    """Its text is the reason that the run shows."""


def fits(tensor: Tensor, kernel: Kernel) -> bool:
    """Whether the kernel can read this plain, strided tensor as it is."""
    return (
        tensor.dtype in kernel.dtypes
        and 0 < tensor.numel() <= kernel.largest
        and (tensor.is_contiguous() or is_dense(tensor))
        and not tensor.is_neg()
        and _has_data(tensor)
    )


def all_fit(tensors: Sequence[Tensor], kernel: Kernel) -> bool:
    """`fits` for many, with no Python call for each. It may also be False if they do."""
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
    if fits(tensor, kernel):
        yield tensor
        return
    dtype = tensor.dtype if tensor.dtype in kernel.dtypes else _WIDENED.get(tensor.dtype)
    if dtype is None:
        raise UnmeasurableError(f"unsupported dtype {tensor.dtype}")
    if not tensor.numel():
        return
    if not _has_data(tensor):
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
            if not fits(piece, kernel):
                piece = piece.to(dtype, copy=True)
        yield piece


def _has_data(tensor: Tensor) -> bool:
    """FSDP frees the storage of tensors that keep their shape, and `vmap` wraps tensors in none."""
    try:
        address = tensor.data_ptr()
    except RuntimeError:
        return False
    return address > LARGEST_OFFSET or address > tensor.storage_offset() * tensor.itemsize


def is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1:
            if stride != expected:
                return False
            expected *= size
    return True
