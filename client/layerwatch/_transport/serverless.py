"""Stands in for the sender where there is no server. It reads the source, and opens no socket."""

import threading
import time
from collections.abc import Callable

from layerwatch._base.notices import Notices
from layerwatch._transport.harvest import HARVEST_SECONDS, POLL_SECONDS, Source
from layerwatch_proto.messages import CHECK_FAILED, AlertNote, End


class Serverless:
    def __init__(
        self, source: Source, on_alert: Callable[[AlertNote], None], notices: Notices
    ) -> None:
        self._source = source
        self._on_alert = on_alert
        self._notices = notices
        self._alerts = 0
        self._lock = threading.Lock()
        self._is_due = threading.Event()
        self._is_stopping = False
        threading.Thread(target=self._run, name="layerwatch-reader", daemon=True).start()

    def flush(self, mark: int, timeout: float | None) -> bool:
        return self._read_up_to(mark, timeout, is_flush=True)

    def catch_up(self, mark: int, timeout: float) -> bool:
        return self._read_up_to(mark, timeout, is_flush=False)

    def hurry(self) -> None:
        self._is_due.set()

    def close(self, mark: int, end: End, step: int | None, timeout: float) -> bool:
        self._is_stopping = True
        self.hurry()
        return self.flush(mark, timeout)

    def _run(self) -> None:
        while not self._is_stopping:
            self._is_due.wait(HARVEST_SECONDS)
            self._is_due.clear()
            self._read_up_to(0, None, is_flush=False)

    def _read_up_to(self, mark: int, timeout: float | None, is_flush: bool) -> bool:
        started = time.monotonic()
        if not self._lock.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            return False
        try:
            while self._read(is_flush) < mark:
                if timeout is not None and time.monotonic() - started > timeout:
                    return False
                time.sleep(POLL_SECONDS)
        except Exception as error:
            self._notices.internal_error(error)
            return False
        finally:
            self._lock.release()
        return True

    def _read(self, is_flush: bool) -> int:
        harvest = self._source.harvest(is_flush)
        for gap in harvest.gaps:
            self._notices.warn(
                "drop", f"dropping records from step {gap.first_step} ({gap.reason})"
            )
        for note in harvest.checks:
            if note.state == "firing":
                self._alerts += 1
                facts = (note.severity, note.state, note.step, note.layer, note.message)
                self._on_alert(AlertNote(self._alerts, CHECK_FAILED, *facts))
        return harvest.mark
