"""Routes about the server itself."""

import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Body, Depends, Header, HTTPException, Request, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from layerwatch_proto import limits
from layerwatch_server._access import ALL_PROJECTS
from layerwatch_server._api import models
from layerwatch_server._api.parameters import LISTING, TheCaller, TheServices, TheStores
from layerwatch_server._api.traffic import ConcurrencyLimit
from layerwatch_server._errors import StartupError
from layerwatch_server._reading.projects import projects
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.records import DamageError
from layerwatch_server._upkeep import backup
from layerwatch_server._upkeep.check import check_served
from layerwatch_server._upkeep.rolling import advance

open_router = APIRouter(tags=["server"])
router = APIRouter(tags=["server"])
# Outside the versioned API.
root_router = APIRouter(include_in_schema=False)

_WITHHELD = "a token for all projects shows the cause"
_MOST_DAMAGE = 100


@open_router.get("/health")
async def health(request: Request, services: TheServices) -> models.Health:
    """Whether the server is storing what it receives. It needs no token."""
    health, grant = services.health, request.state.grant
    # Errors may name any project's rules or files.
    sees_all = grant is not None and grant.projects is None

    def shown(error: str | None) -> str | None:
        return error if sees_all or error is None else _WITHHELD

    damage = services.stores.damage.lines()[:_MOST_DAMAGE]
    return models.Health(
        status="degraded" if damage or health.store_error else "ok",
        version=request.app.version,
        protocol=limits.VERSION,
        instance=request.app.state.instance,
        ingest_port=int(request.app.state.ingest.address.rpartition(":")[2]),
        auth=services.verifier.is_required,
        parts_stored=health.parts_stored,
        refused=dict(health.refused),
        store_error=health.obstacle or shown(health.commit_error),
        damage=damage if sees_all or not damage else [_WITHHELD],
        upkeep_error=shown(health.upkeep_error),
        config_error=shown(health.config_error),
        rule_errors=dict(health.rule_errors) if sees_all else {},
    )


@router.get("/me")
async def describe_caller(caller: TheCaller) -> models.Caller:
    """What the token allows."""
    names = [ALL_PROJECTS] if caller.projects is None else sorted(caller.projects)
    return models.Caller(token=caller.token, user=caller.user, role=caller.role, projects=names)


@router.get("/projects", response_model=models.Page[models.Project], dependencies=[LISTING])
def list_projects(services: TheServices, caller: TheCaller) -> Any:
    """Those with runs, and how much they hold."""
    return {"items": projects(services.stores, services.settings, caller.projects), "next": None}


@router.post(
    "/compact",
    status_code=204,
    dependencies=[Depends(ConcurrencyLimit("compactions", in_all=2, each=1))],
)
def compact(request: Request, stores: TheStores, caller: TheCaller) -> None:
    """Do now what the server does by itself in time: sort rows, roll them up, return disk space."""
    if not caller.has("admin") or caller.projects is not None:
        raise HTTPException(403, "this needs an `admin` token for all projects")
    stores.records.compact(request.app.state.is_stopping, "all")
    for run in stores.records.runs():
        with suppress(DeletedError, DamageError):
            while not request.app.state.is_stopping() and advance(stores, run):
                pass


@root_router.get("/metrics", dependencies=[LISTING])
def metrics(request: Request, caller: TheCaller) -> Response:
    return Response(request.app.state.metrics.text(caller), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _operator(request: Request, x_operator: Annotated[str, Header()] = "") -> Iterator[None]:
    """These reach the server's disk, so they take a secret that only the data folder holds."""
    if not secrets.compare_digest(x_operator.encode(), request.app.state.operator.encode()):
        raise HTTPException(403, "only the commands of `layerwatch-server` may ask this")
    try:
        yield
    except StartupError as error:
        raise HTTPException(422, str(error)) from None


@root_router.post("/operator/backup", status_code=204, dependencies=[Depends(_operator)])
def back_up(
    request: Request, services: TheServices, folder: Annotated[str, Body(embed=True)]
) -> None:
    pause = request.app.state.ingest.paused()
    backup.write(services.stores, services.verifier.store, Path(folder), pause)


@root_router.post("/operator/check", dependencies=[Depends(_operator)])
def check(services: TheServices) -> Response:
    found = check_served(services.stores, services.verifier.store)
    return Response(msgspec.json.encode(found), media_type="application/json")
