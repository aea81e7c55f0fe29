"""An alert as the API, the event stream and the destinations show it."""

import msgspec

from layerwatch_proto.messages import Feature, Row
from layerwatch_server._alerting import wording
from layerwatch_server._alerting.incident import Incident, TrackedFinding
from layerwatch_server._alerting.wording import Json
from layerwatch_server._store.alert_rows import AlertRow
from layerwatch_server._store.rows import RunRow

__all__ = ["Json", "of_incident", "of_row"]


def of_incident(incident: Incident) -> Json:
    lead, separate, is_firing = incident.lead, incident.separate(), incident.is_firing
    cause = _finding(lead, is_firing, False)
    skipped = {each.finding.since for each in incident.findings if each.finding.was_skipped}
    if lead.finding.since in skipped and lead.rule != "skipped_step":
        cause["message"] += " Its update was skipped."
    named = [each for each in (lead, *incident.findings) if each.finding.features]
    # A lasting change says more of the columns than one request does.
    named.sort(key=lambda each: each.rule == "odd_input")
    if named and named[0] is not lead and named[0] not in separate:
        cause["message"] += f" {named[0].finding.summary}"
    onsets = (each.finding.since for each in (lead, *incident.earlier[:1]))
    # Findings of one step on one rank are about the same batch.
    at_onset = (
        each.finding.rows
        for each in (lead, *incident.findings)
        if (each.finding.since, each.rank) == (lead.finding.since, lead.rank)
    )
    alert = {name: value for name, value in cause.items() if name != "separate"} | {
        "severity": incident.severity,
        "state": "firing" if is_firing else "resolved",
        "resolution": None if is_firing else incident.resolution,
        "step": incident.step,
        "since": min(onsets),
        "resolved_step": incident.ended,
        "rows": _listed(next((rows for rows in at_onset if rows), [])),
        "features": _listed(named[0].finding.features if named else []),
        "cause": cause,
        "effects": [
            _finding(each, is_firing, each in separate)
            for each in incident.findings
            if each is not lead
        ],
        "earlier": [_finding(each, False, False) for each in incident.earlier],
    }
    return wording.headed_by(alert, wording.distinct(alert))


def of_row(row: AlertRow, run: RunRow) -> Json:
    """What was shown when it was stored, though a later version might group it otherwise."""
    shown: Json = msgspec.json.decode(row.shown)
    names = {"id": row.id, "run_id": run.id, "run_name": run.name, "project": run.project}
    times = {"fired": row.fired, "resolved": row.resolved, "acknowledged": row.acknowledged}
    remarks = msgspec.json.decode(row.acknowledgements)
    people = {
        "acknowledgements": remarks,
        "note": next((each["note"] for each in reversed(remarks) if each["note"]), ""),
        "closed": row.closed and msgspec.json.decode(row.closed),
    }
    return names | {"attempt": row.attempt} | shown | times | people


def _finding(tracked: TrackedFinding, may_fire: bool, is_separate: bool) -> Json:
    finding = tracked.finding
    names = ("severity", "step", "since", "layer", "label", "measure", "observed", "expected")
    return {name: getattr(finding, name) for name in names} | {
        "rule": tracked.rule,
        "state": "firing" if may_fire and tracked.ended is None else "resolved",
        "message": finding.summary,
        "advice": finding.advice,
        "rank": tracked.rank,
        "rows": _listed(finding.rows),
        "features": _listed(finding.features),
        "plot": msgspec.to_builtins(finding.plot),
        "separate": is_separate,
    }


def _listed(items: list[Row] | list[Feature]) -> list[Json]:
    return list(map(msgspec.structs.asdict, items))
