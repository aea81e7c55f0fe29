"""The short way for a layer's bare output and its gradient, where one observer wants them."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from layerwatch._base.stopwatch import now
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.observer import Moment, Shortcut

if TYPE_CHECKING:
    from layerwatch._hooks.capture import Capture

_in_transform = torch._C._are_functorch_transforms_active
_is_grad_enabled = torch.is_grad_enabled


class Route:
    """It serves one plan, in passes that train. Whatever it declines goes the long way."""

    __slots__ = ("_capture", "_gradient", "_hooks", "_output", "_site", "_stopwatch")

    def __init__(
        self, capture: "Capture", layer: Layer, output: Shortcut, gradient: Shortcut | None
    ) -> None:
        self._capture = capture
        self._hooks = capture.gradient_hooks
        self._stopwatch = capture.timeline.stopwatch
        self._site = layer.sites["grad_output"]
        self._output = output
        self._gradient = gradient

    def take(self, tensor: Tensor, moment: Moment) -> bool:
        node = tensor.grad_fn
        if node is None or _in_transform() or not self._output(tensor, moment):
            return False
        if self._gradient is not None and _is_grad_enabled():
            node.register_prehook(partial(self._on_node, moment, tensor.output_nr))
            self._hooks.was_on_graph = True
        return True

    def _on_node(self, moment: Moment, index: int, gradients: tuple[Tensor, ...]) -> None:
        started, gradient, capture = now(), gradients[index], self._capture
        try:
            is_taken = (
                type(gradient) is Tensor
                and capture.takes_plain_gradients
                and not (_is_grad_enabled() or _in_transform())
                and self._gradient(gradient, moment)  # type: ignore[misc]
            )
        except Exception as error:
            capture.fail(self._site, error)
            return
        self._stopwatch.seconds += now() - started
        if not is_taken:
            self._hooks.on_node(self._site, "0", moment, index, gradients)


def offer_route(capture: "Capture", layer: Layer, moment: Moment) -> None:
    """Keep one with the plan, under the output's site, as soon as the observer has shortcuts."""
    site, gradient_site = layer.sites["output"], layer.sites["grad_output"]
    if moment.phase == "train" and (output := _shortcut(site, moment)):
        gradient = _shortcut(gradient_site, moment)
        if gradient or not moment.plan[gradient_site]:
            moment.plan.routes[site] = Route(capture, layer, output, gradient)


def _shortcut(site: Site, moment: Moment) -> Shortcut | None:
    observers = moment.plan[site]
    return observers[0].shortcut(site, "0", moment) if len(observers) == 1 else None
