"""Catches the gradients of a layer's inputs and outputs, without touching the graph's shape."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.observer import Moment
from layerwatch._hooks.walk import Named
from layerwatch_proto.messages import DETACHED

Deliver = Callable[[Site, str, Tensor, Moment], None]
Skip = Callable[[Site, str, str], None]

_LOST_VIEW = "view that was changed in place, which hides its gradient"


class GradientHooks:
    """Hooks sit on the node that made a tensor. They hold no tensor, and go with the graph."""

    def __init__(self, deliver: Deliver, skip: Skip, stopwatch: Stopwatch) -> None:
        self._stopwatch = stopwatch
        self._deliver = deliver
        self._skip = skip
        self._on_leaves: list[RemovableHandle] = []
        self._checked_views: set[tuple[Site, str]] = set()
        # Of the latest output. Where that changes, the graph may have been cut.
        self.was_on_graph = False

    def attach(self, site: Site, tensors: Named, moment: Moment) -> None:
        is_on_graph = False
        for name, tensor in tensors:
            if not tensor.requires_grad:
                continue
            is_on_graph = True
            node = tensor.grad_fn
            if node is None:
                self._attach_to_leaf(site, name, tensor, moment)
                continue
            node.register_prehook(partial(self.on_node, site, name, moment, tensor.output_nr))
            if (site, name) not in self._checked_views:
                self._check_view(site, name, tensor)
        if site.kind == "grad_output":
            if not is_on_graph and (self.was_on_graph or _is_trainable(site.layer)):
                for observer in moment.plan[site]:
                    observer.fact(DETACHED, 1.0, moment, site.layer)
            self.was_on_graph = is_on_graph

    def release_leaves(self) -> None:
        """A leaf outlives the graph, so its hook has to be taken off."""
        while self._on_leaves:
            self._on_leaves.pop().remove()

    def on_node(
        self, site: Site, name: str, moment: Moment, index: int, gradients: tuple[Tensor, ...]
    ) -> None:
        started, gradient = now(), gradients[index]
        if gradient is not None and not (torch.is_grad_enabled() and is_inner_derivative()):
            self._deliver(site, name, gradient, moment)
        self._stopwatch.seconds += now() - started

    def _attach_to_leaf(self, site: Site, name: str, leaf: Tensor, moment: Moment) -> None:
        pending = True

        def once(gradient: Tensor) -> None:
            nonlocal pending
            if pending and not is_inner_derivative():
                pending = False
                self.on_node(site, name, moment, 0, (gradient,))

        self._on_leaves.append(leaf.register_hook(unserializable_hook(once)))

    def _check_view(self, site: Site, name: str, view: Tensor) -> None:
        """Say so if the gradient reaches the view's base while passing the view by."""
        self._checked_views.add((site, name))
        base = view._base
        if base is None or base.grad_fn is None or view.grad_fn is None:
            return
        reached: list[bool] = []
        view.grad_fn.register_prehook(lambda _: reached.append(True))
        base.grad_fn.register_prehook(
            lambda _: None if reached else self._skip(site, name, _LOST_VIEW)
        )


def _is_trainable(layer: Layer) -> bool:
    return any(parameter.requires_grad for _, parameter in layer.own_parameters())


def is_inner_derivative() -> bool:
    """`autograd.grad(create_graph=True)` computes a term of the loss, not the loss's gradient."""
    return torch.is_grad_enabled() and not torch.autograd._is_checkpoint_valid()
