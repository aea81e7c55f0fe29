"""Routes that read a run's numbers."""

from typing import Annotated, Any

import msgpack
from fastapi import APIRouter, Query

from layerwatch_proto import limits
from layerwatch_proto.columns import from_columns
from layerwatch_proto.fields import public_fields
from layerwatch_proto.messages import Phase, RecordKind
from layerwatch_server._api import models
from layerwatch_server._api.parameters import Count, Name, ThePaging, TheRun, TheStores
from layerwatch_server._reading.records import RunReader, Span
from layerwatch_server._store.rows import CallRow

router = APIRouter(tags=["records"])

_LAYER = "A name or a glob. An exact name wins, and an empty value is the model itself."


@router.get("/runs/{id}/records", response_model=models.Page[models.Record])
def list_records(
    run: TheRun,
    stores: TheStores,
    paging: ThePaging,
    layer: Annotated[str | None, Query(max_length=limits.NAME_CHARS, description=_LAYER)] = None,
    kind: RecordKind | None = None,
    tensor: Name = None,
    phase: Phase | None = None,
    rank: Count = None,
    attempt: Count = None,
    min_step: Count = None,
    max_step: Count = None,
    histograms: bool = True,
) -> Any:
    """Records in step order. By default ranks are merged, and attempts read as one history."""
    reader = RunReader(stores, run.number)
    series = reader.select(layer, kind, tensor, phase)
    span = Span(rank, attempt, min_step or 0, max_step)
    step, number = paging.position(0, 0)
    items, following = reader.records(series, span, (step, number), paging.limit, histograms)
    return {"items": items, "next": following and f"{following[0]}-{following[1]}"}


@router.get("/runs/{id}/steps", response_model=models.Page[models.Step])
def list_steps(
    run: TheRun, stores: TheStores, paging: ThePaging, rank: Count = None, attempt: Count = None
) -> Any:
    """The learning rates and loss scale of sampled steps, and every step that a scaler skipped."""
    (first,) = paging.position(0)
    items, following = RunReader(stores, run.number).steps(Span(rank, attempt), first, paging.limit)
    return {"items": items, "next": None if following is None else str(following)}


@router.get("/runs/{id}/calls", response_model=models.Page[models.Call])
def list_calls(run: TheRun, stores: TheStores, paging: ThePaging, label: Name = None) -> Any:
    """The non-finite and the most extreme calls of each window of a served model."""
    (first,) = paging.position(0)
    calls = stores.control.notes.calls(run.number, label, first, paging.limit + 1)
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
