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


_targets: weakref.WeakValueDictionary[int, GraphTarget] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(target: GraphTarget) -> tuple[int, Tensor]:
    """The target's number, and the same in a tensor, which a graph takes as an input."""
    number = next(_numbers)
    _targets[number] = target
    with torch.inference_mode(False), isolated():
        return number, torch.tensor(number, device="cpu")


def find(number: int) -> GraphTarget | None:
    return _targets.get(number)
