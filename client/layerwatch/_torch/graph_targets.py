"""Who receives what a compiled graph reports. Eager code registers here, without the compiler."""

import itertools
import weakref
from typing import Protocol

import torch
from torch import Tensor

from layerwatch._torch.modes import isolated


class GraphTarget(Protocol):
    """One layer's receiver for compiled graphs."""

    def on_graph_event(
        self, event: str, tensors: list[tuple[str, Tensor]], has_gradients: bool
    ) -> None: ...

    def on_traced(self, switch: str, allows_two_graphs: bool) -> None: ...


_targets: weakref.WeakValueDictionary[int, GraphTarget] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(target: GraphTarget) -> Tensor:
    """The target's number, in a tensor that a graph takes as an input."""
    number = next(_numbers)
    _targets[number] = target
    with torch.inference_mode(False), isolated():
        return torch.tensor(number, device="cpu")


def find(token: Tensor) -> GraphTarget | None:
    return _targets.get(int(token))
