"""Chooses what one destination is sent next from the log of events, and words it."""

import json
from itertools import takewhile
from typing import NamedTuple

from layerwatch_proto.messages import Severity
from layerwatch_server._alerting import wording
from layerwatch_server._alerting.wording import Identity, Json
from layerwatch_server._delivery import muting
from layerwatch_server._delivery.muting import Heard
from layerwatch_server._delivery.notifier import Notification, Notifier
from layerwatch_server._store.alert_rows import DestinationRow, EventRow, ToldRow
from layerwatch_server._store.control import ControlStore

# Alerts that still fire are looked over this often, while their run has been heard from lately.
_REVIEW_SECONDS, _LIVE_SECONDS = 60.0, 3600.0
_MOST_AT_ONCE = 200


class Draft(NamedTuple):
    """A notification, and the findings that the destination will have heard of with it."""

    notification: Notification
    identities: list[Identity]


class Outbox:
    """One destination's way through the log of events. Its delivery thread owns it."""

    def __init__(self, control: ControlStore, notifier: Notifier, row: DestinationRow) -> None:
        self._control = control
        self._alerts = control.alerts
        self._destination = notifier.destination
        self._repeats = notifier.repeats
        self._row = row
        # By severity: up to which event no alert waits that the destination has not heard of.
        self._searched: dict[Severity, int] = {}
        self._to_review: list[EventRow] = []
        self._reviewed: tuple[float, list[int | None]] = (0.0, [])

    def next_unheard(self, severity: Severity, now: float) -> EventRow | None:
        """Of an alert that the destination has not yet heard of at this severity.

        It overtakes other alerts' events, which may be many or stuck, but not its own.
        """
        row, searched = self._row, self._searched
        while events := self._ripe(max(searched.get(severity, 0), row.cursor), now):
            for event in events:
                if due := self._unheard(event, severity, now):
                    return due
                searched[severity] = event.id
        return None

    def next_in_order(self, now: float) -> EventRow | None:
        """The cursor passes an event only once nothing of it is left to send."""
        for event in self._ripe(self._row.cursor, now):
            if due := self._due(event, now):
                return due
            self._row.cursor = event.id
        return None

    def next_for_review(self, now: float) -> EventRow | None:
        """Alerts whose silence has ended, and those that the receiver must hear of again."""
        silences = self._control.silences.active(now)
        in_force = [silence.id for silence in silences]
        if now - self._reviewed[0] > _REVIEW_SECONDS or in_force != self._reviewed[1]:
            self._reviewed = now, in_force
            events = self._alerts.firing_events(now - _LIVE_SECONDS, self._row.cursor)
            self._to_review = sorted(events, key=lambda each: -wording.level(json.loads(each.body)))
        while self._to_review:
            event = self._to_review.pop(0)
            is_latest = not self._alerts.events(event.id, 1, event.alert)
            draft = self.draft(event, now, "", self._repeats) if is_latest else None
            if draft and draft.notification.findings:
                return event
        return None

    def draft(self, event: EventRow, now: float, link: str, may_repeat: bool) -> Draft | None:
        """None if the destination is to hear nothing of that event."""
        alert = json.loads(event.body)
        told = self._control.deliveries.told(self._row.name, event.alert)
        if told is not None and told.event.id > event.id:
            return None
        heard = None if told is None else _heard(told)
        known = heard.findings if heard and heard.alert["state"] == "firing" else []
        previous = _one_by_one(heard.alert, known) if heard else []
        present: list[Json] = []
        identities = list(heard.identities) if heard else []
        if alert["state"] == "resolved":
            # The end of what was announced is always told.
            if not known:
                return None
            kind = "resolved"
            subject = Heard(alert, identities).findings or wording.distinct(alert)
        else:
            wanted = muting.wanted(alert, self._destination, self._control.silences.active(now))
            news = [] if alert["acknowledged"] else muting.unheard(wanted, heard)
            present = [f for f in wanted if f in news or f["state"] == "firing"]
            subject = news or (present if may_repeat and known else [])
            if not subject:
                return None
            kind = "updated" if known else "fired"
            told_of = {*identities, *map(wording.identity, subject)}
            identities = list(map(wording.identity, Heard(alert, told_of).findings))
        notification = Notification(
            f"evt_{event.id}_{int(event.time * 1e6)}{_suffix(event, told, subject)}",
            *(kind, event.time, wording.about(alert, subject)),
            *(_one_by_one(alert, present), previous, link),
        )
        return Draft(notification, identities)

    def _unheard(self, event: EventRow, severity: Severity, now: float) -> EventRow | None:
        alert = json.loads(event.body)
        if (alert["severity"], alert["state"]) != (severity, "firing"):
            return None
        after = self._row.cursor
        if told := self._control.deliveries.told(self._row.name, event.alert):
            if wording.level(json.loads(told.event.body)) >= wording.level(alert):
                return None
            after = max(after, told.event.id)
        own = self._alerts.events(after, _MOST_AT_ONCE, event.alert)
        return next(
            filter(None, (self._due(each, now) for each in own if each.id <= event.id)), None
        )

    def _ripe(self, after: int, now: float) -> list[EventRow]:
        events, wait = self._alerts.events(after, _MOST_AT_ONCE), self._destination.wait_seconds
        return list(takewhile(lambda event: now - event.time >= wait, events))

    def _due(self, event: EventRow, now: float) -> EventRow | None:
        """What has been learnt of the alert meanwhile goes out in its place."""
        if self.draft(event, now, "", False) is None:
            return None
        later = self._alerts.events(event.id, _MOST_AT_ONCE, event.alert)
        for each in later if event.type != "resolved" else ():
            if each.type == "resolved" or _has_moved_on(event, each):
                break
            event = each
        return event if self.draft(event, now, "", False) else None


def _heard(told: ToldRow) -> Heard:
    alert = json.loads(told.event.body)
    if told.findings is None:
        return Heard(alert, list(map(wording.identity, wording.distinct(alert))))
    return Heard(alert, list(map(tuple, json.loads(told.findings))))


def _one_by_one(alert: Json, findings: list[Json]) -> list[Json]:
    return [wording.about(alert, [each]) | {"state": each["state"]} for each in findings]


def _has_moved_on(event: EventRow, later: EventRow) -> bool:
    """Whether a finding has given way to its next occurrence."""
    return bool(json.loads(event.body)["earlier"] != json.loads(later.body)["earlier"])


def _suffix(event: EventRow, told: ToldRow | None, subject: list[Json]) -> str:
    """An event is told again when a silence on part of it ends, and receivers drop a known id."""
    if told is None or told.event.id != event.id:
        return ""
    return f"_{wording.distinct(json.loads(event.body)).index(subject[0])}"
