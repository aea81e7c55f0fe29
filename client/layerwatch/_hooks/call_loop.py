"""A loop without an optimizer, in which parameters are seen around each call of the model."""

from functools import partial

import torch

from layerwatch._base.stopwatch import now
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.subscriptions import Scaling
from layerwatch._hooks.walk import Named, named_outputs
from layerwatch._hooks.weights import hand_over
from layerwatch._steps.by_calls import StepsByCalls
from layerwatch._steps.loss_scale import UnknownScaleError
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import call_after_reduction, fills_grad
from layerwatch._torch.compiler import never_compile_alone


class CallLoop(Loop):
    """Hands parameters over as a step begins, and their gradients after each backward pass."""

    steps: StepsByCalls

    def __init__(self, context: HookContext, steps: StepsByCalls) -> None:
        super().__init__(context, steps)
        self.on_gradient = self._note_backward
        # The steps that the backward pass under way has reached.
        self._reached: set[int] = set()
        # Of the step that is open. Only the next one's beginning shows that it is over.
        self._open: Moment | None = None

    def begin_pass(self, entry: Layer, has_gradients: bool, inputs: Named) -> tuple[Moment, Plan]:
        begun = self.steps.begun
        moment, plan = super().begin_pass(entry, has_gradients, inputs)
        # A backward pass that raised has not cleared it.
        self._reached.clear()
        if has_gradients and plan.is_sampled and not self.steps.loss_scale.is_unsure:
            self.steps.loss_scale.look()
        if begun != self.steps.begun:
            self._end_step()
            self._open = moment
            if plan.is_sampled:
                hand_over("param", self._context.tree.weights(), plan, moment)
        return moment, plan

    def close(self) -> None:
        self._end_step()

    def _end_step(self) -> None:
        if self._open is not None:
            self.listeners.step_ended(self._open)

    def end_pass(
        self, entry: Layer, moment: Moment, plan: Plan, output: object, is_traced: bool
    ) -> None:
        self._schedule.advance(self.steps.index + 1)
        if is_traced:
            is_sampled = self._schedule.for_step(self.steps.index_of_next_call).is_sampled
            self._switch(is_sampled, is_sampled, is_sampled)
        if plan.is_sampled and torch.is_grad_enabled():
            for _, tensor in named_outputs(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self._note_backward, moment))
        if entry.is_root:
            self._pause()

    @never_compile_alone
    def _note_backward(self, moment: Moment, gradients: object = None) -> None:
        if moment.step not in self._reached and fills_grad():
            self._reached.add(moment.step)
            call_after_reduction(partial(self._after_backward, moment))

    @never_compile_alone
    def _after_backward(self, moment: Moment) -> None:
        started, context, loss_scale = now(), self._context, self.steps.loss_scale
        site = context.tree.roots[0].sites["param_grad"]
        self._reached.discard(moment.step)
        try:
            scale, plan = loss_scale.current(), self._schedule.for_moment(moment)
            loss_scale.end_look()
            scaling = Scaling(None if scale is None else scale.tensor)
            hand_over("param_grad", context.tree.weights(), plan, moment, scaling)
            self._pause()
        except UnknownScaleError as error:
            context.reporter.skip(site, "", str(error))
        except Exception as error:
            context.fail(site, error)
        context.stopwatch.seconds += now() - started
