"""Routes for silences and destinations."""

import time
from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request

from layerwatch_server._api import alert_models as models
from layerwatch_server._api.alerts import Id
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import TheStores
from layerwatch_server._delivery.courier import Courier
from layerwatch_server._store.rows import SilenceRow

router = APIRouter(tags=["delivery"])

_MOST_SILENCES = 1000


@router.get("/silences", response_model=Page[models.Silence])
def list_silences(stores: TheStores) -> Any:
    """Those in force."""
    return {"items": msgspec.to_builtins(stores.control.silences.active(time.time())), "next": None}


@router.post("/silences", response_model=models.Silence, status_code=201)
def add_silence(silence: models.NewSilence, stores: TheStores) -> Any:
    """Keep matching alerts from the destinations for a while. They are still raised and listed."""
    silences, now = stores.control.silences, time.time()
    if len(silences.active(now)) >= _MOST_SILENCES:
        raise HTTPException(422, f"a server has at most {_MOST_SILENCES} silences in force")
    fields: dict[str, Any] = silence.model_dump(exclude={"seconds"}) | {
        "created": now,
        "until": now + silence.seconds,
    }
    return fields | {"id": silences.add(SilenceRow(None, **fields))}


@router.delete("/silences/{id}", status_code=204)
def end_silence(id: Id, stores: TheStores) -> None:
    """What it held back, and still fires, is then sent."""
    if not stores.control.silences.end(id, time.time()):
        raise HTTPException(404, f"there is no silence in force with the id {id}")


@router.get("/destinations", response_model=Page[models.Destination])
def list_destinations(request: Request) -> Any:
    """How delivery is going. Only the server's configuration file sets destinations."""
    return {"items": list(map(_status, request.app.state.dispatch.couriers)), "next": None}


def _status(courier: Courier) -> dict[str, Any]:
    row = courier.row
    is_retrying = row.pending is not None and row.attempts > 0
    state = "gone" if row.is_gone else "retrying" if is_retrying else "ok"
    return msgspec.structs.asdict(row) | {"type": courier.destination.type, "state": state}
