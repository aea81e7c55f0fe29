"""Every error as RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from layerwatch_server._alerting.policy import PolicyError
from layerwatch_server._alerting.user_input import explain
from layerwatch_server._api.models import Problem
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.records import DamageError, StoreError

logger = logging.getLogger("layerwatch_server")

_MEDIA_TYPE = "application/problem+json"
_LARGEST_BODY_BYTES = 1 << 20

RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "description": "What is wrong with the request",
        "content": {_MEDIA_TYPE: {"schema": Problem.model_json_schema()}},
    }
}


def install(app: FastAPI) -> None:
    app.add_middleware(_limit_bodies)

    @app.exception_handler(HTTPException)
    def refused(request: Request, error: HTTPException) -> Response:
        return problem(error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    def invalid(request: Request, error: RequestValidationError) -> Response:
        # The first part of a location says only whether it is the body, the query or the path.
        faults = [{**each, "loc": each["loc"][1:]} for each in error.errors()]
        return problem(422, explain(faults, given=error.body))

    @app.exception_handler(PolicyError)
    def wrong_rule(request: Request, error: PolicyError) -> Response:
        return problem(422, str(error))

    @app.exception_handler(DeletedError)
    def deleted(request: Request, error: DeletedError) -> Response:
        return problem(404, "a run was deleted while it was being read")

    @app.exception_handler(DamageError)
    def damaged(request: Request, error: DamageError) -> Response:
        # On a full disk, the run's gaps may have to wait.
        with suppress(Exception):
            request.app.state.services.stores.damage.publish()
        return problem(503, f"the run's records are damaged on the server: {error}")

    @app.exception_handler(StoreError)
    def unreadable(request: Request, error: StoreError) -> Response:
        logger.error("a read failed", extra={"cause": str(error)})
        return problem(503, "the records cannot be read now; the server's log has the cause")

    @app.exception_handler(Exception)
    def failed(request: Request, error: Exception) -> Response:
        return problem(500, "the server failed to answer; its log has the cause")


def _limit_bodies(app: ASGIApp) -> ASGIApp:
    """Starlette's limit answers in plain text if the request states its length."""
    limited = RequestBodyLimitMiddleware(app, _LARGEST_BODY_BYTES)

    async def check(scope: Scope, receive: Receive, send: Send) -> None:
        length = Headers(scope=scope).get("content-length", 0) if scope["type"] == "http" else 0
        is_too_long = int(length) > _LARGEST_BODY_BYTES
        answer = problem(413, "a request's body is at most 1 MiB") if is_too_long else limited
        await answer(scope, receive, send)

    return check


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    # It may quote a request, whose JSON can hold a lone surrogate.
    detail = detail.encode(errors="backslashreplace").decode()
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=detail)
    return Response(body.model_dump_json(), status, headers, _MEDIA_TYPE)
