"""How the rest of layerwatch asks the hooks for tensors.

Handlers run on the program's own thread, while each tensor is valid. They must not keep one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.walk import Named
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment, Request

# The arguments of a call. A compiled graph does not have them beside its outputs.
Arguments = tuple[tuple[Any, ...], dict[str, Any]] | None


class Scaling(NamedTuple):
    """What a fused optimizer has yet to apply. Both may be on a device, so neither is read."""

    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None


# A layer's inputs before it runs, or its outputs after.
ActivationHandler = Callable[[Named, Moment, Arguments], None]
# The gradient of an input or output, by that one's name, still multiplied by the loss scale.
GradientHandler = Callable[[Named, Moment, Scale | None], None]
# Called once the parameters have been updated.
FinishUpdate = Callable[[Scaling], None]
# Parameters before their update. For `param_grad`, their `grad` is as the optimizer receives it.
# Only the handlers of `update` return something.
WeightsHandler = Callable[[Sequence[Weight], Moment, Scaling], FinishUpdate | None]


class CallHandler(Protocol):
    """Follows a layer's calls as wholes."""

    def call_began(self, call: Call) -> None: ...

    def call_ended(self, call: Call) -> None:
        """It has returned something other than None."""


class UpdateGate(Protocol):
    """Stands before each update, and may keep it from happening."""

    def before(self, optimizer: Optimizer, scaling: Scaling, moment: Moment) -> Tensor | None:
        """A flag that is set if the update will not happen, or None if it surely will."""

    def after(self) -> None:
        """The optimizer has returned."""

    def after_scaled_pass(self) -> None:
        """A forward pass is over, whose step a loss scaler may skip without calling any hook."""

    def overflowed(self) -> None:
        """A loss scaler has skipped a step without calling the optimizer."""


class Backward(NamedTuple):
    """A call of `backward` that has reached the model."""

    # Still multiplied by the loss scale. It holds the graph, whose saved tensors may be gone.
    loss: Tensor
    scale: Scale | None
    moment: Moment


class StepListener:
    """Follows the course of each training step, whether it is sampled or not."""

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        """Any outermost call of a watched module, but for a checkpoint's repeat."""

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        """Called inside it. `is_due` says whether the subscription is due at this step."""

    def update_began(self, moment: Moment) -> None:
        """An optimizer is about to update."""

    def step_ended(self, moment: Moment) -> None:
        """With or without an update."""

    def close(self) -> None:
        """Nothing more will be heard."""


class Reporter(Protocol):
    """Takes what the hooks find out by themselves."""

    def fact(
        self, name: str, value: float | Tensor, moment: Moment, layer: Layer | None = None
    ) -> None:
        """The value of a `state` series."""

    def skip(self, site: Site, name: str, reason: str) -> None:
        """Something that could not be handed over."""

    def finish_request(self, request: Request) -> None:
        """A call of a served model has returned or raised."""


def _no_handler(place: object) -> None:
    return None


@dataclass(eq=False, frozen=True)
class Subscription:
    """What one part of layerwatch wants to see, and how often.

    Its first four functions give the handler for a site or a layer, or None. Each is asked once
    for each plan, and again after the model has changed.
    """

    every: int
    # The interval among a step's validation passes.
    validation_every: int
    activations: Callable[[Site], ActivationHandler | None] = _no_handler
    gradients: Callable[[Site], GradientHandler | None] = _no_handler
    weights: Callable[[Site], WeightsHandler | None] = _no_handler
    calls: Callable[[Layer], CallHandler | None] = _no_handler
    # False if it wants only the model's inputs, which a compiled graph always reports.
    reaches_layers: bool = True
    # False if a leaf's inputs may come after its call, which may have changed them.
    needs_inputs_first: bool = True
    # Whether it is due at each of the steps that follow an alert.
    follows_alerts: bool = False
    # Whether it wants the boundaries in every training pass, and of them only their rows' sizes.
    is_of_boundaries: bool = False
    # If so, what it cannot be given is not listed as skipped or detached.
    is_silent: bool = False
    # These come whether it is due or not. A training pass begins, or a checkpoint repeats a call.
    on_training_pass: Callable[[Layer, Named, Arguments, Moment], None] | None = None
    # A pass, a backward pass or a step is over.
    on_pause: Callable[[], None] | None = None
    # An optimizer is about to update.
    on_update: Callable[[], None] | None = None
    gate: UpdateGate | None = None
    listener: StepListener | None = None
    # A step is over, and the next one is sampled, or that one was. True if this is due at the next.
    on_step_end: Callable[[bool], None] | None = None
