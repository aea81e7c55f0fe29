"""The application, and its health route."""

from importlib.metadata import version

from fastapi import APIRouter, FastAPI
from fastapi.responses import RedirectResponse

from layerwatch_proto import limits
from layerwatch_server._alerting.rulebook import Rulebook
from layerwatch_server._api import alerts, delivery, models, problems, records, rules, runs
from layerwatch_server._delivery.dispatch import Dispatch
from layerwatch_server._ingest.health import IngestHealth
from layerwatch_server._store.folder import Stores


def create_app(
    stores: Stores, rulebook: Rulebook, dispatch: Dispatch, ingest: IngestHealth, instance: str
) -> FastAPI:
    # FastAPI's documentation pages load from a CDN, which clusters often cannot reach.
    app = FastAPI(title="layerwatch", version=version("layerwatch"), docs_url=None, redoc_url=None)
    app.state.stores, app.state.rulebook, app.state.dispatch = stores, rulebook, dispatch
    api = APIRouter(prefix="/api/v1", responses=problems.RESPONSES)

    @api.get("/health", tags=["server"])
    async def health() -> models.Health:
        """Whether the server is storing what it receives."""
        return models.Health(
            status="ok" if ingest.store_error is None else "degraded",
            version=app.version,
            protocol=limits.VERSION,
            instance=instance,
            parts_stored=ingest.parts_stored,
            refused=dict(ingest.refused),
            store_error=ingest.store_error,
            config_error=ingest.config_error,
            rule_errors=dict(ingest.rule_errors),
        )

    @app.get("/", include_in_schema=False)
    async def index() -> RedirectResponse:
        return RedirectResponse("api/v1/runs")

    for routes in (runs, records, alerts, rules, delivery):
        api.include_router(routes.router)
    app.include_router(api)
    problems.install(app)
    return app
