"""A signal is something that layerwatch derives from a tensor, besides its statistics."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._recording.buffer import RowTable
from layerwatch._steps.moment import Moment, Request
from layerwatch_proto.messages import Detail, OddCall, Welcome
from layerwatch_proto.parts import Array, Parts

# Gets a tensor that has just been measured, with its name, its series and the ids of its rows.
Reader = Callable[[str, Tensor, int, list[int], Moment], None]


@dataclass
class Converted:
    """The contents of the buffers that the sender has taken, to which signals add."""

    parts: Parts
    # The request of each part, and those that have returned.
    requests: Array
    finished_requests: list[Request]
    current_step: int
    is_flush: bool
    details: list[Detail] = field(default_factory=list)
    calls: list[OddCall] = field(default_factory=list)
    # The series of the inputs that have held one cell of a single row.
    single_cells: set[int] = field(default_factory=set)
    # By request: how far it lies from the usual ones. Odd from 1 on.
    oddness: dict[int, float] = field(default_factory=dict)
    # The requests that the model's hidden features show to be unfamiliar, with their scores.
    unfamiliar: dict[int, float] = field(default_factory=dict)


class Signal:
    """Reads a few elements on the program's thread, and does its arithmetic on the sender's."""

    def reader(self, site: Site) -> Reader | None:
        """It is called with the buffers' lock held, and leaves notes in the open buffer."""
        return None

    def derive(self, notes: list[Any], table: RowTable) -> None:
        """One buffer's notes, with its results, before those become parts."""

    def restart(self) -> None:
        """The run has gone back to an earlier step."""

    def finish(self, converted: Converted) -> None:
        """After all buffers that were ready."""

    def use_baselines(self, welcome: Welcome) -> None:
        """What the server knows of a reference run."""

    def accept(self) -> None:
        """A user has accepted the inputs as the new normal, so it learns them afresh."""
