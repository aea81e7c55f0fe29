"""Which of an alert's findings a destination is to be told of."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from layerwatch_proto.messages import SEVERITIES
from layerwatch_server._alerting import wording
from layerwatch_server._alerting.rule import matches
from layerwatch_server._alerting.wording import Identity, Json
from layerwatch_server._delivery.notifier import Destination
from layerwatch_server._store.alert_rows import SilenceRow


class Heard(NamedTuple):
    """An alert as a destination last heard of it, and which of its findings it has heard of."""

    alert: Json
    identities: Collection[Identity]

    @property
    def findings(self) -> list[Json]:
        found = wording.distinct(self.alert)
        return [each for each in found if wording.identity(each) in self.identities]


def is_silenced(alert: Json, silences: Sequence[SilenceRow]) -> bool:
    """Whether nothing of it gets through."""
    findings = wording.distinct(alert)
    firing = [each for each in findings if each["state"] == "firing"]
    return all(_is_muted(each, alert, silences) for each in firing or findings)


def acting_on(alert: Json, silences: Sequence[SilenceRow]) -> list[SilenceRow]:
    """Those that mute any of its findings."""
    findings = wording.distinct(alert)
    return [each for each in silences if any(_is_muted(x, alert, [each]) for x in findings)]


def wanted(alert: Json, destination: Destination, silences: Sequence[SilenceRow]) -> list[Json]:
    if not any(matches(alert["project"], each) for each in destination.projects):
        return []
    return [
        finding
        for finding in wording.distinct(alert)
        if wording.level(finding) >= SEVERITIES.index(destination.severity)
        and not _is_muted(finding, alert, silences)
    ]


def unheard(findings: Sequence[Json], heard: Heard | None) -> list[Json]:
    """After the end of an alert, whatever fires is news again."""
    if heard is None:
        return list(findings)
    was_over = heard.alert["state"] == "resolved"
    return [
        each
        for each in findings
        if wording.identity(each) not in heard.identities
        or (was_over and each["state"] == "firing")
    ]


def _is_muted(finding: Json, alert: Json, silences: Sequence[SilenceRow]) -> bool:
    return any(
        silence.project in ("*", alert["project"])
        and (matches(alert["run_id"], silence.run) or matches(alert["run_name"], silence.run))
        and matches(finding["rule"], silence.rule)
        and wording.level(finding) <= SEVERITIES.index(silence.severity)
        and (
            silence.layer == "*"
            or (finding["layer"] is not None and matches(finding["layer"], silence.layer))
        )
        for silence in silences
    )
