"""The part of a parameter that one rank's optimizer updates."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from layerwatch._torch.flat import Stretch
from layerwatch._torch.modes import isolated


class Slice(NamedTuple):
    """This rank's elements of a parameter: a stretch of the tensor that the optimizer steps."""

    # Of the whole parameter, as the model defines it.
    shape: Sequence[int]
    dtype: torch.dtype
    is_trainable: bool
    holder: Tensor
    offset: int
    size: int
    # Among the ranks that hold any of its elements.
    shard: int = 0
    shards: int = 1
    # Other ranks may have another tensor under its name, as with experts.
    may_differ: bool = False

    @property
    def is_here(self) -> bool:
        """False also while the holder is swapped out to a disk."""
        return 0 < self.size <= self.holder.numel() - self.offset

    def view(self) -> Tensor:
        """Its elements, with those of the holder's gradient as their `grad`. Nothing is copied."""
        holder = self.holder
        with isolated():
            own = self._stretch(holder)
            if (gradient := holder.grad) is not None and gradient.shape == holder.shape:
                own.grad_dtype = None
                own.grad = self._stretch(gradient)
        return own

    def _stretch(self, whole: Tensor) -> Tensor:
        plain = whole.detach()
        is_all = self.size == plain.numel()
        return plain if is_all else plain.view(-1).narrow(0, self.offset, self.size)


# A module, and the name of one of its parameters.
Place = tuple[nn.Module, str]


class SliceSource(Protocol):
    """Whatever keeps a model's parameters elsewhere."""

    def slices(self, parameters: Iterable[tuple[Place, Tensor]]) -> Iterable[tuple[Place, Slice]]:
        """It is given those that the modules list, and leaves out any that are where they seem."""


def shard_among(whole: int, own: Stretch, per_rank: int) -> tuple[int, int]:
    """Which of how many shards this stretch is, of a parameter with `whole` elements."""
    if not own.size:
        return 0, 1
    before, after = (math.ceil(n / per_rank) for n in (own.start, whole - own.start - own.size))
    return before, before + 1 + after
