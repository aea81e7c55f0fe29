"""Routes that list, describe, change and delete runs."""

import json
import time
from collections import Counter
from itertools import islice
from typing import Annotated, Any, get_args

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Query, Request

from layerwatch_proto import limits
from layerwatch_proto.masking import masked, masked_text
from layerwatch_proto.messages import TrackerName
from layerwatch_server._api import models
from layerwatch_server._api.parameters import (
    LISTING,
    Count,
    Name,
    TheCaller,
    TheListing,
    ThePaging,
    TheRun,
    TheStores,
    TheWriter,
    find_run,
)
from layerwatch_server._api.query_models import MOST_RUNS
from layerwatch_server._api.traffic import ConcurrencyLimit
from layerwatch_server._reading import coverage, history, run_list
from layerwatch_server._reading.digests import HealthStatus
from layerwatch_server._reading.records import RunReader
from layerwatch_server._reading.run_list import LazyRun, Listing
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.rows import StreamRow

router = APIRouter(tags=["runs"])

# Each change pauses ingest.
_CHANGING = Depends(ConcurrencyLimit("changes", in_all=2, each=1))
_MOST_LISTED, _MOST_ATTEMPTS = 1000, 100
_WHERE = "As `config`, but a key may also be a metric's name, or begin as `sort` does."
_SORT = "A field, `config.KEY`, or a metric after `last.`, `best.`, `min.` or `max.`."
_SORT += " With `-` before it, in falling order."
_CONDITION = "Such as `lr<0.01` or `optimizer.name=adam`. Repeat it to require all."


@router.get("/runs", response_model=models.Page[models.Run], dependencies=[LISTING])
def list_runs(
    stores: TheStores,
    caller: TheCaller,
    listing: TheListing,
    paging: ThePaging,
    project: Name = None,
    name: Annotated[
        str | None, Query(max_length=limits.NAME_CHARS, description="Or a glob.")
    ] = None,
    id: Annotated[list[str], Query(max_length=MOST_RUNS, description="Any of these.")] = [],  # noqa: B006
    id_prefix: Name = None,
    owner: Name = None,
    tag: Annotated[list[str], Query(max_length=limits.TAGS, description="All of these.")] = [],  # noqa: B006
    state: Annotated[list[history.State], Query(description="Any of these.")] = [],  # noqa: B006
    config: Annotated[list[str], Query(max_length=64, description=_CONDITION)] = [],  # noqa: B006
    where: Annotated[list[str], Query(max_length=64, description=_WHERE)] = [],  # noqa: B006
    health: Annotated[list[HealthStatus], Query(description="Any of these.")] = [],  # noqa: B006
    details: Annotated[bool, Query(description="With each one's `health` and `metrics`.")] = False,
    sort: Annotated[
        str | None, Query(pattern=run_list.SORT_PATTERN, max_length=1000, description=_SORT)
    ] = None,
) -> Any:
    """Runs, by default newest first."""
    control = stores.control
    wanted = run_list.RunFilter(name, owner, tag, state, health, config, where)
    (position,) = paging.position(0 if sort else limits.LARGEST_COUNT)
    rows = control.runs.newest(caller.within(project), limits.LARGEST_COUNT if sort else position)
    rows = (row for row in rows if row.id.startswith(id_prefix or "") and (not id or row.id in id))
    try:
        found = wanted.apply(listing, rows)
        if sort:
            numbers = run_list.in_order(found, sort)[position : position + paging.limit + 1]
        else:
            numbers = [run.row.number for run in islice(found, paging.limit + 1)]
    except run_list.ConditionError as error:
        raise HTTPException(422, str(error)) from None
    page = paging.page(numbers, lambda n: position + paging.limit if sort else n, int)
    return page | {"items": [each for n in page["items"] if (each := _listed(listing, n, details))]}


@router.get("/runs/{id}", response_model=models.RunDetail)
def get_run(
    run: TheRun,
    listing: TheListing,
    details: Annotated[bool, Query(description="With its `metrics`.")] = False,
) -> Any:
    """One run, with its attempts and their processes, and what was dropped or skipped."""
    control, found = listing.control, LazyRun(listing, run)
    streams = found.streams
    places = {s.number: {"attempt": s.attempt, "rank": s.rank} for s in streams}
    gaps = control.notes.gaps(run.number, _MOST_LISTED)
    return summary(control, found, details) | {
        "health": found.health,
        "attempts": _attempts(control, streams, slice(-_MOST_ATTEMPTS, None)),
        "streams": [_stream(stream) for stream in streams],
        "gaps": [msgspec.to_builtins(g) | places[g.stream] for g in gaps if g.stream in places],
        "skips": msgspec.to_builtins(control.notes.skips(run.number, _MOST_LISTED)),
    }


@router.patch("/runs/{id}", response_model=models.Run, dependencies=[_CHANGING])
def change_run(
    request: Request,
    run: TheRun,
    stores: TheStores,
    listing: TheListing,
    writer: TheWriter,
    change: models.RunChange,
) -> Any:
    """Rename, tag or annotate a run. Rules that select by name or tag follow at once."""
    with request.app.state.ingest.paused() as handler:
        run = find_run(run.id, stores, writer)
        tags = [*(json.loads(run.tags) if change.tags is None else change.tags), *change.add_tags]
        tags = [tag for tag in dict.fromkeys(tags) if tag not in change.remove_tags]
        if len(tags) > limits.TAGS:
            raise HTTPException(422, f"a run has at most {limits.TAGS} tags")
        name, note = change.name or run.name, run.note if change.note is None else change.note
        run = msgspec.structs.replace(run, name=name, tags=json.dumps(tags), note=note)
        stores.control.runs.save(run)
        handler.relabel(run)
        return _listed(listing, run.number, has_details=False)


@router.delete("/runs/{id}", status_code=204, dependencies=[_CHANGING])
def delete_run(request: Request, run: TheRun, stores: TheStores, writer: TheWriter) -> None:
    """For good, with its records and alerts. It takes the run's owner, or an admin."""
    if not writer.may_delete(run):
        raise HTTPException(403, "only the run's owner, or an `admin`, may delete it")
    with request.app.state.ingest.paused() as handler:
        for stream in stores.control.runs.streams(run.number):
            if history.stream_state(stream, time.time()) == "running":
                raise HTTPException(409, "the run is still running: stop its job first")
        stores.delete_run(run.number)
        handler.forget(run.number)


@router.get(
    "/runs/{id}/attempts", response_model=models.Page[models.Attempt], dependencies=[LISTING]
)
def list_attempts(run: TheRun, stores: TheStores, paging: ThePaging) -> Any:
    """Oldest first: where each began, what it hides, and its own config."""
    (first,) = paging.position(0)
    streams = stores.control.runs.streams(run.number)
    found = _attempts(stores.control, streams, slice(first, first + paging.limit + 1))
    return paging.page(found, lambda attempt: attempt["attempt"], dict)


@router.get("/runs/{id}/layers", response_model=models.Page[models.Layer], dependencies=[LISTING])
def list_layers(run: TheRun, stores: TheStores, paging: ThePaging, attempt: Count = None) -> Any:
    """The model's modules, in the order of `named_modules`. By default, the latest attempt's."""
    if attempt is None:
        attempt = stores.control.runs.streams(run.number)[-1].attempt
    (offset,) = paging.position(0)
    layers = stores.control.structure.layers(run.number, attempt, offset, paging.limit + 1)
    return paging.page(layers, lambda _: offset + paging.limit, msgspec.to_builtins)


@router.get(
    "/runs/{id}/coverage", response_model=models.Page[models.Coverage], dependencies=[LISTING]
)
def read_coverage(run: TheRun, stores: TheStores) -> Any:
    """Which groups of detectors are working, and which lack their data so far."""
    reader = RunReader(stores, run.number)
    groups = coverage.of_run(reader.series, reader.layers(), run.mode)
    return {"items": [each._asdict() for each in groups], "next": None}


def _listed(listing: Listing, number: int, has_details: bool) -> dict[str, Any] | None:
    control = listing.control
    try:
        return summary(control, LazyRun(listing, control.runs.numbered(number)), has_details)
    except DeletedError:
        return None


def summary(control: ControlStore, found: LazyRun, has_details: bool) -> dict[str, Any]:
    run, streams, details = found.row, found.streams, {}
    if has_details:
        metrics = {name: each._asdict() for name, each in found.metrics.items()}
        details = {"health": found.health, "metrics": metrics}
    latest = history.latest_attempt(streams)
    # All ranks of an attempt skip the same steps.
    skipped_steps: Counter[int] = Counter()
    for stream in streams:
        skipped_steps[stream.attempt] = max(skipped_steps[stream.attempt], stream.skipped_steps)
    return msgspec.structs.asdict(run) | {
        "config": masked(json.loads(run.config)),
        "tags": json.loads(run.tags),
        "state": history.state(latest, time.time()),
        "last_seen": max(stream.last_seen for stream in streams),
        "start_step": min(stream.start_step for stream in streams),
        "last_step": history.last_step(streams),
        "attempt": latest[0].attempt,
        "world_size": history.world_size(latest),
        "dropped": control.notes.dropped(run.number),
        "skipped": control.notes.skipped(run.number),
        "skipped_steps": skipped_steps.total(),
        **found.alert_counts,
        **details,
        "cost": history.cost(streams),
        "links": _links(streams),
    }


def _links(streams: list[StreamRow]) -> dict[str, str]:
    """The latest attempt's that has any, and of its ranks the first's."""
    ordered = sorted(streams, key=lambda each: (each.attempt, -each.rank))
    # Most runs have none, and a list of runs has many streams.
    known = [json.loads(each.environment) for each in ordered if '_run"' in each.environment]
    return {
        n: each[f"{n}_run"] for each in known for n in get_args(TrackerName) if f"{n}_run" in each
    }


def _attempts(
    control: ControlStore, streams: list[StreamRow], which: slice
) -> list[dict[str, Any]]:
    hidden, found = history.hidden_by_attempt(streams), []
    for number, own in list(history.by_attempt(streams).items())[which]:
        first_step, last_step = history.span(own) or (None, None)
        config = control.runs.config(own[0].run, number)
        found.append(
            {
                "attempt": number,
                "state": history.state(own, time.time()),
                "started": min(stream.started for stream in own),
                "start_step": min(stream.start_step for stream in own),
                "first_step": first_step,
                "last_step": last_step,
                "hides": [stretch._asdict() for stretch in hidden[number]],
                "config": None if config is None else masked(json.loads(config)),
            }
        )
    return found


def _stream(stream: StreamRow) -> dict[str, Any]:
    state = history.stream_state(stream, time.time())
    environment = json.loads(stream.environment)
    shown = {"state": state, "environment": environment, "cost": history.cost([stream])}
    return msgspec.structs.asdict(stream) | shown | {"detail": masked_text(stream.detail)}
