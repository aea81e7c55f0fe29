"""What the routes share: the services, the caller, the run in the path, filters and paging."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, HTTPException, Query, Request, Response

from layerwatch_proto import limits
from layerwatch_proto.messages import Phase, RecordKind
from layerwatch_server._access import ALL_PROJECTS, Grant
from layerwatch_server._api.traffic import ConcurrencyLimit
from layerwatch_server._reading.records import RunSlice, SeriesFilter
from layerwatch_server._reading.run_list import Listing
from layerwatch_server._services import Services
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow

_Row = TypeVar("_Row")
_LAYER = "A name or a glob. An exact name wins, and an empty value is the model itself."

# Reading competes with ingest for the interpreter, and takes memory.
COSTLY = Depends(ConcurrencyLimit("queries", in_all=4, each=2))
# Lists have slots of their own, so that they do not wait behind long reads.
LISTING = Depends(ConcurrencyLimit("lists", in_all=4, each=2))
Count = Annotated[int | None, Query(ge=0, le=limits.LARGEST_COUNT)]
Name = Annotated[str | None, Query(max_length=limits.NAME_CHARS)]


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _stores(request: Request) -> Stores:
    return (await _services(request)).stores


async def _grant(request: Request) -> Grant:
    grant: Grant = request.state.grant
    return grant


async def _writer(request: Request) -> Grant:
    grant = await _grant(request)
    if not grant.has("write"):
        raise HTTPException(403, "the token's role is `read`, and this needs `write`")
    return grant


TheServices = Annotated[Services, Depends(_services)]
TheStores = Annotated[Stores, Depends(_stores)]
TheCaller = Annotated[Grant, Depends(_grant)]
TheWriter = Annotated[Grant, Depends(_writer)]


async def _deadline(services: TheServices) -> Callable[[], None]:
    seconds, started = services.settings.limits.query_seconds, time.monotonic()

    def check_time() -> None:
        if time.monotonic() - started > seconds:
            advice = "narrow it with `layer`, `kind`, `min_step` or `max_step`"
            raise HTTPException(422, f"the query took over {seconds:g} seconds: {advice}")

    return check_time


TheDeadline = Annotated[Callable[[], None], Depends(_deadline)]


async def _listing(request: Request, services: TheServices) -> Listing:
    return Listing(
        services.stores.control, request.app.state.digests, services.rule_registry.policy
    )


TheListing = Annotated[Listing, Depends(_listing)]


def find_run(id: str, stores: TheStores, caller: TheCaller) -> RunRow:
    """Another project's run gets the same answer as none."""
    run = stores.control.runs.find(id)
    if run is None or not caller.sees(run.project):
        raise HTTPException(404, f"there is no run with the id {id[: limits.RUN_ID_CHARS]!r}")
    return run


TheRun = Annotated[RunRow, Depends(find_run)]


def scope_of(project: str | None, caller: Grant) -> str:
    """The project of a rule or a silence. By default, all that the caller has."""
    if project is None:
        if caller.projects is not None and len(caller.projects) > 1:
            raise HTTPException(422, "`project`: the token has several, so name one")
        return next(iter(caller.projects or [ALL_PROJECTS]))
    if not caller.sees(project):
        which = "all projects" if project == ALL_PROJECTS else f"the project {project!r}"
        raise HTTPException(403, f"the token is not for {which}")
    return project


async def _filter(
    layer: Annotated[str | None, Query(max_length=limits.NAME_CHARS, description=_LAYER)] = None,
    kind: RecordKind | None = None,
    tensor: Name = None,
    phase: Phase | None = None,
) -> SeriesFilter:
    return SeriesFilter(layer, kind, tensor, phase)


async def _run_slice(
    rank: Count = None, attempt: Count = None, min_step: Count = None, max_step: Count = None
) -> RunSlice:
    return RunSlice(rank, attempt, min_step or 0, max_step)


TheFilter = Annotated[SeriesFilter, Depends(_filter)]
TheRunSlice = Annotated[RunSlice, Depends(_run_slice)]


def as_json(content: object) -> Response:
    """For many numbers, which a model would be slow to check. NaN becomes null."""
    return Response(msgspec.json.encode(content), media_type="application/json")


@dataclass
class Paging:
    """A request's `cursor` and `limit`, and the cutting of a list into pages by them."""

    cursor: Annotated[str | None, Query(max_length=40, description="The last page's `next`.")] = (
        None
    )
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000

    def position(self, *start: int) -> tuple[int, ...]:
        """The cursor's numbers, or `start` on the first page."""
        if not self.cursor:
            return start
        numbers = self.cursor.split("-")
        if len(numbers) != len(start) or not all(n.isdecimal() and len(n) < 18 for n in numbers):
            raise HTTPException(422, "`cursor` is not the `next` of a page of this list")
        return tuple(map(int, numbers))

    def page(
        self, rows: Sequence[_Row], key: Callable[[_Row], object], show: Callable[[_Row], object]
    ) -> dict[str, Any]:
        """`rows` holds one more than the limit if another page follows."""
        following = str(key(rows[self.limit])) if len(rows) > self.limit else None
        return {"items": [show(row) for row in rows[: self.limit]], "next": following}


ThePaging = Annotated[Paging, Depends()]
