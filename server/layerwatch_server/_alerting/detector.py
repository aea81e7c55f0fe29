"""The interface of a detector. Time and data are arguments, so a stored run can be replayed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

import msgspec
from pydantic import Field

from layerwatch_proto.messages import CheckNote, End, Mode, OddCall, OddFeatures, Severity
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.finding import Change, Finding, Plot
from layerwatch_server._alerting.inputs.table_tracker import ScoredProfile
from layerwatch_server._alerting.inputs.tracker import ScoredSketch
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.odd_rows import RecentOddRows
from layerwatch_server._alerting.peers import Digest, Peers
from layerwatch_server._alerting.progress import Progress
from layerwatch_server._alerting.steps import Step
from layerwatch_server._alerting.user_input import UserInput


class Settings(UserInput):
    """The settings that every detector and rule has."""

    enabled: bool = True
    severity: Severity | None = Field(
        default=None, description="Replaces that of its warnings and worse."
    )

    @property
    def condition(self) -> str:
        """See `Finding.condition`. A detector judges its findings anew by itself."""
        return ""

    def applied_to(self, finding: Finding) -> Finding:
        own = finding.own_severity
        tuned = None if own == "info" else self.severity
        return msgspec.structs.replace(finding, severity=tuned or own, untuned=tuned and own)


@dataclass
class Context:
    """What all of one stream's detectors share."""

    layout: Layout
    peers: Peers
    mode: Mode = "train"
    start_step: int = 0
    rank: int = 0
    world_size: int = 1
    progress: Progress = field(default_factory=Progress)
    odd_rows: RecentOddRows = field(default_factory=RecentOddRows)
    changes: list[Change] = field(default_factory=list)

    @property
    def do_inputs_move(self) -> bool:
        """By themselves. One model's input may be the output of another, which is learning."""
        return self.layout.roots > 1 or self.progress.is_sequential


@dataclass(frozen=True)
class Clock:
    """The present time and a stream's latest activity, for detectors that judge silence."""

    now: float
    # When the stream last spoke, and when it last sent records.
    heard_at: float
    progressed_at: float
    # Since when nothing has kept its records from arriving.
    receptive_since: float
    step: int
    # Of the step that is not known to be whole.
    open_rows: Array


SettingsT = TypeVar("SettingsT", bound=Settings)


class Detector(msgspec.Struct, Generic[SettingsT], kw_only=True, dict=True):
    """The base of all detectors, each instance of which follows one stream.

    Its fields are its state, which is saved and must stay bounded. A subclass's docstring is its
    description in the API.
    """

    name: ClassVar[str]
    defaults: ClassVar[Settings]
    # The rules whose findings can cause this one's. None stands for any that harms training.
    caused_by: ClassVar[tuple[str, ...] | None] = None
    # Whether it can follow its cause by many steps, and whether its effects can follow it so.
    can_lag: ClassVar[bool] = False
    worsens: ClassVar[bool] = False
    has_effects: ClassVar[bool] = True
    # Whether its own findings are one incident if they begin together.
    has_one_cause: ClassVar[bool] = True
    # If so, only those of the same request are.
    is_of_one_request: ClassVar[bool] = False
    modes: ClassVar[tuple[Mode, ...]] = ("train",)
    # For the findings that have none of their own.
    plot: ClassVar[Plot | None] = None

    findings: dict[str, Finding] = {}

    @classmethod
    def causes_of(cls, finding: Finding) -> tuple[str, ...] | None:
        return cls.caused_by

    @classmethod
    def can_harm(cls, key: str) -> bool:
        """Whether its finding of that key can be the cause of any fault of training."""
        return cls.has_effects

    def bind(self, rule: str, context: Context, settings: SettingsT) -> None:
        self.rule = rule
        self.context = context
        self.layout = context.layout
        self.progress = context.progress
        self.settings = settings
        self.findings = {key: settings.applied_to(each) for key, each in self.findings.items()}

    def on_rows(self, rows: Array) -> None:
        """Each batch's parts, in the order in which they were measured."""

    def on_calls(self, calls: Sequence[OddCall]) -> None:
        """The served calls that a batch kept whole. A replay does not have them."""

    def on_checks(self, notes: Sequence[CheckNote]) -> None:
        """What the client's checks report. A replay does not have it."""

    def on_sketch(self, scored: ScoredSketch) -> None:
        """Each sketch of the model's inputs and outputs, beside its baseline."""

    def on_profile(self, scored: ScoredProfile) -> None:
        """Each profile of a table, with the columns that have changed."""

    def on_odd_features(self, odd: OddFeatures) -> None:
        """A request that lies far outside its columns' ranges."""

    def on_accept(self, step: int) -> None:
        """A user has accepted the inputs as the new normal."""

    def on_step(self, step: Step) -> None:
        """Each whole step."""

    def on_sample(self, sample: LayerSample, step: Step) -> None:
        """Each whole step of training whose layers were sampled and hold no NaN."""

    def on_digest(self, digest: Digest) -> None:
        """In place of all other hooks, for a detector that compares an attempt's ranks."""

    def on_time(self, clock: Clock) -> None:
        """After each batch, and every second."""

    def on_end(self, end: End, step: int) -> None:
        """The process has ended."""

    def report(self, finding: Finding, key: str = "") -> None:
        finding = msgspec.structs.replace(
            self.settings.applied_to(finding),
            observed=_as_json(finding.observed),
            expected=_as_json(finding.expected),
            plot=finding.plot or self.plot,
        )
        if finding != self.findings.get(key):
            self.findings[key] = finding
            self.context.changes.append(Change(finding.step, self.rule, key, finding))

    def clear_all(self, step: int) -> None:
        for key in list(self.findings):
            self.clear(step, key)

    def clear(self, step: int, key: str = "") -> None:
        if self.findings.pop(key, None) is not None:
            self.context.changes.append(Change(step, self.rule, key, None))


def _as_json(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
