"""The upkeep thread."""

import logging
import math
import threading
import time
from typing import Self

from layerwatch_server._reading import history
from layerwatch_server._services import Services
from layerwatch_server._store.records import OutageError, StoreError
from layerwatch_server._store.rows import RunRow
from layerwatch_server._upkeep.thinning import thin

logger = logging.getLogger("layerwatch_server")

_IDLE_SECONDS, _RETRY_SECONDS = 0.5, 10.0
_RETENTION_SECONDS = 5.0
# A server that is stopping goes on sealing for so long. The next start takes up what is left.
_PARTING_SECONDS = 8.0


class UpkeepWorker:
    """The thread that removes deleted runs, compacts and thins, inside its `with` block."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._stores = services.stores
        self._stopping = threading.Event()
        self._deadline = math.inf
        self._retained_at = 0.0
        self._unreadable: set[int] = set()
        self._thread = threading.Thread(target=self._run, name="upkeep")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._deadline = time.monotonic() + _PARTING_SECONDS
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        pause, health = 0.0, self._services.health
        while not self._stopping.wait(pause):
            try:
                has_worked = self._delete() or self._compact() or self._retain()
                pause, health.upkeep_error = 0.0 if has_worked else _IDLE_SECONDS, None
            except Exception as error:
                if health.upkeep_error is None:
                    logger.exception("upkeep failed, and will try again")
                pause, health.upkeep_error = (
                    _RETRY_SECONDS,
                    f"{type(error).__name__}: {error}"[:500],
                )
        try:
            self._stores.records.compact(self._is_out_of_time, "parting")
        except Exception:
            logger.exception("the last compaction failed, which loses nothing")

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline

    def _delete(self) -> bool:
        runs = self._stores.control.runs
        for run in runs.deleted()[:1]:
            self._stores.records.delete(run)
            runs.forget_deleted(run)
            return True
        return False

    def _compact(self) -> bool:
        return self._stores.records.compact(self._is_out_of_time)

    def _retain(self) -> bool:
        runs, now = self._stores.control.runs, time.time()
        if now - self._retained_at < _RETENTION_SECONDS:
            return False
        for project in runs.numbers(None):
            days = self._services.settings.storage(project).thin_after_days
            for run in () if days is None else runs.due_for_thinning(project, now - days * 86_400):
                states = {history.stream_state(each, now) for each in runs.streams(run.number)}
                if "running" not in states and run.number not in self._unreadable:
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
        except StoreError:
            # One damaged run must not keep the others from being thinned.
            self._unreadable.add(run.number)
            raise
        self._stores.control.runs.note_thinned(run.number, now)
        after = self._stores.records.usage(run.number).parts
        logger.info("thinned", extra={"run": run.id, "before": before, "after": after})
