"""Whether a destination is to be told of an event."""

from collections.abc import Iterable

from layerwatch_proto.messages import SEVERITIES
from layerwatch_server._alerting.public import Json
from layerwatch_server._alerting.rule import matches
from layerwatch_server._delivery.notifier import Destination
from layerwatch_server._store.alert_rows import SilenceRow

_NEWSWORTHY = ("state", "severity", "rule", "layer")


def is_silenced(alert: Json, silences: Iterable[SilenceRow]) -> bool:
    return any(
        silence.project in ("*", alert["project"])
        and (matches(alert["run_id"], silence.run) or matches(alert["run_name"], silence.run))
        and matches(alert["rule"], silence.rule)
        and (
            silence.layer == "*"
            or (alert["layer"] is not None and matches(alert["layer"], silence.layer))
        )
        for silence in silences
    )


def is_wanted(alert: Json, destination: Destination, silences: Iterable[SilenceRow]) -> bool:
    is_grave = SEVERITIES.index(alert["severity"]) >= SEVERITIES.index(destination.severity)
    is_ours = any(matches(alert["project"], each) for each in destination.projects)
    return is_grave and is_ours and not is_silenced(alert, silences)


def is_news(alert: Json, told: Json | None) -> bool:
    """A further effect is not. The end of what was announced always is."""
    if alert["state"] == "resolved":
        return told is not None and told["state"] == "firing"
    has_changed = told is None or any(alert[name] != told[name] for name in _NEWSWORTHY)
    return has_changed and alert["acknowledged"] is None
