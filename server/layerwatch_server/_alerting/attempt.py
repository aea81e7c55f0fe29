"""One attempt's incidents, kept in step with the stored alerts and their log of events."""

import json
from collections.abc import Iterable

import msgspec

from layerwatch_proto.messages import SEVERITIES, AlertNote
from layerwatch_server._alerting import public
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.incidents import Incident, Incidents, TrackedFinding
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.peers import Peers
from layerwatch_server._catalogue import Catalogue
from layerwatch_server._store.alert_rows import AlertRow
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow

_MOST_LOADED = 1000


class AttemptAlerts:
    """One attempt's incidents and their stored alerts, shared by its streams.

    The ingest thread owns it, and changes it only inside a transaction.
    """

    def __init__(
        self, control: ControlStore, run: RunRow, attempt: int, catalogue: Catalogue
    ) -> None:
        self.layout = Layout(catalogue.series, catalogue.layers)
        self.peers = Peers()
        self._control = control
        self.run = run
        self.attempt = attempt
        rows = control.alerts.latest(run.number, attempt, _MOST_LOADED)
        self.incidents = Incidents(
            [
                Incident(r.step, msgspec.json.decode(r.findings, type=list[TrackedFinding]), r.id)
                for r in rows
            ]
        )
        self._is_superseded = control.runs.streams(run.number)[-1].attempt > attempt

    def apply(self, changes: Iterable[Change], stream: StreamRow, now: float) -> None:
        rank = stream.rank if stream.world_size > 1 else None
        changed = [self.incidents.apply(change, stream.number, rank) for change in changes]
        for incident in dict.fromkeys(filter(None, changed)):
            # What a former attempt sends late is history.
            if self._is_superseded:
                _end(incident, incident.step)
            self._store(incident, now)

    def supersede(self, step: int, now: float) -> None:
        self._is_superseded = True
        for incident in self.incidents.all:
            if incident.is_firing:
                _end(incident, step)
                self._store(incident, now)

    def notes(self, told: dict[int, str]) -> list[AlertNote]:
        """For a client: the alerts that are new to it, or graver. They are entered in `told`."""
        found = []
        for each in self.incidents.all:
            if each.id is not None and told.get(each.id) != each.severity:
                told[each.id], lead = each.severity, each.lead
                facts = (each.step, lead.finding.layer, each.message)
                state = "firing" if each.is_firing else "resolved"
                found.append(AlertNote(each.id, lead.rule, each.severity, state, *facts))  # type: ignore[arg-type]
        return found

    def _store(self, incident: Incident, now: float) -> None:
        alerts, shown = self._control.alerts, public.of_incident(incident)
        row = None if incident.id is None else alerts.find(incident.id)
        before = None if row is None else json.loads(row.shown)
        row = row or AlertRow(None, self.run.number, self.attempt, incident.step, "", "", now)
        row.findings = msgspec.json.encode(incident.findings).decode()
        row.shown = msgspec.json.encode(shown).decode()
        has_fired = before is None or (before["state"] == "resolved" and incident.is_firing)
        if has_fired or (
            before and SEVERITIES.index(incident.severity) > SEVERITIES.index(before["severity"])
        ):
            row.acknowledged = None
        row.resolved = None if incident.is_firing else row.resolved or now
        incident.id = row.id = alerts.save(row)
        alert = public.of_row(row, self.run)
        if has_fired:
            # One that came and went within a batch is announced like any other.
            firing = {"state": "firing", "resolved": None, "resolved_step": None}
            alerts.add_event(row.id, "fired", now, alert | firing)
        if not incident.is_firing and (before is None or before["state"] == "firing"):
            alerts.add_event(row.id, "resolved", now, alert)
        elif not has_fired and shown != before:
            alerts.add_event(row.id, "updated", now, alert)


def _end(incident: Incident, step: int) -> None:
    for tracked in incident.findings:
        tracked.streams, tracked.ended = [], step if tracked.ended is None else tracked.ended
