"""Tells the passes between two steps that lead into the next from those that follow the last.

A teacher's pass and a validation pass look alike as they run. Two things tell them apart: a pass
leads if training goes on with its batch, or if the loop opened with it and has repeated it before
every step since. What is learnt decides the sampling of the passes to come, and the latest pass is
held back for a moment, so that its own step can still be put right.
"""

import time
import weakref
from typing import NamedTuple

from torch import Tensor

from layerwatch._steps.moment import Entry, Moment
from layerwatch._steps.tracker import Inputs
from layerwatch_proto.messages import Phase

_HOLD_SECONDS = 5.0
_COMPARED_TENSORS = 4
_Batch = list[weakref.ref[Tensor]]


class PassKind(NamedTuple):
    """What is alike in the passes that one line of a loop makes."""

    entry: Entry
    phase: Phase
    has_gradients: bool


class LeadingPasses:
    """The kinds of pass that lead in this loop, as learnt from the gaps between its steps."""

    def __init__(self) -> None:
        # True for a kind that has shown it by its batch, and so need not come in every gap.
        self.kinds: dict[PassKind, bool] = {}
        self._latest: dict[PassKind, tuple[Moment, _Batch]] = {}
        self._trained_on: _Batch = []

    @property
    def has_seen_gradients(self) -> bool:
        return any(kind.has_gradients for kind in list(self._latest))

    def note(self, kind: PassKind, moment: Moment, inputs: Inputs, may_move: bool) -> None:
        if earlier := self._latest.get(kind):
            earlier[0].held_until = 0.0
        if may_move:
            moment.held_until = time.monotonic() + _HOLD_SECONDS
        self._latest[kind] = moment, _batch_of(inputs)

    def on_first_pass(self, step: int, inputs: Inputs, is_first_step: bool) -> None:
        """A training pass with these inputs has begun this step."""
        batch, previous = _batch_of(inputs), self._trained_on
        self._trained_on = batch
        if not (self._latest or self.kinds):
            return
        kinds = {kind: True for kind, is_shown in self.kinds.items() if is_shown}
        for kind, (moment, own) in list(self._latest.items()):
            is_next, is_previous = _overlap(own, batch), _overlap(own, previous)
            if is_next and not is_previous:
                moment.step, kinds[kind] = step, True
            elif is_previous and not is_next:
                kinds.pop(kind, None)
            elif is_first_step or kind in self.kinds:
                kinds.setdefault(kind, False)
        self.kinds = kinds
        self.settle()
        self._latest = {}

    def on_bare_update(self, step: int) -> bool:
        """An update has begun this step. Says whether passes taken for validation had trained."""
        trained = [m for kind, (m, _) in list(self._latest.items()) if kind.has_gradients]
        for moment in trained:
            moment.step, moment.is_validation = step, False
        self.settle()
        self._latest = {}
        return bool(trained)

    def settle(self) -> None:
        for moment, _ in list(self._latest.values()):
            moment.held_until = 0.0


def _batch_of(inputs: Inputs) -> _Batch:
    # A weak reference to a parameter would keep `swap_tensors` from working.
    batch = []
    for _, tensor in inputs[:_COMPARED_TENSORS]:
        if type(tensor) is Tensor:
            batch.append(weakref.ref(tensor))
    return batch


def _overlap(first: _Batch, second: _Batch) -> bool:
    """By the references, which are one object for one tensor, and outlive it."""
    return any(a is b for a in first for b in second)
