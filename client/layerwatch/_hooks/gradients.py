"""Catches the gradients of a layer's inputs and outputs, without touching the graph's shape."""

from functools import partial

from torch import Tensor, is_grad_enabled
from torch.utils.hooks import RemovableHandle, unserializable_hook

from layerwatch._base.stopwatch import now
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.schedule import Side
from layerwatch._hooks.walk import Named
from layerwatch._steps.loss_scale import UnknownScaleError
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import base_of, is_in_transform, is_inner_derivative
from layerwatch._torch.compiler import never_compile_alone
from layerwatch_proto.messages import DETACHED

IN_TRANSFORM = "inside a torch.func transform"
_LOST_VIEW = "view that was changed in place, which hides its gradient"


class GradientHooks:
    """Hooks on the nodes that made a model's tensors. They hold none, and go with the graph."""

    def __init__(self, context: HookContext, loop: Loop) -> None:
        self.is_on = True
        self._context = context
        self._stopwatch = context.stopwatch
        self._loss_scale = loop.steps.loss_scale
        self._on_gradient = loop.on_gradient
        self._tell_listeners = loop.listeners.gradient_arrived
        self.on_leaves: list[RemovableHandle] = []
        self._deliver = self.deliver
        # Of the latest output. Where that changes, the graph may have been cut.
        self._was_on_graph = False

    def attach(self, side: Side, tensors: Named, moment: Moment) -> None:
        is_on_graph = False
        for name, tensor in tensors:
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(partial(self._deliver, side, name, moment, tensor.output_nr))
                if side.are_gradients_sampled and name not in side.gradient_site.checked_views:
                    self._check_view(side.gradient_site, name, tensor)
                is_on_graph = True
            elif tensor.requires_grad:
                self._attach_to_leaf(side, name, tensor, moment)
                is_on_graph = True
        if (is_on_graph and self._was_on_graph) or not side.are_gradients_sampled:
            return
        if side.gradient_site.kind == "grad_output":
            layer = side.site.layer
            if not is_on_graph and (self._was_on_graph or _is_trainable(layer)):
                self._context.reporter.fact(DETACHED, 1.0, moment, layer)
            self._was_on_graph = is_on_graph

    @never_compile_alone
    def deliver(
        self, side: Side, name: str, moment: Moment, index: int, gradients: tuple[Tensor, ...]
    ) -> None:
        """The hook itself. `gradients[index]` is that of the tensor with this name."""
        started, gradient, loss_scale = now(), gradients[index], self._loss_scale
        try:
            if gradient is None or not self.is_on or (is_grad_enabled() and is_inner_derivative()):
                return
            if is_in_transform():
                self._skip(side, name, IN_TRANSFORM)
                return
            if self._on_gradient is not None and side.are_gradients_sampled:
                self._on_gradient(moment)
            scale = loss_scale.current() if loss_scale.is_possible else None
            self._tell_listeners(moment, scale)
            for handler in side.gradient_handlers:
                handler([(name, gradient)], moment, scale)
        except UnknownScaleError as error:
            self._skip(side, name, str(error))
        except Exception as error:
            self._context.fail(side.gradient_site, error)
        finally:
            self._stopwatch.seconds += now() - started

    def release_leaves(self) -> None:
        """A leaf outlives the graph, so its hook has to be taken off."""
        while self.on_leaves:
            self.on_leaves.pop().remove()

    def _skip(self, side: Side, name: str, reason: str) -> None:
        if side.are_gradients_sampled:
            self._context.reporter.skip(side.gradient_site, name, reason)

    def _attach_to_leaf(self, side: Side, name: str, leaf: Tensor, moment: Moment) -> None:
        is_pending = True

        @never_compile_alone
        def once(gradient: Tensor) -> None:
            nonlocal is_pending
            if is_pending and not is_inner_derivative():
                is_pending = False
                self.deliver(side, name, moment, 0, (gradient,))

        self.on_leaves.append(leaf.register_hook(unserializable_hook(once)))

    def _check_view(self, site: Site, name: str, view: Tensor) -> None:
        """Say so if the gradient reaches the view's base while passing the view by."""
        site.checked_views.add(name)
        base, skip = base_of(view), self._context.reporter.skip
        if base is None or base.grad_fn is None or view.grad_fn is None:
            return
        reached: list[bool] = []
        view.grad_fn.register_prehook(never_compile_alone(lambda _: reached.append(True)))
        base.grad_fn.register_prehook(
            never_compile_alone(lambda _: None if reached else skip(site, name, _LOST_VIEW))
        )


def _is_trainable(layer: Layer) -> bool:
    return any(parameter.requires_grad for _, parameter in layer.own_parameters())
