"""In serving, every call is measured, and a step is a window of time."""

import itertools
import time
from contextvars import ContextVar
from typing import Any

from layerwatch._hooks.layers import Layer
from layerwatch._hooks.observer import Moment, Request
from layerwatch._hooks.timeline import Timeline, phase_of

current_label: ContextVar[str | None] = ContextVar("layerwatch_label", default=None)


class TimelineOfWindows(Timeline):
    def __init__(self, *arguments: Any, seconds: float) -> None:
        self._seconds = seconds
        self._started = time.monotonic()
        self._calls = itertools.count()
        super().__init__(*arguments)

    @property
    def step(self) -> int:
        return self.clock.step + int((time.monotonic() - self._started) / self._seconds)

    def set_step(self, step: int) -> None:
        raise ValueError('`set_step` does not apply to mode="serve", whose steps are time windows')

    def begin_pass(self, layer: Layer, gradients_enabled: bool) -> Moment:
        request = Request(next(self._calls), current_label.get())
        plan = self.schedule.for_step(request.number)
        return Moment(self.step, phase_of(layer), time.time(), plan, request=request)

    def end_pass(self, layer: Layer, moment: Moment, output: Any, traced: bool) -> None:
        for observer in self.schedule.observers:
            observer.request_done(moment)
        self._pause()
