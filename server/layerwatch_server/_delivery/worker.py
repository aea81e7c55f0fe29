"""Takes one destination through the log of events, and retries what fails.

Its place in the log is stored, so each event is sent at least once, whatever restarts.
"""

import hashlib
import logging
import threading
import time

from layerwatch_server._delivery.notifier import DeliveryError, Notifier
from layerwatch_server._delivery.outbox import Draft, Outbox
from layerwatch_server._store.alert_rows import DestinationRow, EventRow
from layerwatch_server._store.control import ControlStore

logger = logging.getLogger("layerwatch_server")

_POLL_SECONDS = 0.2
_LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 300.0, 3600.0
# An event is given up after a day of failures, or after a few refusals.
_GIVE_UP_SECONDS, _MOST_REFUSALS = 86_400.0, 5
_ERROR_PAUSE = 60.0


class DeliveryWorker:
    """The thread that sends the log of alert events to one destination, with retries."""

    def __init__(self, control: ControlStore, notifier: Notifier, public_url: str) -> None:
        self.destination = notifier.destination
        self.public_url = public_url
        self._control = control
        self._notifier = notifier
        digest = hashlib.sha256(self.destination.url.encode()).hexdigest()
        row = control.deliveries.destination(self.destination.name)
        self.row = row or DestinationRow(self.destination.name, digest, control.alerts.last_event())
        if self.row.address_digest != digest:
            self.row.address_digest, self.row.is_gone, self.row.next_try = digest, 0, 0.0
        control.deliveries.save(self.row)
        self._outbox = Outbox(control, notifier, self.row)
        self._stopping = threading.Event()
        threading.Thread(target=self._run, name="delivery", daemon=True).start()

    def stop(self) -> None:
        """A delivery under way is not waited for. The next worker sends it again."""
        self._stopping.set()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause) and not self.row.is_gone:
            try:
                pause = self._notifier.pause_seconds if self._work(time.time()) else _POLL_SECONDS
            except Exception:
                logger.exception("delivery to %r failed, and goes on", self.destination.name)
                pause = _ERROR_PAUSE

    def _work(self, now: float) -> bool:
        """Whether it tried to send something."""
        row, outbox = self.row, self._outbox
        before = row.pending, row.cursor
        event = outbox.next_unheard("critical", now)
        if event is None and row.pending is None:
            event = outbox.next_unheard("warning", now) or outbox.next_in_order(now)
            event = event or outbox.next_for_review(now)
        # A retry must stay the same event, though more has been learnt of its alert since.
        pending = self._pending()
        if event is not None and (pending is None or pending.alert != event.alert):
            row.pending, row.attempts, row.first_try, pending = event.id, 0, now, event
        if before != (row.pending, row.cursor) and not self._stopping.is_set():
            self._control.deliveries.save(row)
        if row.pending is None or now < row.next_try:
            return False
        link = f"{self.public_url}/#/alerts/{pending and pending.alert}"
        if pending and (draft := outbox.draft(pending, now, link, self._notifier.repeats)):
            self._send(pending, draft)
        else:
            # Its run has been deleted, or it has been silenced.
            row.pending = None
        return True

    def _pending(self) -> EventRow | None:
        pending = self.row.pending
        events = [] if pending is None else self._control.alerts.events(pending - 1, 1)
        return next((event for event in events if event.id == pending), None)

    def _send(self, event: EventRow, draft: Draft) -> None:
        failure = None
        try:
            self._notifier.send(draft.notification)
        except DeliveryError as error:
            failure = error
        except Exception as error:
            failure = DeliveryError(type(error).__name__, is_refusal=True)
        if not self._stopping.is_set():
            self._note(event, draft, failure, time.time())

    def _note(
        self, event: EventRow, draft: Draft, failure: DeliveryError | None, now: float
    ) -> None:
        row, deliveries = self.row, self._control.deliveries
        if failure is not None and str(failure) != row.last_error:
            logger.warning("delivery to %r failed: %s", row.name, failure)
        row.attempts, row.last_error = row.attempts + 1, str(failure) if failure else None
        if failure is None:
            row.pending, row.delivered = None, row.delivered + 1
        elif failure.is_gone:
            row.is_gone = 1
        elif now - row.first_try > _GIVE_UP_SECONDS or (
            failure.is_refusal and row.attempts >= _MOST_REFUSALS
        ):
            row.pending, row.failed = None, row.failed + 1
        else:
            backoff = min(2.0 ** min(row.attempts - 1, 20), _LONGEST_PAUSE)
            row.next_try = now + max(backoff, min(failure.wait, _LONGEST_RETRY_AFTER))
        with self._control.transaction():
            if row.pending is None:
                deliveries.note_told(row.name, event, draft.identities)
            deliveries.save(row)
