"""Puts a model's buffers back as they were when a step began."""

import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._kernels import layouts
from layerwatch._torch.modules import persistent_buffers

# A buffer this large is a mask or a table, which no step changes.
_LARGEST = 1 << 20


class RunningStatistics:
    """A copy of the buffers that a forward pass may change, as batch norm's."""

    def __init__(self, tree: LayerTree) -> None:
        self._tree = tree
        self._copies: dict[tuple[Layer, str], Tensor] = {}

    def save(self) -> None:
        self._copies = {key: buffer.clone() for key, buffer in self._present().items()}

    def restore(self, flag: Tensor | None = None) -> None:
        """If the flag is set, which is not read. Without one, in any case."""
        for buffer, copy in self._pairs():
            if flag is None:
                buffer.copy_(copy)
            else:
                torch.where(flag.to(buffer.device, non_blocking=True), copy, buffer, out=buffer)

    def are_spoilt(self) -> Tensor | None:
        """Whether any has gained a NaN or an infinity. None if there is none that could."""
        spoilt = [
            (copy.isfinite() & ~buffer.isfinite()).any()
            for buffer, copy in self._pairs()
            if buffer.is_floating_point()
        ]
        return torch.stack([each.to(spoilt[0].device) for each in spoilt]).any() if spoilt else None

    def release(self) -> None:
        self._copies = {}

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        present = self._present() if self._copies else {}
        pairs = [(present[key], copy) for key, copy in self._copies.items() if key in present]
        return [
            (a, b) for a, b in pairs if (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        ]

    def _present(self) -> dict[tuple[Layer, str], Tensor]:
        """By `data`, so that a write does not void a graph that awaits its backward pass."""
        return {
            (layer, name): buffer.data
            for layer in self._tree.layers
            if (module := layer.module()) is not None
            for name, buffer in persistent_buffers(module)
            if layouts.is_plain(buffer) and buffer.numel() < _LARGEST and not buffer.is_meta
        }
