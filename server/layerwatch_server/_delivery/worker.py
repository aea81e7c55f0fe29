"""Takes one destination through the log of events, in order, and retries what fails.

Its place in the log is stored, so each event is sent at least once, whatever restarts.
"""

import hashlib
import json
import logging
import threading
import time
from itertools import takewhile

from layerwatch_server._delivery import muting
from layerwatch_server._delivery.notifier import DeliveryError, Notification, Notifier
from layerwatch_server._store.alert_rows import DestinationRow, EventRow
from layerwatch_server._store.control import ControlStore

logger = logging.getLogger("layerwatch_server")

_POLL_SECONDS = 0.2
_LONGEST_PAUSE, _LONGEST_RETRY_AFTER = 300.0, 3600.0
# An event is given up after a day of failures, or after a few refusals.
_GIVE_UP_SECONDS, _MOST_REFUSALS = 86_400.0, 5
# Alerts that still fire are looked over this often, while their run has been heard from lately.
_REVIEW_SECONDS, _LIVE_SECONDS = 60.0, 3600.0
_MOST_AT_ONCE = 200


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
        self._to_review: list[EventRow] = []
        self._reviewed: tuple[float, list[int | None]] = (0.0, [])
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
                pause = _REVIEW_SECONDS

    def _work(self, now: float) -> bool:
        """Whether it tried to send something."""
        row = self.row
        if row.pending is None:
            before = row.cursor
            event = self._next_event(now) or self._next_for_review(now)
            if event is not None:
                row.pending, row.attempts, row.first_try = event.id, 0, now
            if (event is not None or row.cursor != before) and not self._stopping.is_set():
                self._control.deliveries.save(row)
        if row.pending is None or now < row.next_try:
            return False
        events = self._control.alerts.events(row.pending - 1, 1)
        if events and events[0].id == row.pending:
            self._send(events[0])
        else:
            # Its run has been deleted.
            row.pending = None
        return True

    def _next_event(self, now: float) -> EventRow | None:
        alerts = self._control.alerts
        for event in alerts.events(self.row.cursor, _MOST_AT_ONCE):
            if now - event.time < self.destination.wait_seconds:
                break
            self.row.cursor = event.id
            # What has been learnt of the alert meanwhile goes out in its place.
            later = (
                alerts.events(event.id, _MOST_AT_ONCE, event.alert)
                if event.type != "resolved"
                else []
            )
            latest = [event, *takewhile(lambda each: each.type != "resolved", later)][-1]
            if self._is_due(latest, now, repeats=False):
                return latest
        return None

    def _next_for_review(self, now: float) -> EventRow | None:
        """Alerts whose silence has ended, and those that the receiver must hear of again."""
        silences = [silence.id for silence in self._control.silences.active(now)]
        if now - self._reviewed[0] > _REVIEW_SECONDS or silences != self._reviewed[1]:
            self._reviewed = now, silences
            self._to_review = self._control.alerts.firing_events(
                now - _LIVE_SECONDS, self.row.cursor
            )
        while self._to_review:
            event = self._to_review.pop(0)
            is_latest = not self._control.alerts.events(event.id, 1, event.alert)
            if is_latest and self._is_due(event, now, self._notifier.repeats):
                return event
        return None

    def _is_due(self, event: EventRow, now: float, repeats: bool) -> bool:
        alert, told = json.loads(event.body), self._told(event)
        if told is not None and told.id > event.id:
            return False
        is_news = muting.is_news(alert, json.loads(told.body) if told else None)
        if alert["state"] == "resolved":
            return is_news
        is_wanted = muting.is_wanted(alert, self.destination, self._control.silences.active(now))
        return is_wanted and (is_news or (repeats and told is not None))

    def _told(self, event: EventRow) -> EventRow | None:
        return self._control.deliveries.told(self.destination.name, event.alert)

    def _send(self, event: EventRow) -> None:
        alert, told = json.loads(event.body), self._told(event)
        previous = json.loads(told.body) if told else None
        is_first = previous is None or previous["state"] == "resolved"
        kind = "resolved" if alert["state"] == "resolved" else "fired" if is_first else "updated"
        link = f"{self.public_url}/#/alerts/{event.alert}"
        identity = f"evt_{event.id}_{int(event.time * 1e6)}"
        failure = None
        try:
            self._notifier.send(Notification(identity, kind, event.time, alert, previous, link))
        except DeliveryError as error:
            failure = error
        except Exception as error:
            failure = DeliveryError(type(error).__name__, is_refusal=True)
        if not self._stopping.is_set():
            self._note(event, failure, time.time())

    def _note(self, event: EventRow, failure: DeliveryError | None, now: float) -> None:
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
                deliveries.note_told(row.name, event)
            deliveries.save(row)
