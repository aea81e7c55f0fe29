"""Folds the findings of all of an attempt's ranks into one alert for each incident."""

import json
from typing import get_args

from layerwatch_server._alerting.rule import Cleared, Finding, Firing
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import AlertRow, Severity, StreamRow

# A fault that comes back this soon is the same incident.
_REOPEN_WITHIN_STEPS = 100
_SEVERITIES = get_args(Severity)


def apply(
    control: ControlStore, stream: StreamRow, rule: str, finding: Finding, now: float
) -> None:
    alert = control.alerts.latest(stream.run, stream.attempt, rule)
    if isinstance(finding, Cleared):
        if alert is not None and alert.resolved is None:
            _clear(alert, stream, finding, now)
            control.alerts.save(alert)
        return
    if stream.world_size > 1:
        message = f"Rank {stream.rank}: {finding.message}"
        finding = Firing(finding.step, finding.severity, finding.layer, message)
    if alert is None or _is_long_over(alert, finding):
        facts = (finding.severity, finding.step, finding.layer, finding.message, finding.step)
        alert = AlertRow(None, stream.run, stream.attempt, rule, *facts, "[]", now)
    _update(alert, stream, finding)
    control.alerts.save(alert)


def resolve_earlier_attempts(
    control: ControlStore, run: int, attempt: int, step: int, now: float
) -> None:
    for alert in control.alerts.oldest(run, firing=True):
        if alert.attempt < attempt:
            alert.resolved, alert.resolved_step, alert.streams = now, step, "[]"
            control.alerts.save(alert)


def _is_long_over(alert: AlertRow, finding: Firing) -> bool:
    ended = alert.resolved_step
    return ended is not None and finding.step > ended + _REOPEN_WITHIN_STEPS


def _clear(alert: AlertRow, stream: StreamRow, finding: Cleared, now: float) -> None:
    remaining = [number for number in json.loads(alert.streams) if number != stream.number]
    alert.streams = json.dumps(remaining)
    if not remaining:
        alert.resolved, alert.resolved_step = now, finding.step


def _update(alert: AlertRow, stream: StreamRow, finding: Firing) -> None:
    """The earliest evidence of an origin wins. The step where the alert fired stays."""
    alert.streams = json.dumps(sorted({*json.loads(alert.streams), stream.number}))
    alert.resolved = alert.resolved_step = None
    alert.severity = max(alert.severity, finding.severity, key=_SEVERITIES.index)
    if (finding.layer is None, finding.step) <= (alert.layer is None, alert.origin_step):
        alert.layer, alert.message, alert.origin_step = finding.layer, finding.message, finding.step
