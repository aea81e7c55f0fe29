"""Tells infinities that were put there, as a mask's are, from those of an overflow."""

from torch import Tensor

from layerwatch._kernels import layouts
from layerwatch._kernels.at_once import measure
from layerwatch._torch.modes import isolated

# The operations that write a constant, or join a mask to other values.
_PLACING = (
    "MaskedFill", "Where", "Index", "Fill", "Scatter", "ConstantPad", "torch::autograd::CopySlices",
    "AddB", "Sub", "Cat",
)  # fmt: skip


def has_positive(tensor: Tensor) -> bool:
    with isolated():
        pieces = layouts.plain_elements(tensor)[0]
        return any(piece.is_complex() or piece.float().isposinf().any() for piece in pieces)


def were_placed(tensor: Tensor) -> bool:
    return tensor.grad_fn is not None and tensor.grad_fn.name().startswith(_PLACING)


def is_finite_or_negative_mask(tensor: Tensor) -> bool:
    """A mask holds only zeros and negative infinities."""
    found = measure(tensor)
    return found.is_finite_or_mask and not (found.infs and has_positive(tensor))


def is_broken(tensor: Tensor) -> bool:
    """Whether it holds NaN, or positive infinities that nothing shows to be meant."""
    found = measure(tensor)
    return bool(found.nans or (found.infs and not were_placed(tensor) and has_positive(tensor)))
