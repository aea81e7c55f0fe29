"""Routes that read a run's numbers."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgpack
from fastapi import APIRouter, Query, Response

from layerwatch_proto import limits
from layerwatch_proto.columns import from_columns
from layerwatch_proto.fields import public_fields
from layerwatch_server._api import models
from layerwatch_server._api.parameters import (
    COSTLY,
    Count,
    Name,
    TheFilter,
    ThePaging,
    TheRun,
    TheRunSlice,
    TheStores,
    as_json,
)
from layerwatch_server._reading.boundaries import boundary_steps
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.rows import CallRow

router = APIRouter(tags=["records"], dependencies=[COSTLY])

CallReason = Literal["non-finite", "odd", "unfamiliar", "extreme"]
# A step may have hundreds of tensors.
_MOST_STEPS = 1000


@router.get("/runs/{id}/records", response_model=models.Page[models.Record])
def list_records(
    run: TheRun,
    stores: TheStores,
    paging: ThePaging,
    wanted: TheFilter,
    run_slice: TheRunSlice,
    histograms: bool = True,
) -> Response:
    """Records in step order. By default ranks are merged, and attempts read as one history."""
    reader = RunReader(stores, run.number)
    series, (step, number) = reader.select(wanted), paging.position(0, 0)
    items, following = reader.records(series, run_slice, (step, number), paging.limit, histograms)
    return as_json({"items": items, "next": following and f"{following[0]}-{following[1]}"})


@router.get("/runs/{id}/steps", response_model=models.Page[models.Step])
def list_steps(
    run: TheRun, stores: TheStores, paging: ThePaging, rank: Count = None, attempt: Count = None
) -> Any:
    """The learning rates and loss scale of sampled steps, and every step that was skipped."""
    (first,) = paging.position(0)
    items, following = RunReader(stores, run.number).steps(
        RunSlice(rank, attempt), first, paging.limit
    )
    return {"items": items, "next": None if following is None else str(following)}


@router.get("/runs/{id}/boundaries", response_model=models.Page[models.BoundaryStep])
def list_boundaries(
    run: TheRun, stores: TheStores, paging: ThePaging, run_slice: TheRunSlice
) -> Response:
    """Every step at the boundaries of the model's blocks, and the rows that stood out in it."""
    (first,) = paging.position(0)
    run_slice = replace(run_slice, min_step=max(run_slice.min_step, first))
    items, following = boundary_steps(stores, run.number, run_slice, min(paging.limit, _MOST_STEPS))
    return as_json({"items": items, "next": None if following is None else str(following)})


@router.get("/runs/{id}/calls", response_model=models.Page[models.Call])
def list_calls(
    run: TheRun,
    stores: TheStores,
    paging: ThePaging,
    label: Name = None,
    reason: Annotated[list[CallReason], Query(max_length=3, description="Any of these.")] = [],  # noqa: B006
    min_step: Count = None,
    max_step: Count = None,
) -> Any:
    """The non-finite and the most extreme calls of each window of a served model."""
    (first,) = paging.position(0)
    steps = (min_step or 0, limits.LARGEST_COUNT if max_step is None else max_step)
    calls = stores.control.notes.calls(
        run.number, label, reason or None, steps, first, paging.limit + 1
    )
    reader = RunReader(stores, run.number)
    streams = {stream.number: stream for stream in reader.streams}

    def show(call: CallRow) -> dict[str, Any]:
        tensors = public_fields(from_columns(msgpack.unpackb(call.parts)), reader.series)
        stream = streams[call.stream]
        return {
            "step": tensors[0]["step"],
            "time": tensors[0]["time"],
            "attempt": stream.attempt,
            "rank": stream.rank,
            "number": call.number,
            "label": call.label,
            "reason": call.reason,
            "score": None if call.reason == "non-finite" else call.score,
            "tensors": [tensor for tensor in tensors if tensor["kind"] != "state"],
        }

    return paging.page(calls, lambda call: call.id, show)
