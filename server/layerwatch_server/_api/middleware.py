"""What every request passes first: its origin, its token, and its caller's rate."""

import asyncio
import logging
import re
import time
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerwatch_proto import tickets, tokens
from layerwatch_server._access import Grant
from layerwatch_server._api import sign_in
from layerwatch_server._api.metrics import Metrics
from layerwatch_server._api.origins import Origins
from layerwatch_server._api.problems import problem
from layerwatch_server._api.traffic import BrokenAnswerError, RateLimiter
from layerwatch_server._services import Services

logger = logging.getLogger("layerwatch_server")

# Otherwise a stalled download would hold its slot for ever.
_UNREAD_SECONDS = 60.0
_HEALTH = "/api/v1/health"
# They hold no project's data, or check a secret of their own. All other paths need a token.
_OPEN = re.compile(
    rf"/|/dashboard/[\w./-]+|{_HEALTH}|/docs|/docs/[\w.-]+|/openapi\.json|/operator/\w+"
)


class AccessMiddleware:
    """Checks each request's origin, token and rate, and records its outcome.

    It runs on the event loop.
    """

    def __init__(
        self, app: ASGIApp, services: Services, origins: Origins, metrics: Metrics, instance: str
    ) -> None:
        self._app = app
        self._services = services
        self._origins = origins
        self._metrics = metrics
        self._instance = instance
        self._owner = services.verifier.owner
        self._rate_limiter = RateLimiter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.monotonic(), 500

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["X-Content-Type-Options"] = "nosniff"
                # Not only on a 401: `/health` tells the owner more, and others can cause a 429.
                if self._owner is not None and scope["state"].get("grant") is None:
                    headers["WWW-Authenticate"] = tickets.challenge(self._instance)
            try:
                async with asyncio.timeout(_UNREAD_SECONDS):
                    await send(message)
            except TimeoutError:
                raise BrokenAnswerError("the caller has stopped reading") from None

        try:
            self._admit(scope)
            answer = self._app
        except HTTPException as error:
            answer = problem(error.status_code, error.detail, error.headers)
        try:
            await answer(scope, receive, send_marked)
        except* BrokenAnswerError as errors:
            logger.warning("gave up an answer", extra={"cause": str(errors.exceptions[0])})
        finally:
            self._note(scope, status, time.monotonic() - started)

    def _admit(self, scope: Scope) -> None:
        headers, state = Headers(scope=scope), scope.setdefault("state", {})
        self._origins.check(scope["method"], scope["path"], headers)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer = bearer.strip() if scheme.lower() == "bearer" else ""
        state["key"] = key = self._key(bearer, scope)
        grant: Grant | None = self._services.verifier.grant(key)
        state["grant"], state["caller"] = grant, (grant and grant.token) or scope["client"][0]
        if scope["path"] != _HEALTH:
            self._rate_limiter.charge(
                state["caller"], self._services.settings.limits.requests_per_second
            )
        if grant is None and not _OPEN.fullmatch(scope["path"]):
            cause = "the token is unknown or revoked" if key else tokens.MALFORMED
            if self._owner is not None:
                cause = sign_in.refusal(self._owner, bearer)
            elif "authorization" not in headers:
                cause = "this server needs a token: send `Authorization: Bearer TOKEN`"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    def _key(self, bearer: str, scope: Scope) -> bytes:
        """The public key of the token that was sent, or that signed the ticket."""
        owner = self._owner
        if owner is not None and sign_in.is_owners_ticket(owner, self._instance, bearer, scope):
            return owner.key
        with suppress(ValueError):
            return tokens.keys_of(bearer).public
        return b""

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "name", "none")
        self._metrics.note_request(route, status, seconds)
        if scope["method"] not in ("GET", "HEAD") and status < 400:
            grant = scope["state"]["grant"]
            facts = {"method": scope["method"], "path": scope["path"], "status": status}
            who = {"caller": scope["state"]["caller"], "user": grant and grant.user}
            logger.info("request", extra=facts | who)
