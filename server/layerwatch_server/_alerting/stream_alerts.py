"""Has one live stream judged, stores the findings, and carries its detectors over a failure.

A monitor's state is saved only now and then. After a restart, or its worker's death, it catches up
on the stored batches: in silence as far as their findings are stored, and aloud from there on.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from layerwatch_proto.messages import AlertNote, Baseline, Batch, Detail, Profile
from layerwatch_server._alerting.attempt import AttemptAlerts
from layerwatch_server._alerting.backlog import Backlog, Feed
from layerwatch_server._alerting.detector import Context
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.inputs.baselines import Baselines
from layerwatch_server._alerting.inputs.reference import NoBaselineError, Reference, of_run
from layerwatch_server._alerting.job_notes import Told
from layerwatch_server._alerting.monitor import ENGINE, Monitor, keep_error
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.remote_monitor import RemoteMonitor
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._alerting.silence import Silence
from layerwatch_server._alerting.workers.host import Answer, BatchNotes
from layerwatch_server._alerting.workers.pool import WorkerPool
from layerwatch_server._store.alert_rows import BaselineAction, BaselineMark
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import (
    DamageError,
    OutageError,
    StoredBatch,
    StoredParts,
    StoreError,
)
from layerwatch_server._store.rows import RunRow, StreamRow

_SAVE_SECONDS, _SAVE_BATCHES = 30.0, 256
# A state can take half a megabyte, so very many streams save less often.
_SAVES_A_SECOND = 4
_RESEND_SECONDS = 20.0
_TICK_SECONDS = 0.9
# After so many workers have died on one of its batches, its detectors begin anew after it.
_MOST_DEATHS = 3
_decode_notes = msgspec.msgpack.Decoder(BatchNotes).decode


@dataclass
class Shared:
    """What all live streams' alerting uses."""

    stores: Stores
    rule_registry: RuleRegistry
    errors: dict[str, str]
    pool: WorkerPool
    # Those that have stored batches to catch up on, in the order in which they fell behind.
    behind: dict["StreamAlerts", None] = field(default_factory=dict)


class StreamAlerts:
    """One live stream's way to its monitor and back.

    The ingest thread owns it. Whatever stores findings is called inside a transaction.
    """

    def __init__(
        self, shared: Shared, attempt: AttemptAlerts, run: RunRow, stream: StreamRow, now: float
    ) -> None:
        self.baseline_error: str | None = None
        self._shared = shared
        self._states = shared.stores.control.alerts
        self._attempt = attempt
        self._run = run
        self.stream = stream
        self._told: Told = {}
        self._marks = self._states.baseline_marks(stream.number)
        self._reference: Reference | None = None
        self._monitor: RemoteMonitor | None = None
        self._policy: Policy | None = None
        self._backlog = Backlog()
        self._has_resumed = self._is_reconciled = self._has_sent_end = False
        self._has_asked_to_save = False
        self._is_over = stream.outcome is not None and stream.judged >= stream.seq
        self._deaths = self._saved_seq = 0
        self._opened = self._saved_at = self._ticked_at = self.now = now
        self.silence = Silence(stream, attempt.incidents, now)
        # After a crash between the two stores, this lags until the client has resent.
        self._seen_seq = shared.stores.records.watermark(stream.number).seq
        with suppress(OutageError):
            self._open()
        if self._monitor is None or self._monitor.seq < self._seen_seq:
            self._fall_behind()
        self.silence.note_deafness(now)

    @property
    def is_busy(self) -> bool:
        return self._monitor is not None and self._monitor.is_busy

    @property
    def is_idle(self) -> bool:
        return self._monitor is None or self._monitor.is_idle

    @property
    def holds_stored(self) -> bool:
        return bool(self._backlog.stored)

    @property
    def accepted(self) -> int:
        return sum(mark.action == "accept" for mark in self._marks)

    def greet(self) -> tuple[list[Baseline], list[Profile]]:
        """Answers may have been lost, so the client is told of its alerts again."""
        self._told, baselines = {}, Baselines()
        if self._reference is not None and not self.accepted:
            baselines.use(self._reference)
        return baselines.for_client()

    def notes(self) -> list[AlertNote]:
        return self._attempt.notes(self._told)

    def relabel(self, run: RunRow) -> None:
        """Rules select runs by name and tag."""
        self._run = self._attempt.run = run
        self._policy = None

    def mark_baseline(self, action: BaselineAction, now: float) -> None:
        self.now, monitor = now, self._monitor
        step = monitor.comparing.step if monitor else self.stream.last_step or 0
        mark = BaselineMark(max(self._seen_seq, monitor.seq if monitor else 0), step, action)
        self._states.add_baseline_mark(self.stream.number, mark)
        self._marks.append(mark)
        if monitor is not None:
            is_aloud = self not in self._shared.behind
            if is_aloud:
                self._reconcile(monitor)
            monitor.mark(mark, partial(self._take, is_aloud))

    def evaluate(
        self, batch: Batch, stored: StoredParts, details: Sequence[Detail], now: float
    ) -> None:
        """Call inside the transaction that notes the batch."""
        if batch.layers:
            self._attempt.layout.note_changed_layers()
            self._attempt.described += [each.name for each in batch.layers]
        self.now, self._seen_seq, stream, monitor = now, batch.seq, self.stream, self._monitor
        if self._is_over:
            stream.judged = stream.seq
            return
        calls = [msgspec.structs.replace(each, parts={}) for each in batch.calls]
        notes = BatchNotes(calls, batch.checks, batch.end)
        if any(notes) and batch.seq > stream.judged:
            self._states.keep_notes(stream.number, batch.seq, msgspec.msgpack.encode(notes))
        if len(stored.parts):
            self.silence.progressed_at = now
        feed = Feed((batch.first_seq or batch.seq) - 1, batch.seq, stored, details, notes)
        if not monitor or feed.after > monitor.seq:
            self._backlog.live.append(feed)
            self._fall_behind()
        elif batch.seq > monitor.seq:
            self._feed(monitor, feed)

    def tick(self, now: float) -> None:
        self.now, monitor, stream = now, self._monitor, self.stream
        if not monitor or not monitor.is_idle or self in self._shared.behind:
            return
        is_lagging = self._seen_seq < stream.seq
        if abs(now - self._ticked_at) < _TICK_SECONDS or (
            is_lagging and now - self._opened < _RESEND_SECONDS
        ):
            return
        self._ticked_at = now
        self._follow_policy(monitor, is_aloud=not is_lagging)
        if stream.outcome is not None:
            # Its last records were lost with the server, and its job has not sent them again.
            self._seen_seq = stream.seq
            self.take_stored(monitor.seq, stream.seq, ())
            return
        # If it lags, the process may have died with the server, so the time alone is judged.
        if not is_lagging:
            self._reconcile(monitor)
        monitor.tick(self.silence.times(now), partial(self._take, True))

    def catch_up(self, now: float) -> int | None:
        """Give the worker what it has room for. Says after which batch the store must be read."""
        self.now = now
        with suppress(OutageError):
            if (monitor := self._monitor or self._open()) is not None:
                while not monitor.is_busy and (feed := self._backlog.take(monitor.seq)):
                    self._feed(monitor, feed)
            if monitor is None or self._has_sent_end or monitor.seq >= self._seen_seq:
                self._backlog = Backlog()
                del self._shared.behind[self]
            elif not (monitor.is_busy or self._backlog.stored):
                stored = self._shared.stores.records.watermark(self.stream.number).seq
                return monitor.seq if monitor.seq < stored else None
        return None

    def take_stored(self, after: int, last: int, batches: Sequence[StoredBatch]) -> None:
        kept = self._states.notes(self.stream.number, after, last)
        self._backlog.fill(after, last, batches, [(seq, _decode_notes(x)) for seq, x in kept])
        self._fall_behind()

    def lose_worker(self, is_suspect: bool) -> None:
        self.close()
        self._deaths += is_suspect
        self._is_reconciled = self._has_sent_end = False
        self.silence.note_deafness(self.now)
        self._fall_behind()

    def close(self) -> None:
        monitor, self._monitor, self._backlog = self._monitor, None, Backlog()
        self._shared.behind.pop(self, None)
        if monitor is not None:
            monitor.close()

    def save(self) -> bool:
        """Ask for its state. True once all that it has been given is saved."""
        monitor = self._monitor
        if monitor is not None and monitor.is_idle and not self._has_asked_to_save:
            self._has_asked_to_save = True
            monitor.save(partial(self._take, False))
        return self.is_idle and self not in self._shared.behind

    def _fall_behind(self) -> None:
        if not self._is_over:
            self._shared.behind[self] = None

    def _open(self) -> RemoteMonitor | None:
        shared, stream, attempt = self._shared, self.stream, self._attempt
        if self._is_over:
            return None
        if stream.baseline is not None and not (self._reference or self.accepted):
            try:
                self._reference = of_run(shared.stores, stream.baseline, self._run.project)
            except (NoBaselineError, DamageError) as error:
                self.baseline_error = str(error)
            except OutageError:
                raise
            except StoreError as error:
                keep_error(shared.errors, ENGINE, error)
        saved, comparisons = self._states.monitor(stream.number)
        place = (self._run.mode, stream.start_step, stream.rank, stream.world_size)
        comparing = Monitor(
            Context(attempt.layout, attempt.peers, *place), shared.errors, comparisons
        )
        self.silence.restore(comparing.progressed_at)
        monitor = RemoteMonitor(
            shared.pool.choose(), self, attempt, comparing, lambda: self.silence.progressed_at
        )
        self._monitor, self._policy, self._saved_seq = monitor, None, monitor.seq
        is_given_up = self._deaths >= _MOST_DEATHS
        monitor.open(place, None if is_given_up else saved, self._marks, self._reference)
        self._follow_policy(monitor, is_aloud=False)
        if is_given_up:
            cause = f"workers died on the run {self._run.id}, so it is learnt anew"
            keep_error(shared.errors, ENGINE, RuntimeError(cause))
            self._deaths = 0
            self.take_stored(monitor.seq, self._seen_seq, ())
        return monitor

    def _feed(self, monitor: RemoteMonitor, feed: Feed) -> None:
        _, seq, stored, details, notes = feed
        if self._has_sent_end:
            return
        now, is_aloud = self.now, seq > self.stream.judged
        self._has_sent_end, self._has_asked_to_save = notes.end is not None, False
        self._follow_policy(monitor, is_aloud)
        if not is_aloud:
            monitor.feed(seq, stored, details, notes, None, partial(self._take, False))
            return
        self._reconcile(monitor)
        self._ticked_at, then = now, partial(self._take_judged, notes)
        monitor.feed(seq, stored, details, notes, self.silence.times(now, is_speaking=True), then)
        streams = sum(len(each.guests) for each in self._shared.pool.workers)
        if (
            now - self._saved_at > max(_SAVE_SECONDS, streams / _SAVES_A_SECOND)
            or seq - self._saved_seq >= _SAVE_BATCHES
        ):
            self._saved_at, self._saved_seq = now, seq
            monitor.save(partial(self._take, True))

    def _take_judged(self, notes: BatchNotes, answer: Answer) -> None:
        stream, now = self.stream, self.now
        stream.judged, self._deaths = stream.seq if notes.end else answer.seq, 0
        self._take(True, answer)
        if any(notes):
            self._states.note_judged(stream.number, stream.judged)
        if notes.end is not None:
            self._is_over = True
            self.close()
            self._states.drop_monitor(stream.number)
            if self._states.is_last_to_end_well(stream):
                self._attempt.end_with_run(now)
        elif not self._has_resumed:
            self._has_resumed = True
            self._attempt.resume(stream, now)

    def _take(self, is_aloud: bool, answer: Answer) -> None:
        if is_aloud and answer.changes:
            self._attempt.apply(answer.changes, self.stream, self.now)
            self._states.note_judged(self.stream.number, self.stream.judged)
        if answer.saved is not None and (monitor := self._monitor):
            self._states.save_monitor(self.stream.number, answer.saved, monitor.comparing.save())
            self._states.note_judged(self.stream.number, self.stream.judged)

    def _follow_policy(self, monitor: RemoteMonitor, is_aloud: bool) -> None:
        policy, run = self._shared.rule_registry.policy, self._run
        if policy is self._policy:
            return
        self._policy = policy

        def follow() -> None:
            self._attempt.follow_policy(policy, monitor.comparing.step, self.now)

        chosen = policy.for_run(run.project, run.id, run.name, json.loads(run.tags))
        monitor.use(chosen, partial(self._take, is_aloud and self._is_reconciled), follow)

    def _reconcile(self, monitor: RemoteMonitor) -> None:
        """Once caught up, bring the stored findings in line with those that the monitor has."""

        def apply(findings: list[Change]) -> None:
            present = {(change.rule, change.key): change for change in findings}
            stored, step = (
                self._attempt.incidents.shown_by(self.stream.number),
                monitor.comparing.step,
            )
            changes = [Change(step, *key, None) for key in stored.keys() - present]
            for key, change in present.items():
                known, finding = stored.get(key), change.finding
                if known is None or (finding and known.condition not in ("", finding.condition)):
                    changes.append(change)
            self._attempt.apply(changes, self.stream, self.now)

        if not self._is_reconciled:
            self._is_reconciled = True
            monitor.list_findings(apply)
