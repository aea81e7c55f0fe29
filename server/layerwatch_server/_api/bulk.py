"""Routes that may run long: exports and SQL."""

from collections.abc import Iterator
from urllib.parse import quote

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from layerwatch_server._api import query_models as models
from layerwatch_server._api.parameters import (
    TheCaller,
    TheFilter,
    TheRun,
    TheRunSlice,
    TheServices,
    find_run,
)
from layerwatch_server._api.traffic import BrokenAnswerError, ConcurrencyLimit
from layerwatch_server._reading import export, sql
from layerwatch_server._reading.records import RunReader
from layerwatch_server._services import Services
from layerwatch_server._store.rows import RunRow

router = APIRouter(tags=["queries"])


@router.get(
    "/runs/{id}/export",
    response_class=StreamingResponse,
    responses={200: {"content": {each: {} for each in export.MEDIA_TYPES.values()}}},
    dependencies=[Depends(ConcurrencyLimit("exports", in_all=4, each=2))],
)
def export_run(
    request: Request,
    run: TheRun,
    services: TheServices,
    wanted: TheFilter,
    run_slice: TheRunSlice,
    format: export.Format = "parquet",
    histograms: bool = False,
) -> Response:
    """Records in step order, as one file that is made while it is sent."""
    if histograms and format == "csv":
        raise HTTPException(422, "`histograms`: CSV has no place for them; use another `format`")
    services.stores.damage.require_readable(run.number, run_slice.min_step, run_slice.max_step)
    reader = RunReader(services.stores, run.number)

    def content() -> Iterator[bytes]:
        """An error breaks the connection, so that the file is not taken for whole."""
        for piece in export.export(
            reader, run.id, reader.select(wanted), run_slice, format, histograms
        ):
            _require_standing(request, services, run)
            yield piece
        _require_standing(request, services, run)

    name = quote(f"{run.id}.{format}", safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return StreamingResponse(content(), headers=headers, media_type=export.MEDIA_TYPES[format])


@router.post(
    "/sql",
    response_model=models.SqlResult,
    dependencies=[Depends(ConcurrencyLimit("SQL queries", in_all=2, each=1))],
)
def run_sql(
    request: Request, body: models.SqlQuery, services: TheServices, caller: TheCaller
) -> Response:
    """One SELECT, in DuckDB's dialect, over `runs`, `layers`, `records`, `metrics` and `alerts`."""
    stores = services.stores
    if body.runs is None:
        runs = list(stores.control.runs.newest(caller.within(body.project)))
    else:
        runs = [find_run(each, stores, caller) for each in dict.fromkeys(body.runs)]
        runs = [run for run in runs if body.project in (None, run.project)]
    bounds = (body.limit, services.settings.limits, request.app.state.is_stopping)
    try:
        answer = sql.answer(stores, runs, body.query, *bounds)
    except sql.SqlError as error:
        raise HTTPException(422, str(error)) from None
    return Response(answer, media_type="application/json")


def _require_standing(request: Request, services: Services, run: RunRow) -> None:
    if services.verifier.grant(request.state.key) is None:
        raise BrokenAnswerError("its token was revoked")
    if services.stores.control.runs.find(run.id) is None:
        raise BrokenAnswerError("its run was deleted")
