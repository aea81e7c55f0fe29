"""Keeps an incident as a stored alert, and logs each change of it as an event."""

import msgspec

from layerwatch_server._alerting import public, wording
from layerwatch_server._alerting.incident import Incident, Resolution, TrackedFinding
from layerwatch_server._alerting.wording import Json
from layerwatch_server._store.alert_rows import AlertRow, Remark
from layerwatch_server._store.control_alerts import Alerts
from layerwatch_server._store.rows import RunRow

_AS_FIRING = {"state": "firing", "resolution": None, "resolved": None, "resolved_step": None}
_decode_findings = msgspec.json.Decoder(list[TrackedFinding]).decode


def incident_of(row: AlertRow) -> Incident:
    findings, earlier = _decode_findings(row.findings), _decode_findings(row.earlier)
    resolution: Resolution = msgspec.json.decode(row.shown)["resolution"] or "recovered"
    return Incident(row.step, findings, row.id, earlier, resolution)


def save(
    alerts: Alerts,
    incident: Incident,
    run: RunRow,
    attempt: int,
    now: float,
    closed: Remark | None = None,
) -> Json:
    """Call inside a transaction. Returns the alert as it now is."""
    row = None if incident.id is None else alerts.find(incident.id)
    before = None if row is None else public.of_row(row, run)
    row = row or AlertRow(None, run.number, attempt, incident.step, "", "", now)
    row.findings, row.earlier = _json(incident.findings), _json(incident.earlier)
    row.shown = _json(public.of_incident(incident))
    row.resolved = None if incident.is_firing else row.resolved or now
    row.closed = row.closed if closed is None else _json(closed)
    has_news, incident.has_news = incident.has_news or before is None, False
    if has_news:
        row.acknowledged = None
    incident.id = row.id = alerts.save(row)
    alert = public.of_row(row, run)
    for event_type, body in _events(before, alert, has_news):
        alerts.add_event(row.id, event_type, now, body)
    return alert


def _events(before: Json | None, alert: Json, has_news: bool) -> list[tuple[str, Json]]:
    was_firing = before is not None and before["state"] == "firing"
    is_firing = alert["state"] == "firing"
    # What came and went within a batch is announced like anything else.
    if has_news or (is_firing and not was_firing):
        known = set(map(wording.identity, wording.distinct(before))) if before else set()
        new = [each for each in wording.distinct(alert) if wording.identity(each) not in known]
        announced = (wording.headed_by(alert, new) if new else alert) | _AS_FIRING
        events = [("updated" if was_firing else "fired", announced)]
        return events if is_firing else [*events, ("resolved", alert)]
    if was_firing and not is_firing:
        return [("resolved", alert)]
    return [] if alert == before else [("updated", alert)]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
