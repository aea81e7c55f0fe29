"""The part of the autograd graph that a call made, and the gradients on both of its sides.

Nodes are numbered as a thread makes them, so a call's are those from its first number on. Hooks
on them see what the call itself sends back, and unlike torch's full backward hooks, add no node.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from layerwatch._hooks.walk import Named
from layerwatch._torch.autograd import (
    LEAF,
    call_after_backward,
    is_inner_derivative,
    next_node_number,
    node_number,
)
from layerwatch._torch.compiler import never_compile_alone

Gradients = tuple[Tensor | None, ...]


def nodes_since(first: int, outputs: Named) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for _, tensor in outputs]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and first <= node_number(node) < LEAF:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


class InputEdges:
    """Where a call's inputs joined the graph, before any in-place operation moves them."""

    def __init__(self, inputs: Named) -> None:
        self.width = len(inputs)
        self._positions: dict[object, list[int]] = {}
        for position, (_, tensor) in enumerate(inputs):
            if tensor.requires_grad:
                node = tensor.grad_fn
                key = id(tensor) if node is None else (node, tensor.output_nr)
                self._positions.setdefault(key, []).append(position)
        self.first_node = next_node_number()

    def positions(self, node: Any, number: int) -> list[int]:
        """The inputs to which this edge leads."""
        is_leaf = hasattr(node, "variable")
        return self._positions.get(id(node.variable) if is_leaf else (node, number), [])


class BothSides:
    """Calls `deliver` with the gradients of a call's inputs and outputs, once all are there."""

    def __init__(
        self, edges: InputEdges, outputs: Named, deliver: Callable[[Gradients, Gradients], None]
    ) -> None:
        self._deliver = deliver
        self._widths = edges.width, len(outputs)
        self._hooks = 0
        # The inputs that are returned as they are, whose gradients are those of the outputs.
        self._passed: dict[int, int] = {}
        self._reset()
        for position, (_, tensor) in enumerate(outputs):
            if (node := tensor.grad_fn) is not None:
                self._passed |= dict.fromkeys(edges.positions(node, tensor.output_nr), position)
                node.register_prehook(partial(self._on_output, position, tensor.output_nr))
                self._hooks += 1
        for inner in nodes_since(edges.first_node, outputs):
            leaving = [
                (index, position)
                for index, edge in enumerate(inner.next_functions)
                for position in edges.positions(*edge)
            ]
            if leaving:
                inner.register_hook(partial(self._on_inputs, leaving))
                self._hooks += 1

    def _reset(self) -> None:
        self._inputs: list[list[Tensor]] = [[] for _ in range(self._widths[0])]
        self._outputs: list[Tensor | None] = [None] * self._widths[1]
        self._fired = 0

    @never_compile_alone
    def _on_output(self, position: int, index: int, arriving: Gradients) -> None:
        self._outputs[position] = arriving[index]
        self._add([], ())

    @never_compile_alone
    def _on_inputs(self, edges: list[tuple[int, int]], leaving: Gradients, _: Gradients) -> None:
        self._add(edges, leaving)

    def _add(self, edges: list[tuple[int, int]], gradients: Gradients) -> None:
        if is_inner_derivative():
            self._reset()
            return
        for index, position in edges:
            if (gradient := gradients[index]) is not None:
                self._inputs[position].append(gradient)
        self._fired += 1
        if self._fired == self._hooks:
            self._finish()
        elif self._fired == 1:
            # An output that the loss does not use never reports.
            call_after_backward(self._finish)

    @never_compile_alone
    def _finish(self) -> None:
        terms, outputs = self._inputs, tuple(self._outputs)
        self._reset()
        if any(gradient is not None for gradient in outputs):
            with torch.no_grad():
                sums = [sum(each[1:], each[0]) if each else None for each in terms]
            for position, output in self._passed.items():
                sums[position] = outputs[output]
            self._deliver(tuple(sums), outputs)
