"""What a kind of loop does around each pass, besides handing over the layers' tensors."""

from collections.abc import Callable

from layerwatch._hooks.active import ThreadState
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.listeners import Listeners
from layerwatch._hooks.parking import Parking
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.switches import Switches
from layerwatch._hooks.walk import Named
from layerwatch._steps.moment import Moment
from layerwatch._steps.tracker import StepTracker
from layerwatch._torch.module_hooks import free_key

_ONE_GRAPH = "compiled once, and the program forbids the graph that reports"


class Loop:
    """A loop in which every pass stands alone, as in serving. Other kinds add to it."""

    # Told of each gradient that is handed over, if the loop needs that.
    on_gradient: Callable[[Moment], None] | None = None

    def __init__(self, context: HookContext, steps: StepTracker) -> None:
        self.steps = steps
        self.thread = ThreadState()
        self.switches = Switches()
        self.parking = Parking(free_key(layer.module() for layer in context.tree.layers))
        # Whether `settle` has anything to hand over that the program's next act could change.
        self.is_waiting = False
        # A trainer may run trials, which it then rolls back.
        self.is_paused: Callable[[], bool] = bool
        self.listeners = Listeners(context)
        self._context = context
        self._schedule = schedule = context.schedule
        self._pauses = [each.on_pause for each in schedule.subscriptions if each.on_pause]

    def begin_pass(self, entry: Layer, has_gradients: bool, inputs: Named) -> tuple[Moment, Plan]:
        moment = self.steps.begin_pass(entry, has_gradients, inputs)
        plan = self._schedule.for_moment(moment)
        # For the parts of the model that are compiled by themselves.
        if self.switches.traced:
            self._switch(plan.is_sampled, plan.is_sampled, plan.is_sampled)
        return moment, plan

    def end_pass(
        self, entry: Layer, moment: Moment, plan: Plan, output: object, is_traced: bool
    ) -> None:
        """Inside a graph, this is the last chance to choose the next pass's graph."""
        if moment.request is not None:
            self._context.reporter.finish_request(moment.request)
        self._pause()

    def set_step(self, step: int) -> None:
        self.steps.set_step(step)
        if not self.steps.is_open:
            self._schedule.advance(self.steps.index)
        if self.switches.traced:
            self._switch_for_next_pass()

    def leave_pass(self) -> None:
        """Also at a step's end, since Ctrl-C leaves a pass without running its last hook."""
        self.thread.active = None
        if self.parking.parked:
            self.parking.put_back()

    def settle(self) -> None:
        """Hand over what could only be known in hindsight."""

    def close(self) -> None:
        """Take off any hooks of the loop's own."""

    def _switch_for_next_pass(self) -> None:
        is_sampled = self._schedule.for_step(self.steps.upcoming_index).is_sampled
        self._switch(is_sampled, is_sampled, is_sampled)

    def _switch(self, training: bool, validation: bool, without_gradients: bool) -> None:
        if not self.switches.set(training, validation, without_gradients):
            self._context.reporter.skip(self._context.tree.roots[0].sites["output"], "", _ONE_GRAPH)

    def _pause(self) -> None:
        for pause in self._pauses:
            pause()
