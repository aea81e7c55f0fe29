"""What a detector reports."""

import math

from msgspec import Struct

from layerwatch_proto.fields import FieldName
from layerwatch_proto.messages import SEVERITIES, Feature, Phase, RecordKind, Row, Severity
from layerwatch_server._store.rows import SeriesName


class Plot(Struct, frozen=True):
    """The records that show a finding. Without a `layer`, they are the origin's, or all layers'."""

    kind: RecordKind
    field: FieldName = "rms"
    layer: str | None = None
    tensor: str | None = None
    phase: Phase | None = None

    @staticmethod
    def of_series(name: SeriesName, field: FieldName) -> "Plot | None":
        phase, layer, kind, tensor = name
        return None if kind == "state" else Plot(kind, field, layer, tensor, phase)

    @staticmethod
    def of_metric(name: str) -> "Plot":
        return Plot("metric", "mean", "", name)

    @staticmethod
    def of_signal(name: str, layer: str | None = "", field: FieldName = "mean") -> "Plot":
        return Plot("signal", field, layer, name)


class Finding(Struct, frozen=True, kw_only=True):
    """A fault that a detector sees at present, with its evidence and advice."""

    # The step of the evidence, and the first that showed the fault.
    step: int
    since: int
    summary: str
    advice: str
    severity: Severity = "warning"
    layer: str | None = None
    # The onset may lie this many steps before `since`, between two samples.
    uncertainty: int = 0
    # What `observed` and `expected` are values of.
    measure: str | None = None
    observed: float | None = None
    expected: float | None = None
    # Of the request, in serving.
    label: str | None = None
    # Those of the batch that stand out, worst first.
    rows: list[Row] = []
    # The columns or channels that have changed, worst first.
    features: list[Feature] = []
    # It shows the very step and place of a passing fault, so what is seen later is its effect.
    is_exact: bool = False
    # The step in which it began left the weights as they were.
    was_skipped: bool = False
    # Another stage of a pipeline has sent it, so that one's finding says more.
    is_passed_on: bool = False
    plot: Plot | None = None
    # The detector's own severity, where a setting has replaced it.
    untuned: Severity | None = None
    # Stands for the condition of the user's rule that raised it, so that an edit shows.
    condition: str = ""

    @property
    def own_severity(self) -> Severity:
        return self.untuned or self.severity

    @property
    def level(self) -> int:
        return SEVERITIES.index(self.severity)

    @property
    def vagueness(self) -> int:
        """Of two findings of one fault, the lesser tells better where it began."""
        return (self.layer is None) + self.is_passed_on

    @property
    def earliest(self) -> int:
        return self.since - self.uncertainty


class Change(Struct, frozen=True):
    """A change of one rule's finding under one key: new, better known, or with None, over."""

    step: int
    rule: str
    key: str
    finding: Finding | None


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def times(ratio: float) -> str:
    """As in "255 times larger"."""
    if not 0 < ratio < math.inf:
        return "zero" if ratio == 0 else "far larger"
    return f"{number(ratio)} times larger" if ratio >= 1 else f"{number(1 / ratio)} times smaller"


def quoted(layer: str, member: str | None = None) -> str:
    path = layer if member is None else f"{layer}.{member}".removeprefix(".")
    return f"`{path}`" if path else "the model"


def and_others(count: int, noun: str) -> str:
    """`count` includes the one that has been named."""
    return f" and {count - 1} other {noun}{'s' * (count > 2)}" if count > 1 else ""
