"""The thread that keeps the rollups and the digests up with the records."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from layerwatch_proto import limits
from layerwatch_server._reading.digests import Digests
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.disk import shortage
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import StoreError
from layerwatch_server._upkeep.rolling import advance

logger = logging.getLogger("layerwatch_server")

_IDLE_SECONDS = 0.25
# After a short turn, a run is left alone for so many times as long. After a long one, it is behind.
_REST, _LONG_SECONDS = 4, 0.5
_FEW_RUNS = 200
_RETRY_SECONDS = limits.LOST_AFTER_SECONDS


@contextmanager
def rolling_up(stores: Stores, digests: Digests) -> Iterator[None]:
    stopping = threading.Event()
    thread = threading.Thread(target=_run, args=(stores, digests, stopping), name="rollups")
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _run(stores: Stores, digests: Digests, stopping: threading.Event) -> None:
    # By run: when its next turn is due.
    due: dict[int, float] = {}
    while not stopping.is_set():
        now = time.monotonic()
        for run in stores.rollups.take_changed():
            due.setdefault(run, now)
        ready = [] if shortage(stores.folder) else [run for run, at in due.items() if at <= now]
        for run in ready:
            if stopping.is_set():
                return
            started, outcome = time.monotonic(), _turn(stores, digests, run)
            seconds = time.monotonic() - started
            del due[run]
            if outcome is None:
                due[run] = started + _RETRY_SECONDS
            elif outcome:
                due[run] = started + (0 if seconds > _LONG_SECONDS else _REST * seconds)
        stopping.wait(0 if ready else _IDLE_SECONDS)


def _turn(stores: Stores, digests: Digests, run: int) -> bool | None:
    """None if it failed. Reads then use the records, so nothing is lost."""
    try:
        has_advanced = advance(stores, run)
        # Runs are numbered as they begin, and a short list is quick anyway.
        if run > _FEW_RUNS and not has_advanced:
            digests.prepare(run)
        return has_advanced
    except DeletedError:
        return False
    except (StoreError, OSError) as error:
        logger.warning("a rollup has to wait", extra={"detail": str(error)})
    except Exception:
        logger.exception("a rollup failed, and will be tried again")
    return None
