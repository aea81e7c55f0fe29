"""Prometheus's Alertmanager, through its second API."""

import time
from datetime import UTC, datetime

from layerwatch_server._alerting.public import Json
from layerwatch_server._delivery.notifier import HttpNotifier, Notification, headline

_LABELS = ("project", "run_id", "run_name", "severity", "layer")
# Alertmanager drops what ends while it waits to group it, as when a job stops at its first NaN.
_LINGER_SECONDS = 300.0


class AlertmanagerNotifier(HttpNotifier):
    """Posts an alert to Alertmanager, again and again while it fires."""

    repeats = True

    def send(self, notification: Notification) -> None:
        # Each finding is an alert there, so that its routes and silences see them all.
        alerts = [_as_posted(each, notification.link, None) for each in notification.findings]
        linger = _LINGER_SECONDS if notification.alert["resolution"] == "run_ended" else 0.0
        # Labels are an alert's identity there, so one whose labels change must be ended.
        present = [each["labels"] for each in alerts]
        alerts += [
            _as_posted(each, notification.link, time.time() + linger * (each["state"] == "firing"))
            for each in notification.previous
            if _labels(each) not in present
        ]
        url = self.destination.url.rstrip("/").removesuffix("/api/v2/alerts")
        self.post(f"{url}/api/v2/alerts", json=alerts)


def _labels(alert: Json) -> dict[str, str]:
    labels = {name: alert[name] for name in _LABELS if alert[name]}
    return labels | {"alertname": alert["rule"], "alert_id": str(alert["id"]), "job": "layerwatch"}


def _as_posted(alert: Json, link: str, ended: float | None) -> Json:
    annotations = {
        "summary": headline(alert),
        "description": alert["message"],
        "step": str(alert["step"]),
    }
    posted = {
        "labels": _labels(alert),
        "annotations": annotations,
        "startsAt": _text(alert["fired"]),
    }
    return posted | ({"endsAt": _text(ended)} if ended else {}) | {"generatorURL": link}


def _text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
