"""Runs the monitors on live streams, and carries their state over a restart.

A monitor's state is saved only now and then. After a restart it catches up on the stored batches
in silence, since what it found in them is stored too.
"""

import json
import weakref
from collections.abc import Sequence
from contextlib import suppress

from layerwatch_proto.messages import AlertNote, Baseline, Batch, Detail, Profile
from layerwatch_server._alerting.attempt import AttemptAlerts
from layerwatch_server._alerting.detector import Context
from layerwatch_server._alerting.detectors.run_lost import RunLost
from layerwatch_server._alerting.detectors.run_stalled import RunStalled
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.inputs.reference import NoBaselineError, of_run
from layerwatch_server._alerting.job_notes import Told
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.monitor import ENGINE, Monitor, keep_error
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._store.alert_rows import AlertRow, BaselineAction, BaselineMark, Remark
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import DamageError, OutageError, StoredParts, StoreError
from layerwatch_server._store.rows import RunRow, StreamRow

_SAVE_SECONDS, _SAVE_BATCHES = 30.0, 256
_RESEND_SECONDS = 20.0
_SWEEP_SECONDS = 30.0
# The alerts of a run that failed, or was lost, fire this long, so that someone sees them.
_FAILED_SECONDS = 86_400.0
# How long a run that ended well waits for ranks that have never spoken.
_MISSING_RANKS_SECONDS = 30.0


class AlertEngine:
    """Sets up alerting for each live stream, and shares an attempt's alerts among its ranks.

    The ingest thread owns it.
    """

    def __init__(self, stores: Stores, rule_registry: RuleRegistry, errors: dict[str, str]) -> None:
        self.stores = stores
        self.rule_registry = rule_registry
        self.errors = errors
        self._attempts: weakref.WeakValueDictionary[tuple[int, int], AttemptAlerts] = (
            weakref.WeakValueDictionary()
        )
        self._swept: tuple[float, Policy | None] = (0.0, None)

    def follow(self, stream: StreamRow, catalogue: Catalogue, now: float) -> "StreamAlerts":
        """A new attempt resolves the alerts of those before it."""
        control = self.stores.control
        run = control.runs.numbered(stream.run)
        earlier = {row.attempt for row in control.alerts.matching(run.number, firing=True)}
        earlier |= {attempt for number, attempt in self._attempts if number == run.number}
        for attempt in [each for each in earlier if each < stream.attempt]:
            with control.transaction():
                self._attempt(run, attempt, catalogue).supersede(stream, now)
        own = self._attempt(run, stream.attempt, catalogue)
        own.ranks.add(stream.rank)
        return StreamAlerts(self, own, run, stream, now)

    def insert_attempt(self, run: int, attempt: int) -> None:
        """An earlier attempt has arrived late, and takes this number."""
        keys = sorted((k for k in self._attempts if k[0] == run and k[1] >= attempt), reverse=True)
        for key in keys:
            if moved := self._attempts.pop(key, None):
                moved.attempt += 1
                self._attempts[run, moved.attempt] = moved

    def sweep(self, now: float) -> None:
        """Now and then, and when the rules change, see to the alerts that no stream looks after."""
        policy, control = self.rule_registry.policy, self.stores.control
        if abs(now - self._swept[0]) < _SWEEP_SECONDS and policy is self._swept[1]:
            return
        self._swept = now, policy
        for each in control.alerts.unattended():
            with control.transaction():
                attempt = self._idle_attempt(each.run, each.attempt)
                patience = _MISSING_RANKS_SECONDS if each.has_ended_well else _FAILED_SECONDS
                if now - each.last_seen > patience:
                    attempt.end_with_run(now)
                attempt.follow_policy(policy, each.last_step, now)
                attempt.end_outdated(each.last_step, now)

    def close(self, alert: AlertRow, remark: Remark) -> None:
        self._idle_attempt(alert.run, alert.attempt).close(alert, remark)

    def _attempt(self, run: RunRow, attempt: int, catalogue: Catalogue) -> AttemptAlerts:
        found = self._attempts.get((run.number, attempt))
        if found is None:
            layout = Layout(catalogue.series, catalogue.layers)
            found = AttemptAlerts(self.stores.control, run, attempt, layout)
            self._attempts[run.number, attempt] = found
        return found

    def _idle_attempt(self, run: int, attempt: int) -> AttemptAlerts:
        """The one in use, or else one that no monitor will get, and that needs no series."""
        control = self.stores.control
        return self._attempts.get((run, attempt)) or AttemptAlerts(
            control, control.runs.numbered(run), attempt, Layout([], {})
        )


class StreamAlerts:
    """Feeds one live stream to its monitor, stores the findings, and saves the monitor's state.

    The ingest thread owns it.
    """

    def __init__(
        self,
        engine: AlertEngine,
        attempt: AttemptAlerts,
        run: RunRow,
        stream: StreamRow,
        now: float,
    ) -> None:
        self.baseline_error: str | None = None
        self._engine = engine
        self._states = engine.stores.control.alerts
        self._attempt = attempt
        self._run = run
        self._stream = stream
        self._policy: Policy | None = None
        self._told: Told = {}
        self._has_resumed = False
        self._receptive_since = self._saved_at = now
        place = (run.mode, stream.start_step, stream.rank, stream.world_size)
        saved = self._states.monitor(stream.number)
        self._marks = self._states.baseline_marks(stream.number)
        self._monitor = Monitor(
            Context(attempt.layout, attempt.peers, *place), engine.errors, saved, self._marks
        )
        self._progressed_at = self._monitor.progressed_at or now
        self._choose_detectors()
        self._has_ended = stream.outcome is not None
        self._is_behind = True
        with suppress(OutageError):
            self._catch_up()
        # After a crash between the two stores, this lags until the client has resent.
        self._seen_seq = engine.stores.records.watermark(stream.number).seq
        self._saved_seq, self._is_reconciled = self._monitor.seq, False
        self._opened, self._deaf_until = now, 0.0
        self.note_deafness(now)

    def note_deafness(self, now: float) -> None:
        """A client cannot be heard while the server is down, or held up."""
        if not self._is_firing(RunLost.name):
            self._deaf_until = now
        self.note_held_back(now)

    def greet(self) -> tuple[list[Baseline], list[Profile]]:
        """Answers may have been lost, so the client is told of its alerts again."""
        self._told = {}
        return self._monitor.baselines.for_client()

    @property
    def accepted(self) -> int:
        return sum(mark.action == "accept" for mark in self._marks)

    def mark_baseline(self, action: BaselineAction, now: float) -> None:
        """Call inside a transaction."""
        self._reconcile(now)
        mark = BaselineMark(self._monitor.seq, self._monitor.step, action)
        self._states.add_baseline_mark(self._stream.number, mark)
        self._marks.append(mark)
        self._monitor.follow_marks()
        self._attempt.apply(self._monitor.take_changes(), self._stream, now)
        self.save(now)

    def relabel(self, run: RunRow) -> None:
        """Rules select runs by name and tag."""
        self._run = self._attempt.run = run
        self._policy = None

    def note_held_back(self, now: float) -> None:
        """A run whose records were turned away, or could not get through, has not stalled."""
        self._receptive_since = now
        if not self._is_firing(RunStalled.name):
            self._progressed_at = now

    def notes(self) -> list[AlertNote]:
        return self._attempt.notes(self._told)

    def evaluate(
        self,
        batch: Batch,
        stored: StoredParts,
        details: Sequence[Detail],
        is_new: bool,
        now: float,
    ) -> None:
        """Call inside the transaction that notes the batch. One noted before a crash is not new."""
        if self._is_behind:
            self._catch_up()
        if batch.layers:
            self._attempt.layout.note_changed_layers()
        self._seen_seq = batch.seq
        if batch.seq <= self._monitor.seq or self._has_ended:
            return
        self._follow_policy(now)
        if is_new:
            self._reconcile(now)
        self._monitor.feed(batch.seq, stored, details, batch.end)
        self._monitor.take_notes(batch)
        self._progressed_at = now if len(stored.parts) else self._progressed_at
        if not is_new:
            return
        self._monitor.tick(now, now, self._progressed_at, self._receptive_since)
        self._attempt.apply(self._monitor.take_changes(), self._stream, now)
        is_due = (
            now - self._saved_at > _SAVE_SECONDS or batch.seq - self._saved_seq >= _SAVE_BATCHES
        )
        if batch.end is not None:
            self._has_ended = True
            self._states.drop_monitor(self._stream.number)
            if self._states.is_last_to_end_well(self._stream):
                self._attempt.end_with_run(now)
            return
        if not self._has_resumed:
            self._has_resumed = True
            self._attempt.resume(self._stream, now)
        if is_due or batch.checks:
            self.save(now)

    def tick(self, now: float) -> None:
        """Call inside a transaction."""
        if self._is_behind:
            with suppress(OutageError):
                self._catch_up()
        is_lagging = self._is_behind or self._seen_seq < self._stream.seq
        if self._has_ended or (is_lagging and now - self._opened < _RESEND_SECONDS):
            return
        self._follow_policy(now)
        if is_lagging:
            # The process may have died with the server, so the time alone is judged.
            self._monitor.take_changes()
        else:
            self._reconcile(now)
        if self._stream.is_relayed:
            # Silence after an upload says nothing about the process.
            self._deaf_until = self._progressed_at = self._receptive_since = now
        heard_at = max(self._stream.last_seen, self._deaf_until)
        self._monitor.tick(now, heard_at, self._progressed_at, self._receptive_since)
        if changes := self._monitor.take_changes():
            self._attempt.apply(changes, self._stream, now)
            # Replaying the batches would not bring these back.
            self.save(now)

    def save(self, now: float) -> None:
        if not self._has_ended:
            self._states.save_monitor(self._stream.number, self._monitor.save())
            self._saved_at, self._saved_seq = now, self._monitor.seq

    def _is_firing(self, rule: str) -> bool:
        return (rule, "") in self._attempt.incidents.shown_by(self._stream.number)

    def _catch_up(self) -> None:
        """After an outage of the store, this is tried again."""
        try:
            self._load_reference()
            if not self._has_ended:
                place = (self._stream.run, self._stream.number, self._monitor.seq)
                for seq, stored, details in self._engine.stores.records.replay(*place):
                    self._monitor.feed(seq, stored, details, None)
        except OutageError:
            raise
        except StoreError as error:
            # The detectors learn anew. To raise would stop ingest for everyone, at each retry.
            keep_error(self._engine.errors, ENGINE, error)
        self._is_behind = False

    def _follow_policy(self, now: float) -> None:
        self._attempt.follow_policy(self._choose_detectors(), self._monitor.step, now)

    def _choose_detectors(self) -> Policy:
        policy, run = self._engine.rule_registry.policy, self._run
        if policy is not self._policy:
            self._policy = policy
            self._monitor.use(policy.for_run(run.project, run.id, run.name, json.loads(run.tags)))
        return policy

    def _load_reference(self) -> None:
        if self._stream.baseline is not None and self._monitor.baselines.lacks_reference:
            try:
                found = of_run(self._engine.stores, self._stream.baseline, self._run.project)
                self._monitor.baselines.use(found)
            except (NoBaselineError, DamageError) as error:
                self.baseline_error = str(error)

    def _reconcile(self, now: float) -> None:
        """Once caught up, bring the stored findings in line with those that the monitor has."""
        if self._is_reconciled:
            return
        self._is_reconciled = True
        self._monitor.take_changes()
        present = {(change.rule, change.key): change for change in self._monitor.findings()}
        stored = self._attempt.incidents.shown_by(self._stream.number)
        changes = [Change(self._monitor.step, *key, None) for key in stored.keys() - present]
        for key, change in present.items():
            known, finding = stored.get(key), change.finding
            if known is None or (finding and known.condition not in ("", finding.condition)):
                changes.append(change)
        self._attempt.apply(changes, self._stream, now)
