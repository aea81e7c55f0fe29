"""A loop with optimizers, whose steps end when the last of them steps or its scaler skips it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from layerwatch._base.notices import is_deliberate
from layerwatch._base.stopwatch import now
from layerwatch._hooks import any_optimizer
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.optimizers import Member, Optimizers
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.step_ender import StepEnder
from layerwatch._hooks.subscriptions import FinishUpdate, Scaling
from layerwatch._hooks.updates import Updates
from layerwatch._hooks.walk import Named
from layerwatch._hooks.weights import UNSCALED
from layerwatch._steps.by_updates import StepsByUpdates
from layerwatch._steps.moment import Moment
from layerwatch._torch.compiler import outside_graphs
from layerwatch_proto.messages import SKIPPED

_StepArguments = tuple[tuple[Any, ...], dict[str, Any]]

_SUSPICIOUS_PASSES = 1000
_NO_STEPS = (
    f"{_SUSPICIOUS_PASSES} training passes without an optimizer step, which all count as one step. "
    "If the weights are updated in another way, call `run.set_step`, or give `watch` no optimizer."
)


@dataclass(slots=True)
class _StepCall:
    """A call of an optimizer's `step` that is under way."""

    member: Member
    # Those of the update, once the weights before it have been handed over.
    finishers: list[FinishUpdate] | None
    # A subclass that calls `super().step()` runs the hooks again, inside its own call.
    depth: int = 1
    is_in_closure: bool = False
    scaling: Scaling = UNSCALED
    # DeepSpeed makes one update of several calls.
    ends_update: bool = True


class UpdateLoop(Loop):
    """Hooks the optimizers' `step`, and hands parameters over around it."""

    steps: StepsByUpdates

    def __init__(self, context: HookContext, steps: StepsByUpdates, optimizers: Optimizers) -> None:
        super().__init__(context, steps)
        self._optimizers = optimizers
        self._ender = StepEnder(optimizers)
        self._updates = Updates(context, steps, optimizers)
        subscriptions = context.schedule.subscriptions
        self._step_ends = [(each, each.on_step_end) for each in subscriptions if each.on_step_end]
        self._update_listeners = [each.on_update for each in subscriptions if each.on_update]
        self._gate = next((each.gate for each in subscriptions if each.gate), None)
        # Any optimizer that steps inside it, as SAM's base does, is part of it.
        self._call: _StepCall | None = None
        self._passes = self._steps_begun = 0
        # Whether a step has ended by an update since the scaler last updated.
        self._has_stepped = False
        # Whether the subscriptions have been told of a sampled step, and not yet of its end.
        self._has_announced = False
        self._handles: dict[Member, RemovableHandle] = {}
        any_optimizer.listen(self)

    def begin_pass(self, entry: Layer, has_gradients: bool, inputs: Named) -> tuple[Moment, Plan]:
        steps = self.steps
        if self.is_waiting or steps.loss_scale.is_possible:
            self.settle(entry.phase == "eval" and not has_gradients)
        moment = steps.begin_pass(entry, has_gradients, inputs)
        if (entries := self._ender.entries) is not None:
            entries[entry] = has_gradients or entries.get(entry, False)
        if moment.is_validation:
            plan = self._schedule.for_validation(moment.index)
        else:
            plan = self._schedule.for_step(moment.index)
            if has_gradients:
                self._begin_training_pass(entry, plan)
        if self.switches.traced:
            self._switch(plan.is_sampled, plan.is_sampled, plan.is_sampled)
        return moment, plan

    def end_pass(
        self, entry: Layer, moment: Moment, plan: Plan, output: object, is_traced: bool
    ) -> None:
        if is_traced:
            self._switch_for_next_pass(entry)
        if self._gate and self.steps.loss_scale.is_possible and not moment.is_validation:
            self._gate.after_scaled_pass()
        if moment.is_validation and plan.is_sampled and entry.is_root:
            self._pause()

    def set_step(self, step: int) -> None:
        self._passes = 0
        super().set_step(step)
        if not self.steps.is_open:
            self._announce_next_step()

    def settle(self, is_validating: bool = False) -> None:
        if self.is_waiting:
            self.is_waiting = False
            self._updates.finish_late(is_validating)
        if self.steps.loss_scale.is_possible:
            self._notice_overflow()

    def close(self) -> None:
        for handle in list(self._handles.values()):
            handle.remove()
        any_optimizer.stop_listening(self)
        for _, tell in self._step_ends:
            tell(False)

    def _fail(self, error: Exception) -> None:
        if is_deliberate(error):
            self._call = None
        self._context.fail(self._context.tree.roots[0].sites["update"], error)

    def _begin_training_pass(self, entry: Layer, plan: Plan) -> None:
        if self._steps_begun != self.steps.begun:
            self._begin_step(plan)
        self._passes += entry.is_root
        if self._passes == _SUSPICIOUS_PASSES:
            self._context.notices.warn("no steps", _NO_STEPS)
        # A `step` that is not in its closure here was cut short by an exception.
        if self._call is not None and not self._call.is_in_closure:
            self._call = None
            if self._gate is not None:
                self._gate.after()

    def _begin_step(self, plan: Plan) -> None:
        self._steps_begun = self.steps.begun
        if plan.is_sampled or self.steps.loss_scale.is_looking:
            self.steps.loss_scale.look()
        if plan.is_sampled:
            self._updates.begin_step()

    def _notice_overflow(self) -> None:
        stepped = self.steps.loss_scale.take_stepped(self._optimizers.by_id)
        if stepped and stepped - self._optimizers.ids_that_end_no_step():
            was_skipped, self._has_stepped = not self._has_stepped, False
            if was_skipped:
                self._updates.note_overflow()
                self._end_step()
                if self._gate is not None:
                    self._gate.overflowed()

    def _end_step(self) -> None:
        steps = self.steps
        self.listeners.step_ended(steps.moment("train"))
        steps.end_step()
        self.leave_pass()
        self._passes = 0
        if steps.is_between_steps and self._schedule.dense_steps_wanted:
            self._schedule.advance(steps.upcoming_index)
        if self.switches.traced:
            self._switch_for_next_pass()
        self._announce_next_step()
        for pause in self._pauses:
            pause()

    def _announce_next_step(self) -> None:
        plan = self._schedule.for_step(self.steps.upcoming_index)
        if plan.is_sampled or self._has_announced:
            self._has_announced = plan.is_sampled
            for subscription, tell in self._step_ends:
                tell(subscription in plan.due)

    def _switch_for_next_pass(self, entry: Layer | None = None) -> None:
        steps, schedule = self.steps, self._schedule
        current = schedule.for_step(steps.index).is_sampled
        training = schedule.for_step(steps.upcoming_index).is_sampled
        # No hook will tell if the scaler skips this step, so the next one may come unannounced.
        if steps.is_open and steps.loss_scale.is_possible:
            training |= schedule.for_step(steps.index + 1).is_sampled
        leading = training and steps.has_leading_passes
        passes = 0 if entry is None else steps.validation_passes(entry)
        self._switch(
            training, leading or schedule.for_validation(passes).is_sampled, leading or current
        )

    def before_any_step(self, optimizer: Optimizer) -> None:
        """The work waits for a hook of the optimizer's own, which runs after the program's."""
        member = self._optimizers.by_id.get(id(optimizer))
        if member in self._handles and member.optimizer() is optimizer:
            return
        try:
            if (self._call is None or self._call.is_in_closure) and not self.is_paused():
                self._hook(optimizer)
        except Exception as error:
            self._fail(error)

    def _hook(self, optimizer: Optimizer) -> None:
        if (member := self._optimizers.find_or_adopt(optimizer, self.steps.begun)) is None:
            return
        for replaced in self._handles.keys() - self._optimizers.members:
            self._handles.pop(replaced).remove()
        self._handles[member] = optimizer.register_step_pre_hook(
            outside_graphs(partial(self._before_step, member))
        )

    def _before_step(
        self, member: Member, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _StepArguments | None:
        started = now()
        try:
            if (call := self._call) is not None:
                call.depth += call.member is member
                return None
            if self.is_paused():
                return None
            # The hook's `args` begin with the optimizer itself.
            is_positional = len(args) > 1 and callable(args[1])
            closure = args[1] if is_positional else kwargs.get("closure")
            if (
                not (self.steps.is_open and member.ends_step)
                or member.wrapper
                or self._ender.entries is not None
                or self.steps.loss_scale.is_possible
            ):
                self._find_step(member, callable(closure))
            call = self._call = _StepCall(member, member.early)
            member.early = None
            if member.masters is not None:
                call.ends_update = member.masters.is_last_call(optimizer)
                # Its optimizer for offloading unscales and clips by itself.
                if factor := kwargs.get("grad_scale"):
                    call.scaling = Scaling(torch.tensor(1 / factor, device="cpu"))
            if not callable(closure):
                self._before_update(call, optimizer)
                return None
            watched = self._watched(closure, call, optimizer)
            if is_positional:
                return (args[0], watched, *args[2:]), kwargs
            return args, kwargs | {"closure": watched}
        except Exception as error:
            self._fail(error)
        finally:
            self._context.stopwatch.seconds += now() - started
        return None

    def _find_step(self, member: Member, has_closure: bool) -> None:
        """Of an update that does more than end the step that is open."""
        steps = self.steps
        # A wrapper's other optimizers are part of the same update.
        is_new_update = member.wrapper is None or member.stepped_at == steps.begun
        if is_new_update and not self._updates.is_found_late(member):
            self.settle()
        if self._ender.before_update(member, steps.begun):
            steps.count_twice()
        # One that follows the last, with no pass between them, shares its step.
        is_again = member.stepped_at == steps.begun and member.wrapper is None
        shares_step = steps.begun and steps.is_between_steps and not steps.may_have_trained
        if has_closure or is_again or not shares_step:
            steps.begin_update()
            if self._steps_begun != steps.begun:
                self._begin_step(self._schedule.for_step(steps.index))

    def _watched(
        self, closure: Callable[..., Any], call: _StepCall, optimizer: Optimizer
    ) -> Callable[..., Any]:
        """The gradients exist only once the closure has run for the first time."""
        is_first = True
        # Only torch's own are known to leave the weights alone until then.
        if call.finishers is None and not type(optimizer).__module__.startswith("torch."):
            call.finishers = self._updates.take_weights_unless_lazy(call.member)

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            call.is_in_closure = True
            try:
                loss = closure(*args, **kwargs)
            except BaseException:
                self._call = None
                raise
            finally:
                call.is_in_closure = False
            was_first, is_first = is_first, False
            self._after_closure(call, optimizer, was_first)
            return loss

        return evaluate

    @outside_graphs
    def _after_closure(self, call: _StepCall, optimizer: Optimizer, was_first: bool) -> None:
        started = now()
        try:
            if was_first:
                self._before_update(call, optimizer)
            else:
                self._updates.hand_over_gradients(call.member, UNSCALED, is_repeat=True)
        except Exception as error:
            self._fail(error)
        self._context.stopwatch.seconds += now() - started

    def _before_update(self, call: _StepCall, optimizer: Optimizer) -> None:
        member, updates, loss_scale = call.member, self._updates, self.steps.loss_scale
        # GradScaler leaves these on a fused optimizer, which unscales or skips by itself.
        if "found_inf" in (state := optimizer.__dict__):
            call.scaling = Scaling(state.get("grad_scale"), state["found_inf"])
            if member.ends_step and call.scaling.found_inf is not None:
                self._context.reporter.fact(SKIPPED, call.scaling.found_inf, updates.moment())
        for listener in self._update_listeners:
            listener()
        self.listeners.update_began(self.steps.moment("train"))
        is_sampled = self._schedule.for_step(self.steps.index).is_sampled
        if is_sampled or (loss_scale.is_possible and loss_scale.is_unsure):
            loss_scale.note_update()
        try:
            if is_sampled:
                if call.finishers is None:
                    call.finishers = updates.take_weights(member)
                updates.hand_over_gradients(member, call.scaling)
        except Exception as error:
            self._fail(error)
        # Even after an error, since the other ranks wait for this one's verdict.
        gate = self._gate
        if gate and (flag := gate.before(optimizer, call.scaling, updates.moment())) is not None:
            call.scaling = call.scaling._replace(found_inf=flag)

    def after_any_step(self, optimizer: Optimizer) -> None:
        call = self._call
        if call is None or call.member.optimizer() is not optimizer:
            return
        call.depth -= 1
        if call.depth:
            return
        started, self._call, member, loss_scale = now(), None, call.member, self.steps.loss_scale
        member.stepped_at = self.steps.begun
        try:
            try:
                if self._gate is not None:
                    self._gate.after()
                if call.finishers:
                    self._updates.finish(member, call.finishers, call.scaling)
                    self.is_waiting = bool(self._updates.late)
            finally:
                if member.ends_step and call.ends_update:
                    if loss_scale.is_possible or loss_scale.is_looking:
                        loss_scale.end_look()
                        loss_scale.is_idle = loss_scale.is_scaled
                        self._has_stepped = loss_scale.is_scaled
                    self._end_step()
        except Exception as error:
            self._fail(error)
        self._context.stopwatch.seconds += now() - started
