"""What capture tells its observers, and how they say what they want."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.walk import Named
from layerwatch_proto.messages import Phase

if TYPE_CHECKING:
    from layerwatch._hooks.route import Route

# The arguments of a call. A compiled graph does not have them beside its outputs.
Arguments = tuple[tuple[Any, ...], dict[str, Any]] | None
# Takes a plain tensor and returns True, or else returns False.
Shortcut = Callable[[Tensor, "Moment"], bool]


class Scaling(NamedTuple):
    """What a fused optimizer has yet to apply. Both may be on a device, so neither is read."""

    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None


class Request(NamedTuple):
    """One call of a model that is being served."""

    number: int
    label: str | None


class Observer:
    """Called on the host's own thread, while each tensor is valid. It must not keep one."""

    # Only the recorder takes facts, and samples densely after an alert.
    is_recorder = False
    # A check sees the gradients after every evaluation of a closure, and not just the first.
    is_check = False

    def activations(self, site: Site, tensors: Named, moment: "Moment", call: Arguments) -> None:
        """A layer's inputs before it runs, or its outputs after."""

    def shortcut(self, site: Site, name: str, moment: "Moment") -> Shortcut | None:
        """A quicker `activations` or `gradient` for this tensor, if it offers one yet.

        It gets tensors on the graph of a model in training mode, or their unscaled gradients.
        """
        return None

    def call_began(self, call: Call) -> None:
        """A layer that the subscription follows is about to run."""

    def call_ended(self, call: Call) -> None:
        """It has returned something other than None."""

    def gradient(
        self, site: Site, name: str, tensor: Tensor, moment: "Moment", loss_scale: Tensor | None
    ) -> None:
        """The gradient of an input or output, still multiplied by the loss scale."""

    def parameters(self, weights: Sequence[Weight], moment: "Moment") -> None:
        """Parameters before their update."""

    def parameter_gradients(
        self, weights: Sequence[Weight], moment: "Moment", scaling: Scaling
    ) -> None:
        """Parameters whose `grad` is as the optimizer receives it."""

    def update(
        self, weights: Sequence[Weight], moment: "Moment", scaling: Scaling
    ) -> Callable[[], None] | None:
        """Parameters about to be updated. The result is called once they have been."""
        return None

    def fact(
        self, name: str, value: float | Tensor, moment: "Moment", layer: Layer | None = None
    ) -> None:
        """The value of a `state` series."""

    def skipped(self, site: Site, name: str, reason: str) -> None:
        """Something that capture could not hand over."""

    def request_done(self, moment: "Moment") -> None:
        """A call of a served model has returned or raised."""

    def pause(self) -> None:
        """A pass, a backward pass or a step is over."""

    def closed(self) -> None:
        """The run is over."""


@dataclass(eq=False, frozen=True)
class Subscription:
    observer: Observer
    wants: Callable[[Site], bool]
    every: int
    # The interval among a step's validation calls.
    validation_every: int
    # False if it wants only the model's inputs, which a compiled graph always reports.
    reaches_layers: bool = True
    # The layers whose calls it wants whole.
    follows: Set[Layer] = frozenset()


class Plan(dict[Site, tuple[Observer, ...]]):
    """The observers of each site while these subscriptions are due, worked out on first use."""

    def __init__(self, due: Sequence[Subscription], kinds: frozenset[str] | None = None) -> None:
        self.is_sampled = any(each.reaches_layers for each in due)
        self.is_recorded = any(each.reaches_layers and each.observer.is_recorder for each in due)
        self.is_repeat = kinds is not None
        self._due = due
        self._kinds = kinds
        self.routes: dict[Site, Route] = {}

    def forget(self) -> None:
        self.clear()
        self.routes = {}

    def followers(self, layer: Layer) -> tuple[Observer, ...]:
        return tuple(each.observer for each in self._due if layer in each.follows)

    def __missing__(self, site: Site) -> tuple[Observer, ...]:
        wanted = self._kinds is None or site.kind in self._kinds
        observers = [each.observer for each in self._due if wanted and each.wants(site)]
        found = self[site] = tuple(dict.fromkeys(observers))
        return found


@dataclass(eq=False, slots=True)
class Moment:
    """The step and phase to which one call of the model, or of an optimizer, belongs."""

    step: int
    phase: Phase
    time: float
    plan: Plan
    is_validation: bool = False
    request: Request | None = None
