"""A timeline says to which step and phase each pass of the model belongs."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from layerwatch._base.stopwatch import Stopwatch
from layerwatch._hooks.clock import StepClock
from layerwatch._hooks.compiled import Switches
from layerwatch._hooks.layers import Layer, Weight
from layerwatch._hooks.loss_scale import LossScale
from layerwatch._hooks.observer import Moment, Observer
from layerwatch._hooks.schedule import Schedule
from layerwatch_proto.messages import Phase, RecordKind


class Timeline(ABC):
    counts_validation = False
    notes_backward = False

    def __init__(
        self,
        layers: list[Layer],
        schedule: Schedule,
        start_step: int,
        loss_scale: LossScale,
        stopwatch: Stopwatch,
    ) -> None:
        self.stopwatch = stopwatch
        self.schedule = schedule
        self.clock = StepClock(start_step)
        self.loss_scale = loss_scale
        self.switches = Switches()
        self._layers = layers
        self._pauses = [o.pause for o in schedule.observers if type(o).pause is not Observer.pause]
        self.on_step_end: Callable[[], None] = lambda: None
        self._arm_for(start_step)

    @abstractmethod
    def begin_pass(self, layer: Layer, gradients_enabled: bool) -> Moment:
        """An outermost call of a watched module begins."""

    def end_pass(self, layer: Layer, moment: Moment, output: Any, traced: bool) -> None:  # noqa: B027
        """It ends. Inside a graph, this is the last chance to choose the next pass's graph."""

    def note_backward(self, moment: Moment) -> None:  # noqa: B027
        """A backward pass has reached a tensor of that moment."""

    def settle(self) -> None:  # noqa: B027
        """Tell the observers what could only be known in hindsight."""

    def unhook(self) -> None:  # noqa: B027
        """Take off any hooks of the timeline's own."""

    @property
    def step(self) -> int:
        return self.clock.step

    @property
    def last_step(self) -> int | None:
        """None if no step has begun."""
        return self.step if self.clock.has_begun else None

    def set_step(self, step: int) -> None:
        self.settle()
        if step != self.step:
            self.schedule.advance(step)
        self.clock.set(step)
        self._arm_for(step)
        self.switches.validation = True

    def recomputation(self, layer: Layer) -> Moment:
        """Checkpointing repeats a pass, whose values have been seen but maybe not its gradients."""
        plan = self.schedule.for_recomputation(self.step)
        return Moment(self.step, phase_of(layer), self.clock.time, plan)

    def metric_moment(self) -> Moment:
        step = self.step
        return Moment(step, "train", time.time(), self.schedule.for_step(step))

    def _moment(self, layer: Layer, step: int) -> Moment:
        return Moment(step, phase_of(layer), self.clock.time, self.schedule.for_step(step))

    def _arm_for(self, step: int, or_next: bool = False) -> None:
        for_step, switches = self.schedule.for_step, self.switches
        switches.training = for_step(step).is_sampled or (or_next and for_step(step + 1).is_sampled)
        switches.current = for_step(self.clock.step).is_sampled

    def _weights(self) -> list[Weight]:
        """Read afresh, as `Layer.own_parameters` does."""
        return [
            Weight(layer, name, parameter)
            for layer in self._layers
            if (module := layer.module()) is not None
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]

    def _pause(self) -> None:
        for pause in self._pauses:
            pause()


def phase_of(layer: Layer) -> Phase:
    root = layer.root.module()
    return "train" if root is None or root.training else "eval"


def by_observer(
    weights: Sequence[Weight], kind: RecordKind, moment: Moment
) -> list[tuple[Observer, list[Weight]]]:
    """Who wants which parameters now. A tied one goes under the first layer that is wanted."""
    plan = moment.plan
    takers = [plan[weight.layer.sites[kind]] for weight in weights]
    if len(set(takers)) == 1 and len({id(weight.parameter) for weight in weights}) == len(weights):
        return [(observer, list(weights)) for observer in takers[0]]
    chosen: dict[Observer, dict[int, Weight]] = defaultdict(dict)
    for weight, observers in zip(weights, takers, strict=True):
        for observer in observers:
            chosen[observer].setdefault(id(weight.parameter), weight)
    return [(observer, list(distinct.values())) for observer, distinct in chosen.items()]
