"""Routes that read, follow, acknowledge and close alerts."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from functools import cache
from typing import Annotated, Any, Literal

import msgspec
from fastapi import APIRouter, Depends, Header, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import EventSourceResponse, ServerSentEvent

from layerwatch_proto import limits
from layerwatch_server._access import Grant
from layerwatch_server._alerting import public
from layerwatch_server._alerting.incident import Resolution
from layerwatch_server._api import alert_models as models
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import (
    Count,
    Name,
    TheCaller,
    ThePaging,
    TheRun,
    TheServices,
    TheStores,
    TheWriter,
    find_run,
)
from layerwatch_server._api.traffic import ConcurrencyLimit
from layerwatch_server._delivery.muting import acting_on, is_silenced
from layerwatch_server._store.alert_rows import AlertRow, Remark
from layerwatch_server._store.control import ControlStore

router = APIRouter(tags=["alerts"])

_POLL_SECONDS = 0.1
_EVENTS_AT_ONCE = 500
# Each event holds them all.
_MOST_ACKNOWLEDGEMENTS = 200
Id = Annotated[int, Path(ge=0, le=limits.LARGEST_COUNT)]


@router.get("/alerts", response_model=Page[models.Alert])
def list_alerts(
    stores: TheStores,
    caller: TheCaller,
    paging: ThePaging,
    run: Name = None,
    project: Name = None,
    state: models.AlertState | None = None,
    resolution: Resolution | None = None,
    order: Literal["asc", "desc"] = "asc",
) -> Any:
    """Alerts of one run or of all, by default oldest first. Resolved ones stay listed."""
    control, projects, is_descending = stores.control, caller.within(project), order == "desc"
    number = None if run is None else find_run(run, stores, caller).number
    firing = None if state is None else state == "firing"
    (first,) = paging.position(limits.LARGEST_COUNT if is_descending else 0)
    alerts = control.alerts.matching(
        number, firing, projects, first, paging.limit + 1, is_descending, resolution
    )
    return paging.page(alerts, lambda alert: alert.id, _Presenter(control).of_row)


def _first_event(
    stores: TheStores,
    after: Count = None,
    last_event_id: Annotated[int | None, Header(ge=0, le=limits.LARGEST_COUNT)] = None,
) -> int:
    """A browser reconnects to the same address, so its header outranks the parameter."""
    latest = stores.control.alerts.last_event()
    return min(next(each for each in (last_event_id, after, latest) if each is not None), latest)


@router.get(
    "/alerts/events",
    response_class=EventSourceResponse,
    dependencies=[Depends(ConcurrencyLimit("event streams", in_all=500, each=100))],
)
async def follow_alerts(
    request: Request,
    services: TheServices,
    caller: TheCaller,
    cursor: Annotated[int, Depends(_first_event)],
    run: Name = None,
    project: Name = None,
) -> AsyncIterator[ServerSentEvent]:
    """Each change of an alert from now on, or from after the event `after` or `Last-Event-ID`."""
    stores = services.stores

    def poll(after: int) -> tuple[int, list[ServerSentEvent]]:
        events, presenter = stores.control.alerts.events(after, _EVENTS_AT_ONCE), None
        found = []
        for event in events:
            alert, presenter = json.loads(event.body), presenter or _Presenter(stores.control)
            is_wanted = run in (None, alert["run_id"]) and project in (None, alert["project"])
            if is_wanted and caller.sees(alert["project"]):
                # In ASCII, so that no reader takes a character of a name for a line's end.
                data = json.dumps(presenter.of_alert(alert))
                found.append(ServerSentEvent(raw_data=data, event=event.type, id=str(event.id)))
        return events[-1].id if events else after, found

    # This gives a reader that reconnects before the first event a place to go on from.
    yield ServerSentEvent(id=str(cursor), retry=1000)
    while not request.app.state.is_stopping():
        before, events = cursor, list[ServerSentEvent]()
        # This look is far cheaper than a trip to a thread.
        if stores.control.alerts.last_event() > cursor:
            cursor, events = await run_in_threadpool(poll, cursor)
        # Its token may have been revoked since it began.
        if services.verifier.grant(request.state.key) is None:
            return
        for each in events:
            yield each
        if cursor == before:
            await asyncio.sleep(_POLL_SECONDS)


@router.get("/alerts/{id}", response_model=models.Alert)
def get_alert(id: Id, stores: TheStores, caller: TheCaller) -> Any:
    """One alert."""
    return _Presenter(stores.control).of_row(_find(id, stores.control, caller))


@router.post("/alerts/{id}/acknowledge", response_model=models.Alert)
def acknowledge_alert(
    id: Id, stores: TheStores, writer: TheWriter, body: models.NewRemark | None = None
) -> Any:
    """Say that someone is on it. Destinations hear only of what is graver or newer, and its end."""
    control, now = stores.control, time.time()
    with control.transaction():
        row = _find(id, control, writer)
        remarks = msgspec.json.decode(row.acknowledgements, type=list[Remark])
        if len(remarks) >= _MOST_ACKNOWLEDGEMENTS:
            raise HTTPException(409, f"an alert keeps at most {len(remarks)} acknowledgements")
        remarks.append(_remark(now, writer, body))
        row.acknowledged, row.acknowledgements = now, msgspec.json.encode(remarks).decode()
        control.alerts.save(row)
        alert = public.of_row(row, control.runs.numbered(row.run))
        control.alerts.add_event(id, "acknowledged", now, alert)
    return _Presenter(control).of_alert(alert)


@router.post(
    "/alerts/{id}/close",
    response_model=models.Alert,
    # Each one pauses ingest.
    dependencies=[Depends(ConcurrencyLimit("closings", in_all=2, each=1))],
)
def close_alert(
    request: Request,
    id: Id,
    stores: TheStores,
    writer: TheWriter,
    body: models.NewRemark | None = None,
) -> Any:
    """Resolve it by hand. Its fault raises another only by getting graver, or by returning."""
    control = stores.control
    _find(id, control, writer)
    with request.app.state.ingest.paused() as handler:
        row = _find(id, control, writer)
        if (resolution := json.loads(row.shown)["resolution"]) not in (None, "run_ended"):
            raise HTTPException(409, f"the alert is over already: its resolution is `{resolution}`")
        handler.close_alert(row, _remark(time.time(), writer, body))
    return _Presenter(control).of_row(_find(id, control, writer))


@router.post(
    "/runs/{id}/baseline",
    status_code=204,
    dependencies=[Depends(ConcurrencyLimit("changes of a baseline", in_all=2, each=1))],
)
def change_baseline(
    request: Request, run: TheRun, writer: TheWriter, body: models.BaselineChange
) -> None:
    """Accept a live run's inputs as the new normal, or pin its baseline."""
    with request.app.state.ingest.paused() as handler:
        if not handler.mark_baseline(run.number, body.action, time.time()):
            raise HTTPException(409, "the run has no live process, so no baseline to change")


def _remark(now: float, caller: Grant, body: models.NewRemark | None) -> Remark:
    """A caller may name itself only where the server does not know it."""
    body = body or models.NewRemark()
    name = caller.user or (caller.token and f"token {caller.token}") or body.user
    return Remark(now, name or None, body.note)


def _find(alert: int, control: ControlStore, caller: Grant) -> AlertRow:
    row = control.alerts.find(alert)
    if row is None or not caller.sees(control.runs.numbered(row.run).project):
        raise HTTPException(404, f"there is no alert with the id {alert}")
    return row


class _Presenter:
    """Gives alerts their public form, with the silences in force when it was made."""

    def __init__(self, control: ControlStore) -> None:
        self._run = cache(control.runs.numbered)
        self._silences = control.silences.active(time.time())

    def of_row(self, row: AlertRow) -> public.Json:
        return self.of_alert(public.of_row(row, self._run(row.run)))

    def of_alert(self, alert: public.Json) -> public.Json:
        acting = acting_on(alert, self._silences)
        muting = {"silenced": is_silenced(alert, acting), "silences": msgspec.to_builtins(acting)}
        return alert | muting
