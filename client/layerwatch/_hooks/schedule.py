"""Which subscriptions are due when, and so which handlers each site has."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import gcd, lcm
from typing import TypeVar

from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.subscriptions import (
    ActivationHandler,
    CallHandler,
    GradientHandler,
    Subscription,
    WeightsHandler,
)
from layerwatch._steps.moment import Moment

_Key = TypeVar("_Key")
_DENSE_HISTOGRAMS_EVERY = 10
_Value = TypeVar("_Value")


class Memo(dict[_Key, _Value]):
    """A dict that works a value out on first use, so that a hook pays for one lookup."""

    def __init__(self, function: Callable[[_Key], _Value]) -> None:
        self._function = function

    def __missing__(self, key: _Key) -> _Value:
        value = self[key] = self._function(key)
        return value


@dataclass(frozen=True, slots=True)
class Side:
    """Who wants a layer's inputs, or its outputs, and their gradients."""

    site: Site
    handlers: tuple[ActivationHandler, ...]
    gradient_site: Site
    gradient_handlers: tuple[GradientHandler, ...]
    followers: tuple[CallHandler, ...]
    # The inputs' side of a leaf without a pre-hook, which is served along with its outputs.
    late: "Side | None" = None
    # False where only silent subscriptions want them.
    is_sampled: bool = True
    are_gradients_sampled: bool = True


class Plan:
    """The handlers of each site while these subscriptions are due. An unwanted side is None."""

    def __init__(self, due: Sequence[Subscription], is_repeat: bool = False) -> None:
        self.due = due
        self.is_sampled = any(each.reaches_layers for each in due)
        self._is_repeat = is_repeat
        self.inputs = Memo(self._input_side)
        self.outputs = Memo(self._output_side)
        self.weights = Memo(self._weights_handlers)

    def forget(self) -> None:
        for memo in (self.inputs, self.outputs, self.weights):
            memo.clear()

    def _input_side(self, layer: Layer) -> Side | None:
        return self._side(layer.sites["input"], layer.sites["grad_input"])

    def _output_side(self, layer: Layer) -> Side | None:
        late = self.inputs[layer] if layer.is_hooked and not layer.has_pre_hook else None
        return self._side(layer.sites["output"], layer.sites["grad_output"], late)

    def _side(self, site: Site, gradient_site: Site, late: Side | None = None) -> Side | None:
        # A recomputed call's values have been seen, but maybe not its gradients.
        handlers = () if self._is_repeat else _present(s.activations(site) for s in self.due)
        of_gradients = _present(each.gradients(gradient_site) for each in self.due)
        followers = _present(each.calls(site.layer) for each in self.due)
        if not (handlers or of_gradients or followers or late):
            return None
        others = [each for each in self.due if not each.is_silent]
        has_gradients = any(each.gradients(gradient_site) for each in others)
        has_values = bool(followers or late) or any(each.activations(site) for each in others)
        sampled = (has_values or has_gradients, has_gradients)
        return Side(site, handlers, gradient_site, of_gradients, followers, late, *sampled)

    def _weights_handlers(self, site: Site) -> tuple[WeightsHandler, ...]:
        return _present(each.weights(site) for each in self.due)


class Schedule:
    """Gives the plan for each step and each validation pass."""

    def __init__(self, subscriptions: Sequence[Subscription]) -> None:
        self.subscriptions = subscriptions
        self._plans: dict[tuple[object, ...], Plan] = {}
        self._of_steps: dict[tuple[bool, int], Plan] = {}
        # What is due at a step follows from its index's greatest common divisor with this.
        self._period = lcm(*(each.every for each in subscriptions))
        # Steps in this range are all sampled. The sender asks for one, and a step's end sets it.
        self._dense = range(0)
        self.dense_steps_wanted = 0
        self.everything = self._plan(subscriptions, False)
        # For a graph that reports only the sizes of rows.
        self.boundaries = self._plan([s for s in subscriptions if s.is_of_boundaries], False)
        self._latest = -1, self.everything

    def for_moment(self, moment: Moment) -> Plan:
        if moment.is_validation:
            return self.for_validation(moment.index)
        return self.for_step(moment.index)

    def for_step(self, index: int) -> Plan:
        # A step asks several times, each with cold caches.
        latest_index, latest = self._latest
        if index == latest_index:
            return latest
        key = index in self._dense, gcd(index, self._period)
        plan = self._of_steps.get(key)
        if plan is None:
            is_dense = key[0]
            due = [
                each
                for each in self.subscriptions
                if index % each.every == 0 or (is_dense and each.follows_alerts)
            ]
            plan = self._of_steps[key] = self._plan(due, False)
        self._latest = index, plan
        return plan

    def for_validation(self, count: int) -> Plan:
        if not count:
            return self.everything
        return self._plan([s for s in self.subscriptions if count % s.validation_every == 0], False)

    def for_recomputation(self, index: int) -> Plan:
        return self._plan(self.for_step(index).due, True)

    def is_dense_histogram(self, index: int) -> bool:
        """Whether it is one of the few steps after an alert that get histograms out of turn."""
        return index in self._dense[::_DENSE_HISTOGRAMS_EVERY]

    def sample_densely(self, steps: int) -> None:
        """From the next step on. Any thread may ask."""
        self.dense_steps_wanted = steps

    def advance(self, upcoming: int) -> None:
        """Call between steps, so that no step is sampled in part."""
        if steps := self.dense_steps_wanted:
            first = self._dense.start if upcoming - 1 in self._dense else upcoming
            self._dense, self.dense_steps_wanted = range(first, upcoming + steps), 0
            self._latest = -1, self.everything

    def refresh(self) -> None:
        """Ask the subscriptions again what they want."""
        for plan in list(self._plans.values()):
            plan.forget()

    def _plan(self, due: Sequence[Subscription], is_repeat: bool) -> Plan:
        key = (is_repeat, *due)
        if key not in self._plans:
            self._plans[key] = Plan(due, is_repeat)
        return self._plans[key]


def _present(handlers: Iterable[_Value | None]) -> tuple[_Value, ...]:
    return tuple(each for each in handlers if each is not None)
