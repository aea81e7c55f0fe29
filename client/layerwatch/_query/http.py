"""Requests, pages and streams, with the server's refusals as errors."""

import json
import random
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

import msgspec

from layerwatch._base import places
from layerwatch._transport import local_server
from layerwatch_proto import tickets, tokens

# httpx imports rich, which draws from the global generator that a training script has seeded.
_random_state = random.getstate()
import httpx  # noqa: E402

from layerwatch._query.auth import Auth  # noqa: E402

random.setstate(_random_state)

Json = dict[str, Any]

# A busy server has done nothing with the request, so it is sent again.
_BUSY_TRIES, _BUSY_SECONDS = 5, 1.0
_PROBE_SECONDS = 5.0
_JSON = {"Content-Type": "application/json"}


class QueryError(Exception):
    """The server refused a query, or gave no answer. Then `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Http:
    """Makes requests to one server's API, and turns its refusals into exceptions."""

    def __init__(self, url: str | None, token: str | None, timeout: float) -> None:
        self.url = places.url(url) or _default_url(token)
        token = places.token(token)
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError(tokens.MALFORMED)
        try:
            base_url = httpx.URL(f"{self.url}/api/v1")
        except httpx.InvalidURL as error:
            raise ValueError(f"{self.url!r} is not a URL: {error}") from None
        if (base_url.port or 0) > 65535:
            raise ValueError(f"{self.url!r} is not a URL: its port is above 65535")
        self.auth = Auth(token)
        self._client = httpx.Client(
            base_url=base_url,
            auth=self.auth,
            timeout=timeout,
            # Clusters often set a proxy, which cannot reach this machine's own loopback.
            mounts=dict.fromkeys(("all://127.0.0.1", "all://[::1]", "all://localhost")),
        )
        self.close = self._client.close

    def get(self, path: str, **query: Any) -> Json:
        return self.ask("GET", path, **query)

    def items(self, path: str, **query: Any) -> Iterator[Json]:
        while True:
            page = self.get(path, **query)
            yield from page["items"]
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def ask(self, method: str, path: str, body: Json | None = None, /, **query: Any) -> Json:
        with self.stream(method, path, body, **query) as response:
            response.read()
        if response.status_code == httpx.codes.NO_CONTENT:
            return {}
        if not response.headers.get("content-type", "").startswith("application/json"):
            raise self._refusal(response)
        answer: Json = msgspec.json.decode(response.content)
        return answer

    @contextmanager
    def stream(
        self, method: str, path: str, body: Json | None = None, /, **query: Any
    ) -> Iterator[httpx.Response]:
        given = {key: value for key, value in query.items() if value is not None}
        # httpx would refuse an infinity itself, where the server names the field that holds it.
        content = None if body is None else json.dumps(body)
        request = self._client.build_request(
            method, path, params=given, content=content, headers=_JSON if content else None
        )
        try:
            with closing(self._send(request)) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.ReadTimeout:
            cause = f"{self.url} took too long to answer: ask for less, or raise `timeout`"
            raise QueryError(cause) from None
        except httpx.TransportError as error:
            raise QueryError(
                f"no answer from {self.url} ({error}): is `layerwatch-server serve` running there? "
                "If it is elsewhere, set LAYERWATCH_URL"
            ) from None

    def _send(self, request: httpx.Request) -> httpx.Response:
        for _ in range(_BUSY_TRIES - 1):
            response = self._client.send(request, stream=True)
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS:
                return response
            response.close()
            time.sleep(_BUSY_SECONDS)
        return self._client.send(request, stream=True)

    def _refusal(self, response: httpx.Response) -> QueryError:
        status = response.status_code
        if not response.headers.get("content-type", "").startswith("application/problem+json"):
            return QueryError(
                f"{self.url} answered {status}, but not as a layerwatch server does", status
            )
        is_private = tickets.instance_in(response.headers.get("www-authenticate", ""))
        if status == httpx.codes.UNAUTHORIZED and is_private:
            hint = "If it is yours, use the home folder that it started with, or restart it"
            return QueryError(f"{self.url}: {response.json()['detail']}. {hint}", status)
        if status == httpx.codes.UNAUTHORIZED and self.auth.bearer is None:
            return QueryError(
                f"{self.url} needs a token: set LAYERWATCH_TOKEN, or pass one", status
            )
        return QueryError(response.json()["detail"], status)


def _default_url(token: str | None) -> str:
    """The usual one, unless the user's local server has had to take other ports and is meant."""
    local = local_server.find_shared()
    if local is None or local.url == places.DEFAULT_URL:
        return places.DEFAULT_URL
    if not local_server.is_in_use():
        with (
            suppress(QueryError),
            closing(Http(places.DEFAULT_URL, token, _PROBE_SECONDS)) as usual,
        ):
            usual.get("/me")
            return usual.url
    return local.url


def run_path(run_id: str, rest: str = "") -> str:
    return f"/runs/{quote(run_id, safe='')}{rest}"
