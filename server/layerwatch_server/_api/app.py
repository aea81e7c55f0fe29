"""Puts the application together."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI
from fastapi.security import HTTPBearer

from layerwatch_server._api import (
    alerts,
    bulk,
    dashboard,
    delivery,
    documentation,
    operation,
    problems,
    queries,
    records,
    report,
    rules,
    runs,
    sign_in,
)
from layerwatch_server._api.metrics import Metrics
from layerwatch_server._api.middleware import AccessMiddleware
from layerwatch_server._api.origins import Origins
from layerwatch_server._ingest.worker import IngestWorker
from layerwatch_server._reading.digests import Digests
from layerwatch_server._services import Services

_PREFIX = "/api/v1"


def create_app(
    services: Services,
    ingest: IngestWorker,
    digests: Digests,
    origins: Origins,
    instance: str,
    operator: str,
) -> FastAPI:
    # A proxy may add a path prefix that the server cannot know, so no address is absolute.
    app = FastAPI(
        title="layerwatch",
        version=version("layerwatch"),
        servers=[{"url": "."}],
        redirect_slashes=False,
        docs_url=None,
        redoc_url=None,
    )
    app.state.services, app.state.ingest = services, ingest
    app.state.instance, app.state.operator = instance, operator
    app.state.metrics, app.state.digests = Metrics(services), digests

    # This only describes the token. `AccessMiddleware` checks it.
    about = "What `layerwatch token` prints, or one that was made for a server with `--auth`."
    bearer = Depends(HTTPBearer(auto_error=False, description=about))
    api = APIRouter(prefix=_PREFIX, responses=problems.RESPONSES, dependencies=[bearer])
    for routes in (operation, runs, records, queries, bulk, report, alerts, rules, delivery):
        api.include_router(routes.router)
    app.include_router(operation.open_router, prefix=_PREFIX, responses=problems.RESPONSES)
    app.include_router(api)
    app.include_router(operation.root_router)
    app.include_router(sign_in.router)
    dashboard.install(app)
    documentation.install(app)
    problems.install(app)
    app.add_middleware(AccessMiddleware, services, origins, app.state.metrics, instance)
    return app
