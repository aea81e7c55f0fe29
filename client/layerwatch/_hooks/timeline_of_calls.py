"""Without an optimizer, every call of the model is a step."""

from functools import partial
from typing import Any

import torch
from torch.autograd import Variable

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import now
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.observer import Moment, Scaling
from layerwatch._hooks.timeline import Timeline, by_observer
from layerwatch._hooks.walk import named_outputs


class TimelineOfCalls(Timeline):
    notes_backward = True

    def __init__(self, *arguments: Any, notices: Notices) -> None:
        super().__init__(*arguments)
        self._notices = notices
        self._last_backward = (-1, -1)

    def begin_pass(self, layer: Layer, gradients_enabled: bool) -> Moment:
        step, began = self.clock.begin_call(layer)
        moment = self._moment(layer, step)
        self.switches.training = moment.plan.is_sampled
        if began and moment.plan.is_sampled:
            for observer, weights in by_observer(self._weights(), "param", moment):
                observer.parameters(weights, moment)
        return moment

    def end_pass(self, layer: Layer, moment: Moment, output: Any, traced: bool) -> None:
        self.schedule.advance(self.clock.step + 1)
        if traced:
            self._arm_for(self.clock.step_of_next_call())
        if moment.plan.is_sampled and torch.is_grad_enabled():
            for _, tensor in named_outputs(output):
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(partial(self.note_backward, moment))
        if layer.is_root:
            self._pause()

    def note_backward(self, moment: Moment, gradients: object = None) -> None:
        backward = (torch._C._current_graph_task_id(), moment.step)
        # `autograd.grad`, for which a checkpoint is not valid, leaves no gradient on parameters.
        if backward != self._last_backward and torch.autograd._is_checkpoint_valid():
            self._last_backward = backward
            # Queued twice, so as to follow the callbacks in which DDP and FSDP finish reducing.
            queue = Variable._execution_engine.queue_callback
            queue(lambda: queue(partial(self._after_backward, moment)))

    def _after_backward(self, moment: Moment) -> None:
        started = now()
        try:
            scaling = Scaling(self.loss_scale.value)
            for observer, weights in by_observer(self._weights(), "param_grad", moment):
                observer.parameter_gradients(weights, moment, scaling)
            self._pause()
        except Exception as error:
            self._notices.internal_error(error)
        self.stopwatch.seconds += now() - started
