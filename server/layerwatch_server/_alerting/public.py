"""An alert as the API, the event stream and the destinations show it."""

from typing import Any

import msgspec

from layerwatch_server._alerting.incidents import Incident, TrackedFinding
from layerwatch_server._store.alert_rows import AlertRow
from layerwatch_server._store.rows import RunRow

Json = dict[str, Any]


def of_incident(incident: Incident) -> Json:
    lead = incident.lead
    effects = [
        {"rule": tracked.rule, "severity": tracked.finding.severity, "step": tracked.finding.step}
        | {"layer": tracked.finding.layer, "message": tracked.finding.summary}
        | {"state": "firing" if tracked.ended is None else "resolved"}
        | _evidence(tracked)
        for tracked in incident.findings
        if tracked is not lead
    ]
    return _evidence(lead) | {
        "rule": lead.rule,
        "severity": incident.severity,
        "state": "firing" if incident.is_firing else "resolved",
        "step": incident.step,
        "layer": lead.finding.layer,
        "message": incident.message,
        "advice": lead.finding.advice,
        "resolved_step": incident.ended,
        "effects": effects,
    }


def of_row(row: AlertRow, run: RunRow) -> Json:
    """What was shown when it was stored, though a later version might group it otherwise."""
    shown: Json = msgspec.json.decode(row.shown)
    names = {"id": row.id, "run_id": run.id, "run_name": run.name, "project": run.project}
    times = {"fired": row.fired, "resolved": row.resolved, "acknowledged": row.acknowledged}
    return names | {"attempt": row.attempt} | shown | times | {"note": row.note}


def _evidence(tracked: TrackedFinding) -> Json:
    names = ("since", "label", "measure", "observed", "expected")
    facts = {"rank": tracked.rank, "plot": msgspec.to_builtins(tracked.finding.plot)}
    return {name: getattr(tracked.finding, name) for name in names} | facts
