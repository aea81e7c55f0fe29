"""Prometheus's Alertmanager, through its second API."""

import time
from datetime import UTC, datetime

from layerwatch_server._alerting.public import Json
from layerwatch_server._delivery.notifier import HttpNotifier, Notification, headline

_LABELS = ("project", "run_id", "run_name", "severity", "layer")


class AlertmanagerNotifier(HttpNotifier):
    """Posts an alert to Alertmanager, again and again while it fires."""

    repeats = True

    def send(self, notification: Notification) -> None:
        alert, previous = notification.alert, notification.previous
        alerts = [_as_posted(notification, alert, alert["resolved"])]
        # Labels are an alert's identity there, so one whose labels change must be ended.
        if previous and previous["state"] == "firing" and _labels(previous) != _labels(alert):
            alerts.append(_as_posted(notification, previous, time.time()))
        url = self.destination.url.rstrip("/").removesuffix("/api/v2/alerts")
        self.post(f"{url}/api/v2/alerts", json=alerts)


def _labels(alert: Json) -> dict[str, str]:
    labels = {name: alert[name] for name in _LABELS if alert[name]}
    return labels | {"alertname": alert["rule"], "alert_id": str(alert["id"]), "job": "layerwatch"}


def _as_posted(notification: Notification, alert: Json, ended: float | None) -> Json:
    annotations = {
        "summary": headline(notification),
        "description": alert["message"],
        "step": str(alert["step"]),
    }
    posted = {
        "labels": _labels(alert),
        "annotations": annotations,
        "startsAt": _text(alert["fired"]),
    }
    return (
        posted | ({"endsAt": _text(ended)} if ended else {}) | {"generatorURL": notification.link}
    )


def _text(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
