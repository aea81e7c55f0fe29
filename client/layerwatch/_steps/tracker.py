"""The state that all ways of counting steps share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from layerwatch._steps.loss_scale import LossScale
from layerwatch._steps.moment import Entry, Moment
from layerwatch_proto.messages import Phase

# The tensors that a pass was given, with their names.
Inputs = Sequence[tuple[str, Tensor]]


class StepTracker(ABC):
    """Knows a run's step, and the phase and loss scale of each pass. The program's threads ask.

    A step begins with the first work after the last one's end, and is current until the next.
    """

    def __init__(self, start_step: int, loss_scale: LossScale) -> None:
        self.loss_scale = loss_scale
        self.index = start_step
        # That of the step to which the next training pass will belong.
        self.upcoming_index = start_step
        self.is_open, self.is_between_steps = False, True
        # Steps so far, by which anyone can tell that another has begun.
        self.begun = 0
        # The lowest step that was taken, and not only begun or logged at.
        self.first_taken: int | None = None
        self._step, self._length = start_step, 1
        self._time = time.time()
        self._is_manual = self._rose_by_one = False

    @abstractmethod
    def begin_pass(self, entry: Entry, has_gradients: bool, inputs: Inputs) -> Moment:
        """An outermost call of a watched module begins."""

    @property
    def step(self) -> int:
        return self._step

    @property
    def last_step(self) -> int | None:
        """None if no step has begun."""
        return self.step if self.begun else None

    def moment(self, phase: Phase) -> Moment:
        return Moment(self._step, self.index, phase, self._time)

    def metric_moment(self) -> Moment:
        return Moment(self.step, self.index, "train", time.time())

    def begin_step(self) -> None:
        """Unless one is open."""
        if not self.is_open:
            ahead = self.upcoming_index - self.index
            self._move_to(self._step + ahead, self.index + ahead)
            self.is_open, self.is_between_steps, self.begun = True, False, self.begun + 1

    def end_step(self) -> None:
        if self.is_open and self.first_taken is None:
            self.first_taken = self._step
        if self.is_open and not self._is_manual:
            self.upcoming_index, self._length = self.index + self._length, 1
            self.is_open, self.is_between_steps = False, True

    def count_twice(self) -> None:
        """The open step turns out to hold two of the program's. Later ones keep their numbers."""
        self._length = 2

    def set_step(self, step: int) -> None:
        """From now on, only this call changes the step."""
        self.settle()
        if self.first_taken is not None:
            self.first_taken = min(self.first_taken, step)
        elif self._is_manual and step > self._step:
            self.first_taken = self._step
        is_first, self._is_manual = not self._is_manual and not self.begun, True
        self.is_between_steps, self.upcoming_index = False, self.index
        if step == self._step:
            return
        # A jump in steps that rise by one, as to an epoch's first, keeps their rule. Steps that
        # always jump, as counts of tokens do, are sampled by their order.
        rises_by_one = step == self._step + 1
        is_by_number = rises_by_one or self._rose_by_one or is_first or step < self._step
        self._move_to(step, step if is_by_number else self.index + 1)
        self._rose_by_one, self.is_open = rises_by_one and not is_first, False

    def settle(self) -> None:  # noqa: B027
        """Let every pass so far keep the step that it has."""

    def _move_to(self, step: int, index: int) -> None:
        self._step, self._time = step, time.time()
        self.index = self.upcoming_index = index
