"""One attempt's incidents, kept in step with the stored alerts, the rules and the run's end."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping

from layerwatch_proto.messages import AlertNote
from layerwatch_server._alerting import public, stored
from layerwatch_server._alerting.detector import Settings
from layerwatch_server._alerting.finding import Change
from layerwatch_server._alerting.incident import Incident
from layerwatch_server._alerting.incidents import Incidents
from layerwatch_server._alerting.job_notes import JobNotes, Told
from layerwatch_server._alerting.layout import Layout
from layerwatch_server._alerting.peers import Peers
from layerwatch_server._alerting.policy import Policy
from layerwatch_server._store.alert_rows import AlertRow, Remark
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow

_MOST_LOADED = 1000
_KEYS = itertools.count()


class AttemptAlerts:
    """One attempt's incidents and their stored alerts, shared by its streams.

    The ingest thread owns it, and changes it only inside a transaction.
    """

    def __init__(self, control: ControlStore, run: RunRow, attempt: int, layout: Layout) -> None:
        self.layout = layout
        self.key = next(_KEYS)
        # The names of the layers that have been described anew, in that order.
        self.described: list[str] = []
        self.peers = Peers()
        self._control = control
        self.run = run
        self.attempt = attempt
        self._followed: tuple[Policy, RunRow] | None = None
        self._chosen: Mapping[str, Settings] = {}
        self._notes = JobNotes()
        rows = control.alerts.latest(run.number, attempt, _MOST_LOADED)
        self.incidents = Incidents(list(map(stored.incident_of, rows)))
        for row in rows:
            self._notes.update(public.of_row(row, run))
        streams = control.runs.streams(run.number)
        self.ranks = {each.rank for each in streams if each.attempt == attempt}
        later = (each.started for each in streams if each.attempt > attempt)
        self._superseded_at = min(later, default=math.inf)

    def apply(self, changes: Iterable[Change], stream: StreamRow, now: float) -> None:
        rank = stream.rank if stream.world_size > 1 or len(self.ranks) > 1 else None
        changed = [each for c in changes for each in self.incidents.apply(c, stream.number, rank)]
        for incident in dict.fromkeys(changed):
            # What a former attempt sends late is history.
            if incident.is_firing and self._is_history(stream):
                incident.end(incident.step, "superseded")
            if incident.ended is not None and self._is_outdated(incident):
                incident.resolution = "rule_changed"
            self._store(incident, now)

    def supersede(self, later: StreamRow, now: float) -> None:
        self._superseded_at = min(self._superseded_at, later.started)
        streams = self._control.runs.streams(self.run.number)
        if all(self._is_history(each) for each in streams if each.attempt == self.attempt):
            for incident in self._firing():
                incident.end(later.start_step, "superseded")
                self._store(incident, now)

    def follow_policy(self, policy: Policy, step: int, now: float) -> None:
        """Firing alerts take their rules' present severity and advice, or end with their rules."""
        run = self.run
        if self._followed and self._followed[0] is policy and self._followed[1] is run:
            return
        self._followed = policy, run
        self._chosen = policy.for_run(run.project, run.id, run.name, json.loads(run.tags))
        for incident in self._firing():
            before = [(each.finding, each.ended) for each in incident.findings]
            for tracked in incident.findings:
                if settings := self._chosen.get(tracked.rule):
                    tracked.finding = settings.applied_to(tracked.finding)
                elif tracked.ended is None:
                    incident.end(step, "rule_removed", tracked.rule)
            if before != [(each.finding, each.ended) for each in incident.findings]:
                self._store(incident, now)

    def end_outdated(self, step: int, now: float) -> None:
        """For when no records will come, by which a rule's new condition could be judged."""
        for incident in filter(self._is_outdated, self._firing()):
            incident.end(step, "rule_changed")
            self._store(incident, now)

    def end_with_run(self, now: float) -> None:
        for incident in self._firing():
            incident.resolution = "run_ended"
            self._store(incident, now)

    def resume(self, stream: StreamRow, now: float) -> None:
        """A process that was given up has spoken again, so what it showed fires again."""
        for incident in self.incidents.all if not self._is_history(stream) else ():
            is_shown = any(stream.number in tracked.streams for tracked in incident.findings)
            if is_shown and incident.resolution == "run_ended":
                incident.resolution = "recovered"
                self._store(incident, now)

    def close(self, row: AlertRow, remark: Remark) -> None:
        """It has a transaction of its own, and changes nothing if that fails."""
        closed = stored.incident_of(row)
        closed.resolution = "closed"
        with self._control.transaction():
            self._store(closed, remark.time, remark)
        self.incidents.all = [closed if each.id == row.id else each for each in self.incidents.all]

    def notes(self, told: Told) -> list[AlertNote]:
        """For a client: the findings that are new to it, or graver. They are entered in `told`."""
        return self._notes.take_new(told)

    def _is_history(self, stream: StreamRow) -> bool:
        """A job that was only cut off from the server records on after its successor's start."""
        if stream.own_started is None or stream.own_recorded is None:
            return self._superseded_at < math.inf
        recorded = stream.started + stream.own_recorded - stream.own_started
        return recorded <= self._superseded_at < math.inf

    def _firing(self) -> list[Incident]:
        return [incident for incident in self.incidents.all if incident.is_firing]

    def _is_outdated(self, incident: Incident) -> bool:
        """Whether its rule's condition is no longer the one that raised it."""
        lead = incident.lead
        settings = self._chosen.get(lead.rule)
        return settings is not None and lead.finding.condition not in ("", settings.condition)

    def _store(self, incident: Incident, now: float, closed: Remark | None = None) -> None:
        alerts = self._control.alerts
        self._notes.update(stored.save(alerts, incident, self.run, self.attempt, now, closed))
