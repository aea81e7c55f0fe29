"""The route that saves a run or an incident as one file."""

from fastapi import APIRouter, HTTPException
from fastapi.responses import HTMLResponse

from layerwatch_server._alerting import public
from layerwatch_server._api.parameters import COSTLY, Count, TheListing, TheRun, TheStores
from layerwatch_server._api.runs import summary
from layerwatch_server._reading.records import RunReader
from layerwatch_server._reading.run_list import LazyRun
from layerwatch_server._report import page

router = APIRouter(tags=["queries"], dependencies=[COSTLY])

_HEADERS = {
    "Content-Security-Policy": page.POLICY,
    "Content-Disposition": 'attachment; filename="report.html"',
}


@router.get("/runs/{id}/report", response_class=HTMLResponse)
def read_report(
    run: TheRun, stores: TheStores, listing: TheListing, alert: Count = None
) -> HTMLResponse:
    """One HTML file that needs no server: of the whole run, or of the steps around one alert."""
    control, reader = stores.control, RunReader(stores, run.number)
    shown = summary(control, LazyRun(listing, run), has_details=True)
    if alert is None:
        rows = control.alerts.matching(run.number, None, limit=page.MOST_ALERTS)
        text = page.of_run(reader, shown, [public.of_row(row, run) for row in rows])
    elif (row := control.alerts.find(alert)) is None or row.run != run.number:
        raise HTTPException(404, f"the run has no alert with the id {alert}")
    else:
        text = page.of_incident(reader, shown, public.of_row(row, run))
    return HTMLResponse(text, headers=_HEADERS)
