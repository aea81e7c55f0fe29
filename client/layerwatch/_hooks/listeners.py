"""Tells the subscriptions' listeners of the course of each step."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from layerwatch._hooks.context import HookContext
from layerwatch._hooks.subscriptions import Backward, StepListener, Subscription
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import backward_number, loss_of_backward, node_number


class Listeners:
    """Calls only the methods that a listener has of its own. An error in one spares the rest."""

    def __init__(self, context: HookContext) -> None:
        self._context = context
        self._passes, self._updates, self._steps, self._closes = (
            [method for _, method in self._own(name)]
            for name in ("pass_began", "update_began", "step_ended", "close")
        )
        self._backwards = self._own("backward_began")
        # The thread of the latest training pass. A device's hooks run on another.
        self._thread = 0
        # A reentrant checkpoint makes several backward passes of one loss.
        self._pass_number: int | None = -1
        self._loss_number = -1

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        if has_gradients:
            self._thread = get_ident()
        self._tell(self._passes, moment, has_gradients)

    def gradient_arrived(self, moment: Moment, scale: Scale | None) -> None:
        number = backward_number()
        if (number == self._pass_number and number is not None) or not self._backwards:
            return
        self._pass_number, loss = number, loss_of_backward(self._thread)
        if loss is None or moment.is_validation or node_number(loss.grad_fn) == self._loss_number:
            return
        self._loss_number = node_number(loss.grad_fn)
        backward, due = Backward(loss, scale, moment), self._context.schedule.for_moment(moment).due
        for subscription, method in self._backwards:
            self._tell([method], backward, subscription in due)

    def update_began(self, moment: Moment) -> None:
        self._tell(self._updates, moment)

    def step_ended(self, moment: Moment) -> None:
        self._tell(self._steps, moment)

    def close(self) -> None:
        self._tell(self._closes)

    def _own(self, name: str) -> list[tuple[Subscription, Any]]:
        return [
            (each, getattr(each.listener, name))
            for each in self._context.schedule.subscriptions
            if each.listener
            and getattr(type(each.listener), name) is not getattr(StepListener, name)
        ]

    def _tell(self, methods: list[Callable[..., None]], *arguments: object) -> None:
        for method in methods:
            try:
                method(*arguments)
            except Exception as error:
                self._context.notices.internal_error(error)
