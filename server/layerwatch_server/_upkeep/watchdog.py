"""Keeps asking whether the store can be reached, so that `/health` knows with no run sending."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from layerwatch_server._health import HealthState
from layerwatch_server._store.records import OutageError, RecordStore

logger = logging.getLogger("layerwatch_server")

_SECONDS = 1.0


@contextmanager
def watching(records: RecordStore, health: HealthState) -> Iterator[None]:
    stopping = threading.Event()

    def run() -> None:
        while not stopping.wait(_SECONDS):
            _check(records, health)

    thread = threading.Thread(target=run, name="watchdog")
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def _check(records: RecordStore, health: HealthState) -> None:
    try:
        records.ping()
    except OutageError as error:
        if not health.is_store_down:
            logger.error(
                "ClickHouse is down; clients keep their records until it is back",
                extra={"cause": str(error)},
            )
        health.is_store_down = True
    else:
        if health.is_store_down:
            logger.info("ClickHouse answers again")
            health.is_store_down, health.commit_error = False, None
