"""What a rule is given, and what it answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from layerwatch_proto.messages import LayerInfo
from layerwatch_proto.parts import Array
from layerwatch_server._store.rows import SeriesName, Severity


@dataclass(frozen=True)
class Window:
    """The next stretch of one stream. Time and data are arguments, so a run can be replayed."""

    time: float
    # PART rows, in the order in which they were measured. A step can span windows.
    rows: Array
    series: Sequence[SeriesName]
    layers: Mapping[str, LayerInfo]
    start_step: int


@dataclass(frozen=True)
class Firing:
    """A fault is present. Saying so again, with better evidence, updates its alert."""

    step: int
    severity: Severity
    layer: str | None
    message: str


@dataclass(frozen=True)
class Cleared:
    step: int


Finding = Firing | Cleared


class Rule(Protocol):
    """One instance follows one stream."""

    name: ClassVar[str]

    def __init__(self, state: bytes | None) -> None:
        """Go on from an earlier `state()`, if there is one."""

    def evaluate(self, window: Window) -> Iterable[Finding]: ...

    def state(self) -> bytes:
        """What must survive a restart. It is stored whenever it changes, so keep it small."""
