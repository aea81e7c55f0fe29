"""Runs the detectors on one stream. It knows no clock and no store, so it can replay a run."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from layerwatch_proto.messages import (
    CheckNote,
    Detail,
    End,
    OddCall,
    OddFeatures,
    OddRows,
    Profile,
    Sketch,
)
from layerwatch_proto.parts import Array
from layerwatch_server._alerting import state_codec
from layerwatch_server._alerting.detector import Clock, Context, Detector, Settings
from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.inputs.baselines import Baselines
from layerwatch_server._alerting.layout import Slot
from layerwatch_server._alerting.peers import Digest, Digester
from layerwatch_server._alerting.progress import Progress
from layerwatch_server._alerting.rule import Rule
from layerwatch_server._alerting.steps import Step, StepCutter
from layerwatch_server._alerting.user_rule import UserRule
from layerwatch_server._store.alert_rows import BaselineMark
from layerwatch_server._store.records import StoredParts

logger = logging.getLogger("layerwatch_server")

_HOOKS = tuple(name for name in vars(Detector) if name.startswith("on_"))
# Errors of what the detectors share are kept under this name.
ENGINE = "engine"


class _State(Baselines):
    """What a monitor saves over a restart. Its field names are part of the stored format."""

    # The last batch that it has seen.
    seq: int = 0
    step: int = 0
    cutter: StepCutter = msgspec.field(default_factory=StepCutter)
    progress: Progress = msgspec.field(default_factory=Progress)
    digester: Digester = msgspec.field(default_factory=Digester)
    # How many of the users' marks it has followed.
    marks: int = 0
    detectors: dict[str, bytes] = msgspec.field(default_factory=dict)
    progressed_at: float = 0.0


class Monitor:
    """Runs the detectors and rules on one stream, and collects their findings.

    A backtest has one for each stream. A live stream has two: one in a worker process, and one on
    the ingest thread for the detectors that compare ranks.
    """

    def __init__(
        self,
        context: Context,
        errors: dict[str, str],
        saved: bytes | None = None,
        marks: Sequence[BaselineMark] = (),
    ) -> None:
        """State that another version saved, and that cannot be read, is learnt anew."""
        self._state = _State(step=context.start_step)
        if saved is not None:
            with contextlib.suppress(msgspec.DecodeError):
                self._state = state_codec.decode(saved, _State)
        context.progress = self._state.progress
        self._context = context
        self._errors = errors
        self._marks = marks
        self.baselines: Baselines = self._state
        # If it is a list, digests are left there for another monitor.
        self.digests: list[Digest] | None = None
        self._detectors: dict[str, Detector[Any]] = {}
        self._listeners: dict[str, list[tuple[str, Callable[..., None]]]] = {}

    @property
    def seq(self) -> int:
        return self._state.seq

    @property
    def step(self) -> int:
        return self._state.step

    @property
    def progressed_at(self) -> float:
        return self._state.progressed_at

    def use(self, chosen: Mapping[str, Settings]) -> None:
        """Run these detectors and rules from now on. The findings of any others are over."""
        earlier, self._detectors = self._detectors, {}
        for name, settings in chosen.items():
            kind = UserRule if isinstance(settings, Rule) else DETECTORS[name]
            if self._context.mode in kind.modes:
                detector = self._revived(name, kind, earlier.get(name), settings)
                detector.bind(name, self._context, settings)
                self._detectors[name] = detector
        self._state.detectors = {}
        for name, detector in earlier.items():
            for key in list(detector.findings) if self._detectors.get(name) is not detector else ():
                detector.clear(self.step, key)
        self._listeners = {
            hook: [
                (name, getattr(detector, hook))
                for name, detector in self._detectors.items()
                if getattr(type(detector), hook) is not getattr(Detector, hook)
            ]
            for hook in _HOOKS
        }

    def follow_marks(self) -> None:
        """Those that were made up to the last batch that it has seen."""
        for mark in self._marks[self._state.marks :]:
            if mark.seq > self._state.seq:
                break
            self._state.marks += 1
            self.baselines.follow(mark.action)
            if mark.action == "accept":
                self._tell("on_accept", mark.step)

    def feed(
        self, seq: int, stored: StoredParts, details: Sequence[Detail], end: End | None
    ) -> None:
        """Steps and sketches are seen in the order of their steps, however they were batched."""
        rows, state = stored.parts.rows, self._state
        state.seq = seq - 1
        self.follow_marks()
        state.seq = seq
        of_inputs = [each for each in details if not isinstance(each, OddRows)]
        self._context.odd_rows.add((d for d in details if isinstance(d, OddRows)), state.step)
        waiting = sorted(of_inputs, key=attrgetter("step"))[::-1]
        with self._guarded():
            self._context.layout.refresh()
            if len(rows):
                state.step = max(state.step, int(rows["step"].max()))
                self._tell("on_rows", self._without_probes(rows))
                if self._context.world_size > 1:
                    state.digester.note_origins(rows, stored.origins, self._context.layout)
            for step in state.cutter.add(rows, self._context.layout, end is not None):
                while waiting and waiting[-1].step <= step.number:
                    self._read(waiting.pop())
                self._take(step)
            while waiting:
                self._read(waiting.pop())
        if end is not None:
            self._tell("on_end", end, state.step)

    def take_notes(self, calls: Sequence[OddCall], checks: Sequence[CheckNote]) -> None:
        """What only a live batch has."""
        self._tell("on_calls", calls)
        self._tell("on_checks", checks)

    def follow(self, seq: int, step: int, progressed_at: float, digests: Sequence[Digest]) -> None:
        """Keep up with the monitor that is fed."""
        self._state.seq, self._state.step, self._state.progressed_at = seq, step, progressed_at
        for digest in digests:
            self._tell("on_digest", digest)

    def tick(
        self, now: float, heard_at: float, progressed_at: float, receptive_since: float = 0.0
    ) -> None:
        self._state.progressed_at = progressed_at
        times = (now, heard_at, progressed_at, receptive_since)
        with self._guarded():
            self._tell("on_time", Clock(*times, self.step, self._state.cutter.open_rows))

    def take_changes(self) -> list[Change]:
        changes, self._context.changes = self._context.changes, []
        return sorted(changes, key=attrgetter("step"))

    def findings(self) -> list[Change]:
        """All that are present."""
        return [
            Change(finding.step, name, key, finding)
            for name, detector in self._detectors.items()
            for key, finding in detector.findings.items()
        ]

    def save(self) -> bytes:
        detectors = {name: state_codec.encode(each) for name, each in self._detectors.items()}
        return state_codec.encode(msgspec.structs.replace(self._state, detectors=detectors))

    def _revived(
        self, name: str, kind: type[Detector[Any]], live: Detector[Any] | None, settings: Settings
    ) -> Detector[Any]:
        if live is None and name in self._state.detectors:
            with contextlib.suppress(msgspec.DecodeError):
                live = state_codec.decode(self._state.detectors[name], kind)
        if not isinstance(settings, Rule):
            return live or kind()
        rule = live if isinstance(live, UserRule) else UserRule()
        rule.redefine(settings)
        return rule

    def _without_probes(self, rows: Array) -> Array:
        layout, progress = self._context.layout, self._context.progress
        if layout.replica_series and not progress.is_replica:
            progress.is_replica = bool(np.isin(layout.replica_series, rows["series"]).any())
        if not progress.is_replica:
            return rows
        return rows.compress(layout.slot.take(rows["series"]) != int(Slot.PARAM))

    def _take(self, step: Step) -> None:
        progress = self._context.progress
        progress.begin(step)
        if step.sample is not None and not step.sample.is_ruined:
            self._tell("on_sample", step.sample, step)
        self._tell("on_step", step)
        if (ranks := self._context.world_size) > 1:
            for digest in self._state.digester.of(step, self._context.layout, progress, ranks):
                self._tell("on_digest", digest)
                if self.digests is not None:
                    self.digests.append(digest)
        progress.end(step)

    def _read(self, detail: Sketch | Profile | OddFeatures) -> None:
        name, is_serving = self._context.layout.series[detail.series], self._context.mode == "serve"
        if isinstance(detail, OddFeatures):
            self._tell("on_odd_features", detail)
        elif isinstance(detail, Profile):
            if (profile := self.baselines.read_profile(name, detail)) is not None:
                self._tell("on_profile", profile)
        elif (sketch := self.baselines.read_sketch(name, detail, is_serving)) is not None:
            self._context.progress.is_sequential = self.baselines.is_sequential
            self._tell("on_sketch", sketch)

    def _tell(self, hook: str, *arguments: object) -> None:
        for name, listener in self._listeners[hook]:
            try:
                listener(*arguments)
            except Exception as error:
                keep_error(self._errors, name, error)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            # NaN stands for what was not measured, and every comparison with it is false.
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            keep_error(self._errors, ENGINE, error)


def compares_ranks(name: str, settings: Settings) -> bool:
    return not isinstance(settings, Rule) and DETECTORS[name].on_digest is not Detector.on_digest


def keep_error(errors: dict[str, str], name: str, error: Exception) -> None:
    if name not in errors:
        logger.error("%s failed; ingest and the other rules go on", name, exc_info=error)
    errors[name] = f"{type(error).__name__}: {error}"[:500]
