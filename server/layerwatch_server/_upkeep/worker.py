"""The upkeep thread."""

import logging
import math
import threading
import time
from contextlib import suppress
from typing import Self

from layerwatch_server._reading import history
from layerwatch_server._services import Services
from layerwatch_server._store import reserve
from layerwatch_server._store.records import DamageError, OutageError, StoreError
from layerwatch_server._store.rows import RunRow
from layerwatch_server._upkeep.thinning import thin

logger = logging.getLogger("layerwatch_server")

_IDLE_SECONDS, _RETRY_SECONDS = 0.5, 10.0
_RETENTION_SECONDS = 5.0
# How long it looks for damage before the server answers, and then in each idle turn.
_FIRST_SCRUB_SECONDS, _SCRUB_SECONDS = 2.0, 0.05
# A server that is stopping goes on sealing for so long. The next start takes up what is left.
_PARTING_SECONDS = 8.0


class UpkeepWorker:
    """The thread that removes deleted runs, compacts, thins and looks for damage.

    It runs inside its `with` block.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._stores = services.stores
        self._stopping = threading.Event()
        self._deadline = math.inf
        self._retained_at = 0.0
        self._unreadable: set[int] = set()
        self._is_swept = False
        self._thread = threading.Thread(target=self._run, name="upkeep")

    def __enter__(self) -> Self:
        for loss in self._stores.losses:
            logger.warning(
                "records are missing, and show as a gap unless their job sends them again",
                extra={"detail": loss},
            )
        # The thread tries again, and reports what fails.
        with suppress(Exception):
            self._scrub(_FIRST_SCRUB_SECONDS)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._deadline = time.monotonic() + _PARTING_SECONDS
        self._stopping.set()
        self._thread.join()
        # For the databases' last checkpoints.
        reserve.make_room(self._stores.folder)

    def _run(self) -> None:
        pause, health = 0.0, self._services.health
        retry_at, deleted = 0.0, list[int]()
        while not self._stopping.wait(pause):
            try:
                before, deleted, pause = deleted, self._stores.control.runs.deleted(), _IDLE_SECONDS
                # A deletion may be just what ends the failure.
                if time.monotonic() >= retry_at or deleted != before:
                    pause = 0.0 if self._work(deleted) else _IDLE_SECONDS
                    retry_at, health.upkeep_error = 0.0, None
            except Exception as error:
                if health.upkeep_error is None:
                    logger.exception("upkeep failed, and will try again")
                pause, retry_at = _IDLE_SECONDS, time.monotonic() + _RETRY_SECONDS
                health.upkeep_error = f"{type(error).__name__}: {error}"[:500]
        try:
            self._stores.records.compact(self._is_out_of_time, "parting")
        except Exception:
            logger.exception("the last compaction failed, which loses nothing")

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _work(self, deleted: list[int]) -> bool:
        """Whether more may be due at once."""
        if deleted:
            self._delete(deleted[0])
        elif not self._is_swept:
            self._sweep()
        elif not (self._compact() or self._retain()):
            self._scrub(_SCRUB_SECONDS)
            reserve.keep(self._stores.folder)
            return False
        return True

    def _delete(self, run: int) -> None:
        self._is_swept = False
        reserve.make_room(self._stores.folder, is_deleting=True)
        with self._stores.rollups.rewriting(run):
            self._stores.records.delete(run)
        self._stores.control.runs.forget_deleted(run)

    def _sweep(self) -> None:
        """Remove all that is left of deleted runs, which an older file may also bring back."""
        records, control = self._stores.records, self._stores.control
        # These are read first, since a new stream reaches the control store before the other.
        runs, streams = records.runs(), set(records.positions())
        for run in runs.difference(*control.runs.numbers(None).values()):
            self._delete(run)
        if gone := streams - control.runs.noted_batches().keys():
            records.forget(gone)
        control.forget_deleted()
        self._is_swept = True

    def _scrub(self, seconds: float) -> None:
        # The watchdog reports an outage.
        with suppress(OutageError):
            self._stores.records.scrub(seconds)
        self._stores.damage.publish()

    def _compact(self) -> bool:
        return self._stores.records.compact(self._is_out_of_time)

    def _retain(self) -> bool:
        runs, now = self._stores.control.runs, time.time()
        if now - self._retained_at < _RETENTION_SECONDS:
            return False
        spared = self._unreadable | {damage.run for damage in self._stores.records.damage()}
        for project in runs.numbers(None):
            days = self._services.settings.storage(project).thin_after_days
            for run in () if days is None else runs.due_for_thinning(project, now - days * 86_400):
                states = {history.stream_state(each, now) for each in runs.streams(run.number)}
                if "running" not in states and run.number not in spared:
                    self._thin(run, now)
                    return True
        self._retained_at = now
        return False

    def _thin(self, run: RunRow, now: float) -> None:
        before = self._stores.records.usage(run.number).parts
        try:
            if not thin(self._stores, run, self._is_out_of_time):
                return
        except OutageError:
            raise
        except DamageError:
            return
        except StoreError:
            # One unreadable run must not keep the others from being thinned.
            self._unreadable.add(run.number)
            raise
        self._stores.control.runs.note_thinned(run.number, now)
        after = self._stores.records.usage(run.number).parts
        logger.info("thinned", extra={"run": run.id, "before": before, "after": after})
