"""Routes for alerts."""

from functools import cache
from typing import Any

import msgspec
from fastapi import APIRouter

from layerwatch_server._api import models
from layerwatch_server._api.parameters import Name, ThePaging, TheStores, find_run
from layerwatch_server._store.rows import AlertRow

router = APIRouter(tags=["alerts"])


@router.get("/alerts", response_model=models.Page[models.Alert])
def list_alerts(
    stores: TheStores, paging: ThePaging, run: Name = None, state: models.AlertState | None = None
) -> Any:
    """Alerts of one run or of all, oldest first. Resolved ones stay listed."""
    number = None if run is None else find_run(run, stores).number
    firing = None if state is None else state == "firing"
    (first,) = paging.position(0)
    run_id = cache(stores.control.runs.id_of)

    def show(alert: AlertRow) -> dict[str, Any]:
        return msgspec.structs.asdict(alert) | {
            "run_id": run_id(alert.run),
            "state": "firing" if alert.resolved is None else "resolved",
        }

    alerts = stores.control.alerts.oldest(number, firing, first, paging.limit + 1)
    return paging.page(alerts, lambda alert: alert.id, show)
