"""Puts one run's steps, hooks, recording and signals together, in that order."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.amp.grad_scaler import GradScaler

from layerwatch._base.notices import Notices, one_line
from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._checks import check, statistic
from layerwatch._checks.tap import Host
from layerwatch._flight.flight import Flight, FlightOptions
from layerwatch._hooks.call_loop import CallLoop
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.granularity import Granularity
from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.model_hooks import ModelHooks
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.schedule import Schedule
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Subscription
from layerwatch._hooks.update_loop import UpdateLoop
from layerwatch._recording import metrics, records
from layerwatch._recording.buffer_queue import BufferQueue
from layerwatch._recording.builder import BatchBuilder
from layerwatch._recording.description import ModelDescription
from layerwatch._recording.placement import Placements
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.replicas import Replicas
from layerwatch._recording.series import SeriesRegistry
from layerwatch._recording.signal import Signal
from layerwatch._recording.signal_log import SignalLog
from layerwatch._run.identity import Identity
from layerwatch._signals import training
from layerwatch._signals.answers import Answers
from layerwatch._signals.dead_units import DeadUnits
from layerwatch._signals.gradient_audit import GradientAudit
from layerwatch._signals.requests import RequestSketches
from layerwatch._signals.sketches import Sketches
from layerwatch._signals.table_forms import TableForms
from layerwatch._signals.tables import Tables
from layerwatch._signals.unseen_layers import UnseenLayers
from layerwatch._steps.by_calls import StepsByCalls
from layerwatch._steps.by_time import StepsByTime
from layerwatch._steps.by_updates import StepsByUpdates
from layerwatch._steps.engine_scale import EngineScale
from layerwatch._steps.loss_scale import LossScale
from layerwatch._steps.tracker import StepTracker
from layerwatch._transport.thread import sender_thread


@dataclass(frozen=True)
class CaptureOptions:
    """The checked arguments of `watch` that say what is measured, and when."""

    tree: LayerTree
    granularity: Granularity
    selection: Selection
    flight: FlightOptions
    optimizers: Optimizers
    scaler: GradScaler | None
    start_step: int
    every: int
    inputs_every: int
    histograms_every: int
    kinds_every: Mapping[str, int]
    every_replica: bool
    # The seconds that a step covers, in serving alone.
    window: float | None
    queue_bytes: int
    tables: TableForms
    # In serving, the layer whose output is scored, if the user has named one.
    feature_layer: Layer | None
    statistics: object
    checks: object


class Capture:
    """All that measures one run in its process. Nothing is hooked before `start`."""

    def __init__(
        self, options: CaptureOptions, identity: Identity, notices: Notices, stopwatch: Stopwatch
    ) -> None:
        """Raises `TypeError` or `ValueError` for a wrong statistic or check."""
        tree, is_serving = options.tree, options.window is not None
        self.tree = tree
        self.stopwatch = stopwatch
        self.steps = _tracker(options)
        self.buffers = BufferQueue(
            options.histograms_every,
            sender_thread().wake,
            options.queue_bytes if is_serving else None,
        )
        registry = SeriesRegistry(Placements(tree, identity.rank, identity.world_size), notices)
        self._recorder = recorder = Recorder(self.buffers, registry, is_serving)
        self._options = options
        self._notices = notices
        parts = (tree, options.optimizers, self.steps, recorder, identity.rank)
        self.flight = Flight(options.flight, *parts, notices, stopwatch, self._follow_boundaries)
        self._description = ModelDescription(
            tree, options.selection, options.optimizers, self._refresh_schedule
        )
        self.answers = Answers(tree, options.feature_layer, recorder) if is_serving else None
        signals: list[Signal] = [Tables(self.buffers, options.tables, is_serving, notices)]
        if self.answers is not None:
            signals += [self.answers, RequestSketches(recorder, options.tables)]
        else:
            signals += [Sketches(self.buffers, options.tables), DeadUnits(recorder)]
        self._log = SignalLog(recorder)
        signals += [*self.flight.signals, self._log]
        host = Host(tree, self.steps.loss_scale, notices, stopwatch)
        # Checks come last, so that the tensor on which one raises has been recorded.
        self._taps = statistic.taps_for(options.statistics, host, recorder, options.every)
        self._taps |= check.taps_for(options.checks, host, self.buffers.note_check)
        self.schedule = Schedule(
            self._own_subscriptions(signals, identity.world_size > 1)
            + [tap.subscription(n) for tap, n in self._taps.items()]
        )
        self.buffers.is_extra = self.schedule.is_dense_histogram
        self.builder = BatchBuilder(
            recorder, signals, self._description, self.steps, notices, stopwatch
        )
        self._hooked: tuple[Loop, ModelHooks] | None = None

    @property
    def loop(self) -> Loop | None:
        return None if self._hooked is None else self._hooked[0]

    @property
    def has_model(self) -> bool:
        """False once the program has let go of it."""
        return any(root.module() is not None for root in self.tree.roots)

    def prepare_kernel(self) -> str:
        """Load that of the model's device now, so that the first step does not, and name it."""
        return self.buffers.reducer.prepare(self.tree.device())

    def start(self) -> None:
        steps = self.steps
        context = HookContext(
            self.tree, self.schedule, self._recorder, self._notices, self.stopwatch
        )
        if isinstance(steps, StepsByUpdates):
            loop: Loop = UpdateLoop(context, steps, self._options.optimizers)
        elif isinstance(steps, StepsByCalls):
            loop = CallLoop(context, steps)
        else:
            loop = Loop(context, steps)
        self._hooked = loop, ModelHooks(context, loop, self._follow_model)
        self.stopwatch.start()

    def log(self, *groups: Mapping[str, Any]) -> None:
        started = now()
        try:
            if self._hooked is not None and self._hooked[0].is_waiting:
                self._hooked[0].settle()
            moment = self.steps.metric_moment()
            for group in groups:
                for name, value in metrics.named(group, self.refuse_metric):
                    self._recorder.value("", "metric", name, value, moment)
            if self.buffers.reducer.has_device_work:
                self._recorder.pause()
        except Exception as error:
            self._notices.internal_error(error)
            self.buffers.skip("internal error", "", "metric", "")
        self.stopwatch.seconds += now() - started

    def refuse_metric(self, name: str, reason: str) -> None:
        self._notices.warn("log", one_line(f"`log` refuses {name!r}: {reason}"), about=name)
        self.buffers.skip("not a number", "", "metric", name)

    def set_step(self, step: int) -> bool:
        """Says whether the run has gone back, and so begun a new attempt."""
        self._settle()
        goes_back = step < self.steps.step
        (self.loop or self.steps).set_step(step)
        if goes_back:
            self.buffers.restart(step)
        return goes_back

    def seal(self) -> int:
        """Start everything so far on its way, and return the mark that covers it."""
        self._settle()
        try:
            self.steps.settle()
            return self.buffers.seal()
        except Exception as error:
            self._notices.internal_error(error)
            return self.buffers.sealed

    def save_alerted_steps(self, is_last: bool) -> None:
        if (kept := self.flight.kept) is not None:
            kept.save_wanted()
            if is_last:
                kept.release()

    def unhook(self) -> None:
        self._settle()
        hooked, self._hooked = self._hooked, None
        if hooked is not None:
            hooked[1].remove()
            for tap in self._taps:
                tap.closed()
            self.flight.close()

    def after_fork(self) -> None:
        """Locks may be held by threads that are gone."""
        self.buffers.lock = threading.RLock()
        hooked, self._hooked = self._hooked, None
        if hooked is not None:
            hooked[1].after_fork()
            self.flight.close()

    def _own_subscriptions(self, signals: list[Signal], has_peers: bool) -> list[Subscription]:
        options, recorder = self._options, self._recorder
        selection, kinds_every = options.selection, options.kinds_every
        every, inputs_every = (1, 1) if options.window else (options.every, options.inputs_every)
        may_thin = has_peers and not options.every_replica
        replicas = Replicas(self.tree, options.optimizers, recorder) if may_thin else None
        intervals = (every, inputs_every, kinds_every)
        found = records.subscribe(recorder, signals, selection, *intervals, replicas)
        found += [replicas.subscription()] if replicas else []
        found.append(self._description.subscription(every))
        found += self.flight.subscriptions()
        if self.answers is not None:
            found.append(self.answers.subscription())
        else:
            found.append(UnseenLayers(selection, recorder, self._notices).subscription(every))
        if selection.has_signals and not options.window:
            parts = (self.tree, selection, options.optimizers, self.steps, self._notices)
            found += training.subscribe(self._log, *parts, self.stopwatch, every, has_peers)
        if options.optimizers.members:
            facts = (selection, options.optimizers, self.steps, recorder, self._notices)
            audit = GradientAudit(self.tree.roots[0], *facts)
            found.append(audit.subscription(kinds_every.get("param_grad", every)))
        return found

    def _settle(self) -> None:
        try:
            if self._hooked is not None:
                self._hooked[0].settle()
        except Exception as error:
            self._notices.internal_error(error)

    def _refresh_schedule(self) -> None:
        self.schedule.refresh()

    def _follow_model(self, added: list[Layer], removed: list[Layer]) -> None:
        self._options.granularity.apply(self.tree.layers)
        self.flight.follow_model()
        self._description.follow(added, removed)

    def _follow_boundaries(self, are_others: bool) -> None:
        self._description.note_boundaries()
        if are_others and self._hooked is not None:
            self._hooked[1].refresh()


def _tracker(options: CaptureOptions) -> StepTracker:
    if options.window is not None:
        return StepsByTime(options.start_step, LossScale(options.scaler), options.window)
    masters = options.optimizers.masters
    loss_scale = EngineScale(masters) if masters else LossScale(options.scaler, may_search=True)
    if options.optimizers.members:
        return StepsByUpdates(options.start_step, loss_scale, options.tree.roots)
    return StepsByCalls(options.start_step, loss_scale)
