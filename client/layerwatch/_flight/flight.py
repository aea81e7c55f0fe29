"""Puts the flight recorder together with what the user has asked to be done about bad steps."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch
from layerwatch._flight.bad_steps import BadSteps
from layerwatch._flight.kept_steps import KeptSteps
from layerwatch._flight.recorder import FlightRecorder
from layerwatch._hooks.boundaries import BoundaryChoice
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.subscriptions import Subscription
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Signal
from layerwatch._steps.tracker import StepTracker


@dataclass(frozen=True)
class FlightOptions:
    """The checked arguments of `watch` that concern single steps."""

    # None turns the recorder off.
    boundaries: BoundaryChoice | None
    skips_bad_steps: bool
    replay_folder: Path | None
    replay_bytes: int


class Flight:
    """One run's recorder, its gate before updates and its kept steps, each if it is wanted."""

    def __init__(
        self,
        options: FlightOptions,
        tree: LayerTree,
        optimizers: Optimizers,
        steps: StepTracker,
        recorder: Recorder,
        rank: int,
        notices: Notices,
        stopwatch: Stopwatch,
        on_change: Callable[[bool], None],
    ) -> None:
        folder, skips = options.replay_folder, options.skips_bad_steps
        self.kept = KeptSteps(tree, folder, options.replay_bytes, rank, notices) if folder else None
        self._gate = None
        if skips or self.kept:
            self._gate = BadSteps(tree, optimizers, recorder, notices, skips, self.kept)
        listener = self._gate.judge.note_gradient if self._gate else None
        self._recorder = None
        if options.boundaries is not None:
            self._recorder = FlightRecorder(
                tree, options.boundaries, steps, recorder, notices, stopwatch, listener, on_change
            )

    @property
    def signals(self) -> list[Signal]:
        return [self._recorder.readings] if self._recorder else []

    def subscriptions(self) -> list[Subscription]:
        return [each.subscription() for each in (self._recorder, self._gate, self.kept) if each]

    def follow_model(self) -> None:
        if self._recorder is not None:
            self._recorder.follow_model()

    def close(self) -> None:
        """The kept steps stay, for the alerts that the run's last batches bring."""
        for each in (self._recorder, self._gate):
            if each is not None:
                each.close()
