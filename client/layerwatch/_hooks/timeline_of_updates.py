"""With an optimizer, a step ends when the last optimizer steps or its scaler skips it."""

import weakref
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from layerwatch._base.notices import Notices, is_deliberate
from layerwatch._base.stopwatch import now
from layerwatch._hooks.gradient_audit import GradientAudit
from layerwatch._hooks.layers import Layer, Weight
from layerwatch._hooks.loss_scale import calling_scaler
from layerwatch._hooks.observer import Moment, Scaling
from layerwatch._hooks.timeline import Timeline, by_observer, phase_of
from layerwatch_proto.messages import LEARNING_RATE_PREFIX, LOSS_SCALE, SKIPPED

_StepArguments = tuple[tuple[Any, ...], dict[str, Any]]

_SUSPICIOUS_PASSES = 1000
_NO_STEPS = (
    f"{_SUSPICIOUS_PASSES} training passes without an optimizer step, which all count as one step. "
    "If the optimizer wraps another, as SAM does, give `watch` the one whose `step` is called."
)
_UNANNOUNCED_SCALER = (
    "found a GradScaler that `watch` was not given, and follows it from now on. The `grad_output` "
    "records up to here include its scale, and steps that it skipped were not counted: "
    "pass `scaler=` to `watch`."
)


@dataclass
class _Update:
    """A call of an optimizer's `step` that is under way."""

    # A subclass that calls `super().step()` runs the hooks again, inside its own call.
    depth: int = 1
    in_closure: bool = False
    finishers: list[Callable[[], None]] = field(default_factory=list)


class TimelineOfUpdates(Timeline):
    counts_validation = True

    def __init__(
        self,
        *arguments: Any,
        optimizers: Sequence[Optimizer],
        notices: Notices,
    ) -> None:
        super().__init__(*arguments)
        self._notices = notices
        self._passes = 0
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self._last_id = id(optimizers[-1])
        self._other_ids = {id(optimizer) for optimizer in optimizers[:-1]}
        self._updates: dict[int, _Update] = {}
        # Whether the last optimizer has stepped since the scaler last updated.
        self._has_stepped = False
        self._audit = GradientAudit(self._fact_now, self._notices)
        # A compiled optimizer must not trace the hooks.
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [optimizer.register_step_pre_hook(before) for optimizer in optimizers]
        self._handles += [optimizer.register_step_post_hook(after) for optimizer in optimizers]

    def begin_pass(self, layer: Layer, gradients_enabled: bool) -> Moment:
        if gradients_enabled:
            self._begin_step()
            self._passes += layer.is_root
            if self._passes == _SUSPICIOUS_PASSES:
                self._notices.warn("no steps", _NO_STEPS)
            # An update that is not in its closure here was cut short by an exception.
            if self._updates:
                self._updates = {
                    key: each for key, each in self._updates.items() if each.in_closure
                }
        elif phase_of(layer) == "eval":
            plan = self.schedule.for_validation(self.clock.count_validation(layer))
            self.switches.validation = plan.is_sampled
            return Moment(self.step, "eval", self.clock.time, plan, is_validation=True)
        moment = self._moment(layer, self.clock.step)
        switches = self.switches
        switches.training = switches.validation = switches.current = moment.plan.is_sampled
        return moment

    def end_pass(self, layer: Layer, moment: Moment, output: Any, traced: bool) -> None:
        calls = self.clock.validation_calls(layer)
        self.switches.validation = self.schedule.for_validation(calls).is_sampled
        if traced:
            # No hook will tell if the scaler skips this step, so the next one may come unannounced.
            self._arm_for(self.clock.upcoming, or_next=bool(self.loss_scale.scaler))
        if moment.is_validation and moment.plan.is_sampled and layer.is_root:
            self._pause()

    def unhook(self) -> None:
        self._audit.stop_watching_for_carry()
        for handle in self._handles:
            handle.remove()

    def parameter_groups(self) -> dict[int, int]:
        """The number of each parameter's group, by the parameter's id."""
        groups = enumerate(self._groups())
        return {id(parameter): number for number, group in groups for parameter in group["params"]}

    def _begin_step(self) -> None:
        if self.loss_scale.scaler is not None:
            self.settle()
        self.clock.begin()

    def settle(self) -> None:
        if not self.loss_scale.was_stepped(self._other_ids):
            return
        was_skipped, self._has_stepped = not self._has_stepped, False
        if was_skipped:
            moment = self._moment(self._layers[0], self.step)
            self._fact(SKIPPED, 1.0, moment)
            if moment.plan.is_sampled:
                self._observe_parameters(self._last_id, moment)
            self._end_step()

    def _end_step(self) -> None:
        self.clock.end()
        self.on_step_end()
        self._passes = 0
        upcoming = self.clock.upcoming
        if self.schedule.dense_steps_wanted:
            self.schedule.advance(upcoming)
        self._arm_for(upcoming)
        self._audit.stop_watching_for_carry()
        if self.switches.training and self.schedule.for_step(upcoming).is_recorded:
            self._audit.watch_for_carry(self._alive())
        self._pause()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _StepArguments | None:
        started = now()
        try:
            if update := self._updates.get(id(optimizer)):
                update.depth += 1
                return None
            update = self._updates[id(optimizer)] = _Update()
            self._begin_step()
            # The hook's `args` begin with the optimizer itself.
            if len(args) > 1 and callable(args[1]):
                return (args[0], self._watched(args[1], optimizer, update), *args[2:]), kwargs
            if callable(closure := kwargs.get("closure")):
                return args, kwargs | {"closure": self._watched(closure, optimizer, update)}
            self._before_update(optimizer, update)
        except Exception as error:
            if is_deliberate(error):
                del self._updates[id(optimizer)]
            self._notices.internal_error(error)
        finally:
            self.stopwatch.seconds += now() - started
        return None

    def _watched(
        self, closure: Callable[..., Any], optimizer: Optimizer, update: _Update
    ) -> Callable[..., Any]:
        """The gradients exist only once the closure has run for the first time."""
        is_first = True

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            nonlocal is_first
            update.in_closure = True
            try:
                loss = closure(*args, **kwargs)
            finally:
                update.in_closure = False
            was_first, is_first, started = is_first, False, now()
            try:
                if was_first:
                    self._before_update(optimizer, update)
                else:
                    self._check_again(optimizer)
            except Exception as error:
                self._notices.internal_error(error)
            self.stopwatch.seconds += now() - started
            return loss

        return evaluate

    def _check_again(self, optimizer: Optimizer) -> None:
        moment = self._moment(self._layers[0], self.step)
        weights = self._weights_of(id(optimizer)) if moment.plan.is_sampled else []
        for observer, chosen in by_observer(weights, "param_grad", moment):
            if observer.is_check:
                observer.parameter_gradients(chosen, moment, Scaling())

    def _before_update(self, optimizer: Optimizer, update: _Update) -> None:
        # GradScaler leaves these on a fused optimizer, which unscales or skips by itself.
        state = vars(optimizer)
        found_inf = state.get("found_inf")
        if found_inf is not None and id(optimizer) == self._last_id:
            self._fact_now(SKIPPED, found_inf)
        if not self.schedule.for_step(self.clock.step).is_sampled:
            self._audit.recheck_gradientless()
            return
        scaling = Scaling(state.get("grad_scale"), found_inf)
        moment = self._moment(self._layers[0], self.step)
        if self.loss_scale.scaler is None and (scaler := calling_scaler()):
            self.loss_scale.follow(scaler)
            self._has_stepped = False
            self._notices.warn("scaler", _UNANNOUNCED_SCALER)
            if self.loss_scale.value is not None:
                self._fact(LOSS_SCALE, self.loss_scale.value, moment)
        weights = self._observe_parameters(id(optimizer), moment)
        optimized = self.parameter_groups().keys()
        takers = by_observer(weights, "param_grad", moment)
        if not any(observer.is_recorder for observer, _ in takers):
            self._audit.recheck_gradientless()
        # The recorder comes first, so that a check which raises leaves its evidence.
        for observer, chosen in sorted(takers, key=lambda taker: not taker[0].is_recorder):
            observer.parameter_gradients(chosen, moment, scaling)
            for layer, fact in self._audit.facts(chosen, optimized) if observer.is_recorder else ():
                observer.fact(fact, 1.0, moment, layer)
        updated = self._updated_here(weights, optimized, moment)
        for observer, chosen in by_observer(updated, "update", moment):
            if finisher := observer.update(chosen, moment, scaling):
                update.finishers.append(finisher)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        update = self._updates.get(id(optimizer))
        if update is not None and update.depth > 1:
            update.depth -= 1
            return
        self._updates.pop(id(optimizer), None)
        started = now()
        try:
            try:
                for finish in update.finishers if update else ():
                    finish()
            finally:
                if id(optimizer) == self._last_id:
                    self._has_stepped = True
                    self._end_step()
        except Exception as error:
            self._notices.internal_error(error)
        self.stopwatch.seconds += now() - started

    def _weights_of(self, optimizer_id: int) -> list[Weight]:
        """The last optimizer also answers for the parameters that belong to none."""
        weights = self._weights()
        if self._other_ids:
            owners = {
                id(parameter): id(optimizer)
                for optimizer in self._alive()
                for group in optimizer.param_groups
                for parameter in group["params"]
            }
            last = self._last_id
            weights = [w for w in weights if owners.get(id(w.parameter), last) == optimizer_id]
        return weights

    def _observe_parameters(self, optimizer_id: int, moment: Moment) -> list[Weight]:
        weights = self._weights_of(optimizer_id)
        if optimizer_id == self._last_id and moment.plan.is_recorded:
            for index, group in enumerate(self._groups()):
                if group.get("lr") is not None:
                    self._fact(f"{LEARNING_RATE_PREFIX}{index}", group["lr"], moment)
        for observer, chosen in by_observer(weights, "param", moment):
            observer.parameters(chosen, moment)
        return weights

    def _updated_here(
        self, weights: list[Weight], optimized: Set[int], moment: Moment
    ) -> list[Weight]:
        """An optimizer that holds master copies changes the model only later, out of sight."""
        outside = [
            w for w in weights if id(w.parameter) not in optimized and w.parameter.requires_grad
        ]
        if not outside or optimized <= {id(weight.parameter) for weight in self._weights()}:
            return weights
        for layer, name, _ in outside:
            for observer in moment.plan[layer.sites["update"]]:
                observer.skipped(layer.sites["update"], name, "the optimizer holds other tensors")
        return [w for w in weights if id(w.parameter) in optimized or not w.parameter.requires_grad]

    def _fact(self, name: str, value: float | torch.Tensor, moment: Moment) -> None:
        for observer in self.schedule.observers:
            observer.fact(name, value, moment)

    def _fact_now(self, name: str, value: float | torch.Tensor) -> None:
        self._fact(name, value, self._moment(self._layers[0], self.step))

    def _alive(self) -> list[Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._alive() for group in optimizer.param_groups]
