"""Routes for silences and destinations."""

import time
from difflib import get_close_matches
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException
from msgspec.structs import asdict, replace

from layerwatch_server._alerting.detectors import DETECTORS
from layerwatch_server._alerting.user_input import plain_name
from layerwatch_server._api import alert_models as models
from layerwatch_server._api.alerts import Id
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import TheCaller, TheServices, TheStores, TheWriter, scope_of
from layerwatch_server._delivery.worker import DeliveryWorker
from layerwatch_server._store.alert_rows import SilenceRow

router = APIRouter(tags=["delivery"])

_MOST_SILENCES = 1000
# A name that is this like a detector's is taken for a slip, since a rule may be yet to come.
_SLIP_LIKENESS = 0.85


@router.get("/silences", response_model=Page[models.Silence])
def list_silences(stores: TheStores, caller: TheCaller) -> Any:
    """Those in force."""
    found = [s for s in stores.control.silences.active(time.time()) if caller.sees(s.project)]
    return {"items": msgspec.to_builtins(found), "next": None}


@router.post("/silences", response_model=models.Silence, status_code=201)
def add_silence(silence: models.NewSilence, services: TheServices, writer: TheWriter) -> Any:
    """Keep matching alerts from the destinations for a while. They are still raised and listed.

    One that is the same as a silence in force prolongs that.
    """
    silences, now = services.stores.control.silences, time.time()
    project = scope_of(silence.project if "project" in silence.model_fields_set else None, writer)
    if sum(each.project == project for each in silences.active(now)) >= _MOST_SILENCES:
        raise HTTPException(422, f"a project has at most {_MOST_SILENCES} silences in force")
    fields: dict[str, Any] = silence.model_dump(exclude={"seconds"})
    own = {
        name
        for scope, name in services.rule_registry.policy.rules
        if writer.sees(scope) or scope == "*"
    }
    if silence.rule not in own:
        fields["rule"] = _detectors_meant(silence.rule)
    fields["project"] = project
    with services.stores.control.transaction():
        same = [x for x in silences.active(now) if asdict(x).items() >= fields.items()]
        row = same[0] if same else SilenceRow(None, created=now, until=now, **fields)
        row = replace(row, until=max(row.until, now + silence.seconds))
        return asdict(row) | {"id": silences.add(row)}


@router.delete("/silences/{id}", status_code=204)
def end_silence(id: Id, stores: TheStores, writer: TheWriter) -> None:
    """What it held back, and still fires, is then sent."""
    silences, now = stores.control.silences, time.time()
    is_own = any(each.id == id and writer.sees(each.project) for each in silences.active(now))
    if not (is_own and silences.end(id, now)):
        raise HTTPException(404, f"there is no silence in force with the id {id}")


@router.get("/destinations", response_model=Page[models.Destination])
def list_destinations(services: TheServices, caller: TheCaller) -> Any:
    """How delivery is going, for those that serve only the caller's projects."""
    own = [c for c in services.dispatcher.workers if all(map(caller.sees, c.destination.projects))]
    return {"items": list(map(_status, own)), "next": None}


def _detectors_meant(rule: str) -> str:
    """A silence with a slip in it would mute nothing, and nobody would know."""
    if (name := plain_name(rule)) in DETECTORS:
        return name
    close = get_close_matches(name, DETECTORS, 1, _SLIP_LIKENESS)
    if close and not set("*?[") & set(rule):
        raise HTTPException(422, f"`rule`: there is no rule {rule!r}; did you mean `{close[0]}`?")
    return rule


def _status(worker: DeliveryWorker) -> dict[str, Any]:
    row = worker.row
    is_retrying = row.pending is not None and row.attempts > 0
    state = "gone" if row.is_gone else "retrying" if is_retrying else "ok"
    return asdict(row) | {"type": worker.destination.type, "state": state}
