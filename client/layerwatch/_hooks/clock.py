"""Counts steps, and the validation calls within each."""

import threading
import time

from layerwatch._hooks.layers import Layer


class StepClock:
    """A step begins with the first work after the last one's end, and is current till the next."""

    def __init__(self, start_step: int) -> None:
        self.step = start_step
        self.time = time.time()
        self.has_begun = False
        self.is_open = False
        self._is_manual = False
        self._entered: set[Layer] = set()
        self._root_entered = False
        self._validation_calls: dict[Layer, int] = {}
        self._lock = threading.Lock()

    @property
    def upcoming(self) -> int:
        """The step to which the next training call will belong."""
        return self.step + (self.has_begun and not self.is_open and not self._is_manual)

    def begin(self) -> bool:
        """Open a step unless one is open, and say whether this did."""
        if self.is_open:
            return False
        self._move_to(self.upcoming)
        self.has_begun = self.is_open = True
        return True

    def end(self) -> None:
        self.is_open = self.is_open and self._is_manual

    def begin_call(self, layer: Layer) -> tuple[int, bool]:
        """Without an optimizer: the step of this outermost call, and whether the call began it."""
        with self._lock:
            # Calling a part of a model that has just run, such as a head, continues its step.
            if layer in self._entered and (layer.is_root or not self._root_entered):
                self.end()
            began = self.begin()
            self._entered.add(layer)
            self._root_entered |= layer.is_root
            return self.step, began

    def step_of_next_call(self) -> int:
        return self.upcoming + (self.is_open and not self._is_manual)

    def count_validation(self, layer: Layer) -> int:
        with self._lock:
            count = self.validation_calls(layer)
            self._validation_calls[layer] = count + 1
            return count

    def validation_calls(self, layer: Layer) -> int:
        return self._validation_calls.get(layer, 0)

    def set(self, step: int) -> None:
        self._is_manual = True
        if step != self.step:
            self._move_to(step)
            self.is_open = False

    def _move_to(self, step: int) -> None:
        if step != self.step:
            self._validation_calls = {}
        self.step, self.time = step, time.time()
        self._entered, self._root_entered = set(), False
