"""Steps without an optimizer."""

import threading

from layerwatch._steps.loss_scale import LossScale
from layerwatch._steps.moment import Entry, Moment
from layerwatch._steps.tracker import Inputs, StepTracker


class StepsByCalls(StepTracker):
    """Counts every call of the model as a step."""

    def __init__(self, start_step: int, loss_scale: LossScale) -> None:
        super().__init__(start_step, loss_scale)
        self._entered: set[Entry] = set()
        self._has_entered_root = False
        self._lock = threading.RLock()

    @property
    def index_of_next_call(self) -> int:
        return self.upcoming_index + (self.is_open and not self._is_manual)

    def begin_pass(self, entry: Entry, has_gradients: bool, inputs: Inputs) -> Moment:
        with self._lock:
            # Calling a part of a model that has just run, such as a head, continues its step.
            if entry in self._entered and (entry.is_root or not self._has_entered_root):
                self.end_step()
            self.begin_step()
            self._entered.add(entry)
            self._has_entered_root |= entry.is_root
            return self.moment(entry.phase)

    def _move_to(self, step: int, index: int) -> None:
        super()._move_to(step, index)
        self._entered, self._has_entered_root = set(), False
