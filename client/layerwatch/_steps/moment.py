"""The place in a run at which something is measured."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from layerwatch._steps.labels import RowLabels
from layerwatch_proto.messages import Phase


class Request(NamedTuple):
    """One call of a model that is being served."""

    number: int
    label: str | None


@dataclass(eq=False, slots=True)
class MicroBatch:
    """The rows that go through the model together in training. A step has one or several."""

    step: int
    # Its first row's index in the step, and its number of rows, or 0 where it shows none.
    first_row: int
    rows: int
    labels: RowLabels | None
    # Of its first input. A loss is usually a mean over about as many terms.
    elements: int


@dataclass(eq=False, slots=True)
class Moment:
    """The step and phase to which one pass of the model, or one update, belongs."""

    step: int
    # What sampling counts: steps, a step's validation passes, or requests. Where steps rise by
    # one, a step's index is its number.
    index: int
    phase: Phase
    time: float
    is_validation: bool = False
    request: Request | None = None
    # Its values have been seen: a checkpoint recomputes a call, or a closure runs again.
    is_repeat: bool = False
    # Until this monotonic time, the next pass may yet show that `step` is the following one.
    held_until: float = 0.0
    # Of a training pass, if the flight recorder follows it.
    batch: MicroBatch | None = None


class Entry(Protocol):
    """The watched module by which a pass comes in."""

    is_root: bool

    @property
    def phase(self) -> Phase:
        """By the mode that its model is in now."""
