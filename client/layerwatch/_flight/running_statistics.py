"""Puts a model's buffers back as they were when a step began."""

from collections.abc import Iterable, Sequence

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
        self._copies = {key: each.clone() for key, each in _buffers(self._tree.layers).items()}

    def restore(self, flag: Tensor | None = None) -> None:
        """If the flag is set, which is not read. Without one, in any case."""
        for buffer, copy in self._pairs():
            if flag is None:
                buffer.copy_(copy)
            else:
                torch.where(flag.to(buffer.device, non_blocking=True), copy, buffer, out=buffer)

    def restore_if_spoilt(self) -> None:
        """If any was finite, and no longer is. Nothing is read."""
        pairs = [pair for pair in self._pairs() if pair[0].is_floating_point() and pair[0].numel()]
        if pairs:
            now, before = (_are_finite(each) for each in zip(*pairs, strict=True))
            self.restore((before & ~now).any())

    def variances(self) -> list[Tensor]:
        present = _buffers(self._saved_layers() or self._tree.layers)
        return [each for (_, name), each in present.items() if name == "running_var"]

    def release(self) -> None:
        self._copies = {}

    def _saved_layers(self) -> list[Layer]:
        return list(dict.fromkeys(layer for layer, _ in self._copies))

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        present = _buffers(self._saved_layers())
        pairs = [(present[key], copy) for key, copy in self._copies.items() if key in present]
        return [
            (a, b) for a, b in pairs if (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        ]


def _buffers(layers: Iterable[Layer]) -> dict[tuple[Layer, str], Tensor]:
    """By `data`, so that a write does not void a graph that awaits its backward pass."""
    return {
        (layer, name): buffer.data
        for layer in layers
        if (module := layer.module()) is not None
        for name, buffer in persistent_buffers(module)
        if layouts.is_plain(buffer) and buffer.numel() < _LARGEST and not buffer.is_meta
    }


def _are_finite(tensors: Sequence[Tensor]) -> Tensor:
    device = tensors[0].device
    return torch.stack([each.sum(dtype=torch.float32).to(device) for each in tensors]).isfinite()
