"""Finds which boundaries feed which, by walking the autograd graph of a few steps.

Where a model branches, the layer that is called next need not be the one that takes an output.
"""

from collections import defaultdict
from typing import Any

from torch import Tensor

from layerwatch._hooks.layers import Layer
from layerwatch._torch.autograd import LEAF, node_number

# Two, since a router may leave an expert out of one.
_WALKED_STEPS = 2
# In a step. A recurrent model's graph has no bound of its own.
_MOST_NODES = 200_000


class Wiring:
    """Sets each boundary's `upstream`. It keeps the numbers of nodes, and never a graph."""

    def __init__(self) -> None:
        self.is_on = False
        self._steps_left = _WALKED_STEPS
        self._nodes_left = _MOST_NODES
        self._makers: defaultdict[int, list[Layer]] = defaultdict(list)

    def begin_step(self) -> bool:
        """True if the step before has found anything."""
        has_found, self.is_on = bool(self._makers), self._steps_left > 0
        self._steps_left -= 1
        self._makers.clear()
        self._nodes_left = _MOST_NODES
        return has_found

    def note_output(self, layer: Layer, output: Tensor) -> None:
        if (node := output.grad_fn) is None or (own := node_number(node)) == LEAF:
            return
        waiting: list[Any] = [node]
        seen, found = set(), set(layer.upstream or ())
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            self._nodes_left -= 1
            if self._nodes_left < 0:
                self.is_on = False
                return
            if makers := self._makers.get(node_number(node)):
                found.update(makers)
            else:
                waiting += [following for following, _ in node.next_functions]
        self._makers[own].append(layer)
        layer.upstream = found - {layer}
