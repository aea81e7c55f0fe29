"""Routes that describe runs."""

import json
import time
from collections import Counter
from typing import Any

import msgspec
from fastapi import APIRouter

from layerwatch_proto import limits
from layerwatch_server._api import models
from layerwatch_server._api.parameters import Count, Name, ThePaging, TheRun, TheStores
from layerwatch_server._reading import history
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.rows import RunRow, StreamRow

router = APIRouter(tags=["runs"])

_MOST_LISTED = 1000


@router.get("/runs", response_model=models.Page[models.Run])
def list_runs(stores: TheStores, paging: ThePaging, project: Name = None) -> Any:
    """Runs, newest first."""
    control = stores.control
    (first,) = paging.position(limits.LARGEST_COUNT)
    runs = control.runs.newest(project, first, paging.limit + 1)
    return paging.page(
        runs, lambda run: run.number, lambda r: _summary(control, r, control.runs.streams(r.number))
    )


@router.get("/runs/{id}", response_model=models.RunDetail)
def get_run(run: TheRun, stores: TheStores) -> Any:
    """One run, with each of its processes, and what was dropped or skipped."""
    control = stores.control
    streams = control.runs.streams(run.number)
    places = {s.number: {"attempt": s.attempt, "rank": s.rank} for s in streams}
    gaps = control.notes.gaps(run.number, _MOST_LISTED)
    return _summary(control, run, streams) | {
        "streams": [_stream(stream) for stream in streams],
        "gaps": [msgspec.to_builtins(g) | places[g.stream] for g in gaps if g.stream in places],
        "skips": msgspec.to_builtins(control.notes.skips(run.number, _MOST_LISTED)),
    }


@router.get("/runs/{id}/layers", response_model=models.Page[models.Layer])
def list_layers(run: TheRun, stores: TheStores, paging: ThePaging, attempt: Count = None) -> Any:
    """The model's modules, in the order of `named_modules`. By default, the latest attempt's."""
    if attempt is None:
        attempt = stores.control.runs.streams(run.number)[-1].attempt
    (offset,) = paging.position(0)
    layers = stores.control.structure.layers(run.number, attempt, offset, paging.limit + 1)
    return paging.page(layers, lambda _: offset + paging.limit, msgspec.to_builtins)


def _summary(control: ControlStore, run: RunRow, streams: list[StreamRow]) -> dict[str, Any]:
    latest = history.latest_attempt(streams)
    # All ranks of an attempt skip the same steps.
    skipped_steps: Counter[int] = Counter()
    for stream in streams:
        skipped_steps[stream.attempt] = max(skipped_steps[stream.attempt], stream.skipped_steps)
    return msgspec.structs.asdict(run) | {
        "config": json.loads(run.config),
        "tags": json.loads(run.tags),
        "state": history.state(latest, time.time()),
        "last_seen": max(stream.last_seen for stream in streams),
        "last_step": history.last_step(streams),
        "attempt": latest[0].attempt,
        "world_size": latest[0].world_size,
        "dropped": control.notes.dropped(run.number),
        "skipped": control.notes.skipped(run.number),
        "skipped_steps": skipped_steps.total(),
    }


def _stream(stream: StreamRow) -> dict[str, Any]:
    state = history.stream_state(stream, time.time())
    environment = json.loads(stream.environment)
    return msgspec.structs.asdict(stream) | {"state": state, "environment": environment}
