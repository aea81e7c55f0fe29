"""Which subscriptions are due when."""

from collections.abc import Sequence
from math import gcd, lcm

from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.observer import Plan, Subscription

_GRADIENT_KINDS = frozenset({"grad_input", "grad_output"})


class Schedule:
    def __init__(self, subscriptions: Sequence[Subscription]) -> None:
        self._subscriptions = subscriptions
        self._plans: dict[tuple[object, ...], Plan] = {}
        # Steps in this range are all sampled. The sender asks for one, and a step's end sets it.
        self._dense = range(0)
        # What is due at a step follows from its greatest common divisor with this.
        self._period = lcm(*(each.every for each in subscriptions))
        self._of_steps: dict[tuple[bool, int], Plan] = {}
        self._of_first_validation = self._plan(list(subscriptions), False)
        self.dense_steps_wanted = 0
        self.observers = tuple(dict.fromkeys(each.observer for each in subscriptions))

    def for_step(self, step: int) -> Plan:
        key = step in self._dense, gcd(step, self._period)
        plan = self._of_steps.get(key)
        if plan is None:
            plan = self._of_steps[key] = self._plan(self._due_at(step), False)
        return plan

    def for_recomputation(self, step: int) -> Plan:
        return self._plan(self._due_at(step), True)

    def advance(self, upcoming: int) -> None:
        """Call between steps, so that no step is sampled in part."""
        if steps := self.dense_steps_wanted:
            first = self._dense.start if upcoming - 1 in self._dense else upcoming
            self._dense, self.dense_steps_wanted = range(first, upcoming + steps), 0

    def for_validation(self, count: int) -> Plan:
        if not count:
            return self._of_first_validation
        due = [each for each in self._subscriptions if count % each.validation_every == 0]
        return self._plan(due, False)

    def ever_wants(self, site: Site) -> bool:
        return any(each.wants(site) for each in self._subscriptions)

    def ever_follows(self, layer: Layer) -> bool:
        return any(layer in each.follows for each in self._subscriptions)

    def refresh(self) -> None:
        """Ask the subscriptions again what they want."""
        for plan in list(self._plans.values()):
            plan.forget()

    def _due_at(self, step: int) -> list[Subscription]:
        is_dense = step in self._dense
        return [
            each
            for each in self._subscriptions
            if step % each.every == 0 or (is_dense and each.observer.is_recorder)
        ]

    def _plan(self, due: list[Subscription], gradients_only: bool) -> Plan:
        key = (gradients_only, *due)
        if key not in self._plans:
            self._plans[key] = Plan(due, _GRADIENT_KINDS if gradients_only else None)
        return self._plans[key]
