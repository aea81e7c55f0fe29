"""Steps in serving."""

import itertools
import time

from layerwatch._steps.labels import current_labels
from layerwatch._steps.loss_scale import LossScale
from layerwatch._steps.moment import Entry, Moment, Request
from layerwatch._steps.tracker import Inputs, StepTracker


class StepsByTime(StepTracker):
    """Counts each window of time as a step, and each call of the model as a request."""

    def __init__(self, start_step: int, loss_scale: LossScale, seconds: float) -> None:
        super().__init__(start_step, loss_scale)
        self.first_taken = start_step
        self._seconds = seconds
        self._started = time.monotonic()
        self._requests = itertools.count()

    @property
    def step(self) -> int:
        return self._step + int((time.monotonic() - self._started) / self._seconds)

    def set_step(self, step: int) -> None:
        raise ValueError('`set_step` does not apply to mode="serve", whose steps are time windows')

    def begin_pass(self, entry: Entry, has_gradients: bool, inputs: Inputs) -> Moment:
        labels = current_labels.get()
        request = Request(next(self._requests), labels.text if labels else None)
        return Moment(self.step, request.number, entry.phase, time.time(), request=request)
