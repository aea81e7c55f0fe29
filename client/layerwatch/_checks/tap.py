"""The subscriber that funnels everything that the hooks hand over into three methods."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._base.notices import Notices, one_line
from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._base.text import nearest, quoted
from layerwatch._checks.target import CALL_KINDS, Target
from layerwatch._hooks.backward import BothSides, Gradients, InputEdges
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, LayerTree, Site, Weight
from layerwatch._hooks.subscriptions import Arguments, Scaling, Subscription
from layerwatch._hooks.walk import MOST_TENSORS, Named
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._steps.loss_scale import LossScale, Scale, UnknownScaleError
from layerwatch._steps.moment import Moment
from layerwatch._torch.compiler import never_compile_alone
from layerwatch._torch.modes import unobtrusive
from layerwatch._torch.modules import is_flat


@dataclass(frozen=True)
class Host:
    """What a tap may know of the model that it is in."""

    tree: LayerTree
    loss_scale: LossScale
    notices: Notices
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


class Seen(NamedTuple):
    """One tensor that a tap is shown."""

    site: Site
    name: str
    # As the host holds it: it may be on the graph, and a gradient may carry the loss scale.
    raw: Tensor
    moment: Moment
    loss_scale: Tensor | None = None

    def value(self) -> Tensor:
        """Detached, and free of the loss scale."""
        with unobtrusive():
            return unscaled(self.raw.detach(), self.loss_scale)


class Tap:
    """Acts on its target's tensors at once. Override `tensor`, `forward` or `backward`."""

    def __init__(self, title: str, host: Host, target: Target) -> None:
        self.title = title
        self.host = host
        self.target = target
        self._has_matched = False
        self._passed_over: set[str] = set()

    def tensor(self, seen: Seen) -> None:
        """One tensor of a layer."""

    def forward(self, call: Call) -> None:
        """A call has returned."""

    def backward(self, layer: Layer, inputs: Gradients, outputs: Gradients, moment: Moment) -> None:
        """A backward pass has gone through a call. The gradients are free of the loss scale."""

    def subscription(self, every: int) -> Subscription:
        wants = self.target.wants
        of_weights = {"param": self._on_parameters, "param_grad": self.on_parameter_gradients}
        return Subscription(
            every,
            every,
            lambda site: partial(self._on_activations, site) if wants(site) else None,
            lambda site: partial(self._on_gradient, site) if wants(site) else None,
            lambda site: of_weights[site.kind] if wants(site) else None,
            lambda layer: self if self.follows(layer) else None,
            reaches_layers=not self.target.is_only_model_input,
        )

    def follows(self, layer: Layer) -> bool:
        return not self.target.kinds.isdisjoint(CALL_KINDS) and self.target.calls(layer)

    def cannot_see(self, layer: Layer, reason: object) -> None:
        self.host.notices.warn(
            self.title,
            one_line(f"{self.title} passes over {quoted(layer.name)} and any like it: {reason}"),
            about=str(reason),
        )

    def closed(self) -> None:
        """The names of inputs and outputs are known only once the model has run."""
        if self._passed_over and not self._has_matched:
            hint = nearest(self.target.tensors[0], sorted(self._passed_over))
            said = f"{self.title} saw no tensor that matches its `tensors`{hint}"
            self.host.notices.warn(f"{self.title} idle", one_line(said))

    @never_compile_alone
    def guarded(self, function: Callable[..., None], *arguments: Any) -> None:
        """For hooks on the graph, which nothing else guards."""
        started = now()
        try:
            function(*arguments)
        except Exception as error:
            self.host.notices.internal_error(error)
        self.host.stopwatch.seconds += now() - started

    def on_parameter_gradients(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> None:
        if scaling.found_inf is not None and scaling.found_inf.item():
            return
        for layer, name, parameter, _ in self._whole(weights):
            if parameter.is_leaf and parameter.grad is not None:
                site = layer.sites["param_grad"]
                self._see(Seen(site, name, parameter.grad, moment, scaling.loss_scale))

    def call_began(self, call: Call) -> None:
        if "backward" in self.target.kinds and torch.is_grad_enabled():
            call.notes[self] = InputEdges(call.inputs)

    def call_ended(self, call: Call) -> None:
        if call.is_traced:
            self.cannot_see(call.layer, "a compiled graph does not show both sides of a call")
            return
        if edges := call.notes.get(self):
            deliver = partial(self.guarded, self._unscale, call.layer, call.moment)
            BothSides(edges, call.outputs, deliver)
        if "forward" in self.target.kinds and not call.moment.is_repeat:
            self.forward(call)

    def _on_activations(self, site: Site, tensors: Named, moment: Moment, _: Arguments) -> None:
        for name, tensor in tensors:
            self._see(Seen(site, name, tensor, moment))

    def _on_gradient(self, site: Site, tensors: Named, moment: Moment, scale: Scale | None) -> None:
        for name, tensor in tensors:
            self._see(Seen(site, name, tensor, moment, None if scale is None else scale.tensor))

    def _on_parameters(self, weights: Sequence[Weight], moment: Moment, _: Scaling) -> None:
        for each in self._whole(weights):
            self._see(Seen(each.layer.sites["param"], each.name, each.parameter, moment))

    def _unscale(self, layer: Layer, moment: Moment, *sides: Gradients) -> None:
        try:
            found = self.host.loss_scale.current()
        except UnknownScaleError as error:
            self.cannot_see(layer, error)
            return
        scale = None if found is None else found.tensor
        with unobtrusive():
            inputs, outputs = (
                tuple(None if each is None else unscaled(each.detach(), scale) for each in side)
                for side in sides
            )
        self.backward(layer, inputs, outputs, moment)

    def _whole(self, weights: Sequence[Weight]) -> Iterator[Weight]:
        for weight in weights:
            piece = weight.piece
            if is_flat(weight.parameter) or (piece and weight.parameter.shape != piece.shape):
                self.cannot_see(weight.layer, "parameter flattened by FSDP1 or DeepSpeed")
            elif not is_lazy(weight.parameter):
                yield weight

    def _see(self, seen: Seen) -> None:
        if not self.target.wants_tensor(seen.name):
            if not self._has_matched and len(self._passed_over) < MOST_TENSORS:
                self._passed_over.add(seen.name)
            return
        self._has_matched = True
        try:
            self.tensor(seen)
        except UnmeasurableError as error:
            self.cannot_see(seen.site.layer, error)


def unscaled(gradient: Tensor, loss_scale: Tensor | None) -> Tensor:
    if loss_scale is None:
        return gradient
    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return wide / loss_scale.to(gradient.device)
