"""Begins and ends passes."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from layerwatch._hooks.active import Pass
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.gradients import GradientHooks
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.methods import MethodInputs
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import MOST_TENSORS, Named
from layerwatch._sharding.pipeline import is_inferring_shapes
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import are_gradients_enabled, is_in_backward
from layerwatch._torch.modes import is_only_tracing
from layerwatch._torch.module_hooks import Placed, move_last

# The hooks that an unsampled pass can do without, and the boundaries', which it may need.
IdleHooks = tuple[Sequence[Placed], Sequence[Placed]]

_NO_MOMENT, _NO_PLAN = Moment(0, 0, "train", 0.0, is_repeat=True), Plan(())
_numbers = itertools.count()
# Hooks that were numbered before this see nothing.
_first_heard = ContextVar("layerwatch_first_heard", default=0)


@contextmanager
def earlier_hooks_muted() -> Iterator[None]:
    token = _first_heard.set(next(_numbers))
    try:
        yield
    finally:
        _first_heard.reset(token)


class Passes:
    """Begins and ends the passes through one model, on whichever threads call it."""

    def __init__(
        self,
        context: HookContext,
        loop: Loop,
        idle_hooks: Mapping[tuple[Layer, bool], IdleHooks],
        on_sampled_step: Callable[[], None],
    ) -> None:
        self.loop = loop
        self.parking = loop.parking
        self.gradients = GradientHooks(context, loop)
        # A compiled backward graph does not say to which pass it belongs.
        self.latest_with_gradients: tuple[Moment, Plan] | None = None
        self._context = context
        self._idle_hooks = idle_hooks
        subscriptions = context.schedule.subscriptions
        self._pass_listeners = [s.on_training_pass for s in subscriptions if s.on_training_pass]
        self._on_sampled_step = on_sampled_step
        self._methods: dict[Layer, MethodInputs] = {}
        self._steps_begun, self._number = 0, next(_numbers)

    def begin(
        self, entry: Layer, inputs: Named, arguments: Arguments, has_gradients: bool | None
    ) -> Pass:
        """Only a compiled graph says `has_gradients`, since it runs with them off."""
        loop = self.loop
        is_made_up = is_only_tracing() or (entry.stage.stages > 1 and is_inferring_shapes())
        if is_made_up or self._number < _first_heard.get() or loop.is_paused():
            moment, plan = _NO_MOMENT, _NO_PLAN
        elif is_in_backward():
            moment = loop.steps.moment(entry.phase)
            moment.is_repeat, plan = True, self._context.schedule.for_recomputation(moment.index)
            self._announce(entry, inputs, arguments, moment)
        else:
            has_gradients = are_gradients_enabled() if has_gradients is None else has_gradients
            moment, plan = loop.begin_pass(entry, has_gradients, inputs)
            loop.listeners.pass_began(moment, has_gradients)
            if self._steps_begun != loop.steps.begun:
                self._steps_begun = loop.steps.begun
                if self.gradients.on_leaves:
                    self.gradients.release_leaves()
                if plan.is_sampled:
                    self.parking.put_back()
                    self._on_sampled_step()
            if has_gradients:
                self.latest_with_gradients = moment, plan
                if not moment.is_validation:
                    self._announce(entry, inputs, arguments, moment)
            idle, busy = self._idle_hooks[entry, moment.batch is not None]
            self.parking.begin_pass(() if plan.is_sampled else idle)
            if busy:
                move_last(busy, self.parking.key)
        active = loop.thread.active = Pass(entry, moment, plan)
        if not entry.is_root and not moment.is_repeat:
            self._hand_over_method_inputs(active)
        return active

    def end(self, active: Pass, output: object, is_traced: bool) -> None:
        self.loop.leave_pass()
        if not active.moment.is_repeat:
            self.loop.end_pass(active.entry, active.moment, active.plan, output, is_traced)

    def close(self) -> None:
        self.gradients.is_on = False
        self.parking.close()
        self.gradients.release_leaves()
        self.loop.close()
        self.loop.listeners.close()

    def _announce(self, entry: Layer, inputs: Named, call: Arguments, moment: Moment) -> None:
        for listener in self._pass_listeners:
            listener(entry, inputs, call, moment)

    def _hand_over_method_inputs(self, active: Pass) -> None:
        root = active.entry.root
        if (side := active.plan.inputs[root]) is None or not side.handlers:
            return
        if root not in self._methods:
            self._methods[root] = MethodInputs(root)
        taken = self._methods[root].take(active.entry, active.moment)
        if inputs := root.without_labels(taken)[:MOST_TENSORS]:
            root.has_shown_inputs = True
            for handler in side.handlers:
                handler(inputs, active.moment, None)
