"""Routes that summarise and compare runs' numbers."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Query, Response

from layerwatch_proto import limits
from layerwatch_proto.fields import FieldName
from layerwatch_proto.masking import masked
from layerwatch_server._api import query_models as models
from layerwatch_server._api.models import Page
from layerwatch_server._api.parameters import (
    COSTLY,
    Count,
    TheCaller,
    TheDeadline,
    TheFilter,
    TheRun,
    TheRunSlice,
    TheStores,
    as_json,
    find_run,
)
from layerwatch_server._reading import diff, grid, inputs, matrix, ranking, series, tables
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.rows import RunRow

router = APIRouter(tags=["queries"], dependencies=[COSTLY])

_MOST_SERIES, _MOST_POINTS = 2000, 2_000_000
_MOST_ROWS = 50_000
_FEATURES = 100
_Columns = Annotated[int, Query(ge=1, le=10_000, description="The most that steps are put into.")]
_RunId = Annotated[str, Query(max_length=limits.NAME_CHARS, description="A run's id.")]


@router.get("/series", response_model=Page[models.Series])
def read_series(
    stores: TheStores,
    caller: TheCaller,
    run: Annotated[list[str], Query(max_length=models.MOST_RUNS, description="Ids. Repeat it.")],
    wanted: TheFilter,
    run_slice: TheRunSlice,
    field: FieldName = "mean",
    points: Annotated[int, Query(ge=series.FEWEST_POINTS, le=100_000)] = 1000,
    by_rank: Annotated[bool, Query(description="A series for each rank.")] = False,
    smooth: Annotated[
        int | None,
        Query(ge=1, le=1 << 50, description="Means over so many steps, raised to a power of two."),
    ] = None,
) -> Response:
    """One field over the steps, for many runs. Downsampling keeps real records, and spikes."""
    reads: list[tuple[RunRow, RunReader, list[int], int | None]] = []
    for row in [find_run(each, stores, caller) for each in dict.fromkeys(run)]:
        reader = RunReader(stores, row.number)
        is_split = by_rank and run_slice.rank is None
        ranks = sorted({each.rank for each in reader.streams}) if is_split else [run_slice.rank]
        chosen = reader.select(wanted)
        reads += [(row, reader, chosen, rank) for rank in ranks]
        count = sum(len(read[2]) for read in reads)
        if count > _MOST_SERIES or count * points > _MOST_POINTS:
            raise HTTPException(
                422,
                f"an answer has at most {_MOST_SERIES} series and {_MOST_POINTS} points: "
                "narrow it with `layer`, `kind` or `tensor`, or ask for fewer `points`",
            )
    items = []
    for row, reader, chosen, rank in reads:
        values = reader.values(chosen, replace(run_slice, rank=rank), field)
        for number, line in sorted(series.lines(values, points, smooth).items()):
            place = {"run_id": row.id, "rank": rank, "records": line.records}
            items.append(place | reader.series[number]._asdict() | line.shown())
    return as_json({"items": items, "next": None})


@router.get("/runs/{id}/names", response_model=Page[models.SeriesName])
def list_names(run: TheRun, stores: TheStores, wanted: TheFilter) -> Response:
    """The series that the run has, in the order of execution."""
    reader = RunReader(stores, run.number)
    chosen = reader.select(wanted)
    if wanted.kind != "metric":
        chosen.sort(key=reader.execution_order())
    return as_json({"items": [reader.series[number]._asdict() for number in chosen], "next": None})


@router.get("/runs/{id}/matrix", response_model=models.Matrix)
def read_matrix(
    run: TheRun,
    stores: TheStores,
    caller: TheCaller,
    wanted: TheFilter,
    run_slice: TheRunSlice,
    field: FieldName = "l2",
    columns: _Columns = 500,
    reduce: matrix.Reduction = "extreme",
    digits: Annotated[int | None, Query(ge=1, le=15, description="Rounds, to save bytes.")] = None,
    steps_of: Annotated[
        str | None, Query(max_length=limits.NAME_CHARS, description="Only steps that this run has.")
    ] = None,
) -> Response:
    """Layers against steps. `kind` is by default `output`, and `phase` `train` if there is any."""
    reader, wanted = RunReader(stores, run.number), replace(wanted, kind=wanted.kind or "output")
    chosen = reader.select_one_phase(wanted)
    if len(chosen) > _MOST_ROWS:
        raise HTTPException(422, f"a matrix has at most {_MOST_ROWS} rows: narrow it with `layer`")
    chosen.sort(key=reader.execution_order())
    theirs = None
    if steps_of is not None:
        other = RunReader(stores, find_run(steps_of, stores, caller).number)
        steps = RunSlice(None, None, run_slice.min_step, run_slice.max_step)
        theirs = other.values(other.select_one_phase(wanted), steps, "numel")
    cells = matrix.of_run(reader, chosen, run_slice, field, reduce, columns, digits, theirs)
    return as_json({"rows": [reader.series[number]._asdict() for number in chosen]} | cells)


@router.get("/runs/{id}/histograms", response_model=models.Histograms)
def read_histograms(
    run: TheRun,
    stores: TheStores,
    wanted: TheFilter,
    run_slice: TheRunSlice,
    columns: Annotated[int, Query(ge=1, le=1000)] = 200,
) -> Response:
    """One series' histograms over the steps, on common buckets. Within a column, counts add."""
    reader = RunReader(stores, run.number)
    chosen = reader.select_one_phase(wanted)
    if not chosen:
        raise HTTPException(404, "no series of the run has this `layer`, `kind` and `tensor`")
    if len(chosen) > 1:
        some = "; ".join(", ".join(map(repr, reader.series[each][1:])) for each in chosen[:3])
        cause = f"{len(chosen)} series match: choose one by `layer`, `kind` and `tensor` ({some})"
        raise HTTPException(422, cause)
    cells = grid.histograms(reader.stretches(chosen, run_slice, histograms=True), columns)
    return as_json(reader.series[chosen[0]]._asdict() | cells)


@router.get("/runs/{id}/top", response_model=Page[models.Ranked])
def read_top(
    run: TheRun,
    stores: TheStores,
    check_time: TheDeadline,
    wanted: TheFilter,
    run_slice: TheRunSlice,
    field: FieldName = "l2",
    reduce: Annotated[
        ranking.Aggregate | None,
        Query(description="Of a series' steps. By default `max`, or `min` in rising order."),
    ] = None,
    order: Literal["desc", "asc"] = "desc",
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10,
) -> Any:
    """The layers' series with the highest, or the lowest, values of a field."""
    reader, is_descending = RunReader(stores, run.number, check_time), order == "desc"
    apart = () if wanted.kind else ("metric", "signal")
    chosen = [n for n in reader.select(wanted) if reader.series[n].kind not in apart]
    how = reduce or ("max" if is_descending else "min")
    items = ranking.ranked(
        reader.values(chosen, run_slice, field), reader.series, how, is_descending
    )
    return {"items": items[:limit], "next": None}


@router.get("/runs/{id}/inputs", response_model=Page[models.Input])
def read_inputs(
    run: TheRun,
    stores: TheStores,
    run_slice: TheRunSlice,
    kind: Literal["input", "output"] = "input",
    columns: Annotated[int, Query(ge=1, le=1000)] = 300,
) -> Response:
    """The model's inputs, or a service's outputs, against their baseline. Of one rank."""
    items = inputs.against_baselines(stores, run, kind, run_slice, columns)
    found = tables.against_baselines(stores, run, run_slice, columns, _FEATURES)
    kinds = ("columns", "channels") if kind == "input" else ("predictions",)
    own = {(each["layer"], each["tensor"]): each for each in found if each["kind"] in kinds}
    items = [each | {"table": own.get((each["layer"], each["tensor"]))} for each in items]
    return as_json({"items": items, "next": None})


@router.get("/runs/{id}/inputs/tables", response_model=Page[models.Table])
def read_tables(
    run: TheRun,
    stores: TheStores,
    run_slice: TheRunSlice,
    columns: Annotated[int, Query(ge=1, le=1000, description="The most stretches of steps.")] = 100,
    limit: Annotated[
        int, Query(ge=1, le=limits.COLUMNS, description="Of each table's features.")
    ] = _FEATURES,
) -> Response:
    """Each column and channel of the inputs against its baseline. Of all ranks, or of one."""
    found = tables.against_baselines(stores, run, run_slice, columns, limit)
    return as_json({"items": found, "next": None})


@router.get("/diff", response_model=models.Diff)
def diff_runs(
    stores: TheStores,
    caller: TheCaller,
    check_time: TheDeadline,
    a: _RunId,
    b: _RunId,
    wanted: TheFilter,
    min_step: Count = None,
    max_step: Count = None,
    tolerance: Annotated[float, Query(ge=0, le=1, description="Relative.")] = 1e-4,
) -> Response:
    """How two runs' configs differ, and the step and the layer where their records first part."""
    runs = [find_run(each, stores, caller) for each in (a, b)]
    first, second = (RunReader(stores, run.number, check_time) for run in runs)
    found = diff.of_records(
        first, second, wanted, RunSlice(None, None, min_step or 0, max_step), tolerance
    )
    configs = (masked(json.loads(run.config)) for run in runs)
    return as_json({"config": diff.of_configs(*configs)} | found)
