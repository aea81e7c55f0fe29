"""Sets up alerting for each live stream, and takes in what the workers have found."""

import time
import weakref
from contextlib import suppress

from layerwatch_server._alerting.attempt import AttemptAlerts
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.monitor import ENGINE, keep_error
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._alerting.rule_registry import RuleRegistry
from layerwatch_server._alerting.stream_alerts import Shared, StreamAlerts
from layerwatch_server._alerting.workers.pool import WorkerPool
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._health import HealthState
from layerwatch_server._store.alert_rows import AlertRow, Remark
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import OutageError, StoreError
from layerwatch_server._store.rows import RunRow, StreamRow

_SWEEP_SECONDS = 30.0
# The alerts of a run that failed, or was lost, fire this long, so that someone sees them.
_FAILED_SECONDS = 86_400.0
# How long a run that ended well waits for ranks that have never spoken.
_MISSING_RANKS_SECONDS = 30.0
# With so many runs' stored batches in memory, no more are read.
_CATCHING_UP = 4
_MOST_WAITING_BYTES = 128 << 20
_POLL_SECONDS = 0.01


class AlertEngine:
    """Shares an attempt's alerts among its ranks, and the workers among all streams.

    The ingest thread owns it.
    """

    def __init__(
        self, stores: Stores, rule_registry: RuleRegistry, health: HealthState, pool: WorkerPool
    ) -> None:
        """Whatever the workers hold of an earlier engine is dropped."""
        pool.clear()
        self.stores = stores
        self.rule_registry = rule_registry
        self._health = health
        self._pool = pool
        self._shared = Shared(stores, rule_registry, health.rule_errors, pool)
        self._attempts: weakref.WeakValueDictionary[tuple[int, int], AttemptAlerts] = (
            weakref.WeakValueDictionary()
        )
        self._swept: tuple[float, Policy | None] = (0.0, None)

    @property
    def is_idle(self) -> bool:
        is_fed = not any(each.holds_stored for each in self._shared.behind)
        return is_fed and all(each.is_idle for each in self._pool.workers)

    @property
    def is_full(self) -> bool:
        return sum(each.waiting_bytes for each in self._pool.workers) > _MOST_WAITING_BYTES

    def advance(self, now: float) -> None:
        """Store the workers' findings, and give them the batches that they lack."""
        pool, health = self._pool, self._health
        pool.wake.clear()
        if any(each.has_answers for each in pool.workers):
            with self.stores.control.transaction():
                for each in pool.workers:
                    each.take_answers(health.rule_errors)
        health.workers_died += pool.bury()
        self._catch_up(now)
        health.workers, health.streams_behind = len(pool.workers), len(self._shared.behind)
        pool.flush()

    def settle(self, now: float, seconds: float) -> None:
        """Wait for so long, or until the workers have answered all that they can be given."""
        deadline = time.monotonic() + seconds
        self.advance(now)
        while not self.is_idle and time.monotonic() < deadline:
            self._pool.wake.wait(_POLL_SECONDS)
            self.advance(now)

    def follow(self, stream: StreamRow, catalogue: Catalogue, now: float) -> StreamAlerts:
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
        return StreamAlerts(self._shared, own, run, stream, now)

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

    def _catch_up(self, now: float) -> None:
        """A run's ranks share its files, so their stored batches are read together."""
        wanted: dict[int, dict[StreamAlerts, int]] = {}
        for each in list(self._shared.behind):
            if not self.is_full and (after := each.catch_up(now)) is not None:
                wanted.setdefault(each.stream.run, {})[each] = after
        holding = {each.stream.run for each in self._shared.behind if each.holds_stored}
        for run in [each for each in wanted if each not in holding][: _CATCHING_UP - len(holding)]:
            with suppress(OutageError):
                self._read(run, wanted[run])

    def _read(self, run: int, wanted: dict[StreamAlerts, int]) -> None:
        records = self.stores.records
        try:
            found = records.next_batches(run, {x.stream.number: n for x, n in wanted.items()})
        except OutageError:
            raise
        except StoreError as error:
            # The detectors do without. To raise would stop ingest for everyone, at each retry.
            keep_error(self._health.rule_errors, ENGINE, error)
            found = {x.stream.number: (records.watermark(x.stream.number).seq, []) for x in wanted}
        for each, after in wanted.items():
            each.take_stored(after, *found[each.stream.number])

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
