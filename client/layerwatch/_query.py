"""The query client. It needs no torch."""

import os
import random
from collections.abc import Iterator
from typing import Any, Self
from urllib.parse import quote

from layerwatch_proto import limits

# httpx imports rich, which draws from the global generator that a training script has seeded.
_random_state = random.getstate()
import httpx  # noqa: E402

random.setstate(_random_state)

Json = dict[str, Any]

DEFAULT_URL = f"http://127.0.0.1:{limits.DEFAULT_HTTP_PORT}"
_RECORDS_PER_PAGE = 5000


class QueryError(Exception):
    """The server refused a query, or gave no answer. Then `status` is None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """Reads a layerwatch server over HTTP. Lists come whole, as the API's JSON objects.

    `url` defaults to `LAYERWATCH_URL`, then `http://127.0.0.1:7766`, and `token` to
    `LAYERWATCH_TOKEN`.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 60.0
    ) -> None:
        self.url = (url or os.environ.get("LAYERWATCH_URL") or DEFAULT_URL).strip().rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ValueError(f"the server's URL must look like {DEFAULT_URL}, not {self.url!r}")
        token = token or os.environ.get("LAYERWATCH_TOKEN")
        self._http = httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers={"Authorization": f"Bearer {token.strip()}"} if token else None,
            timeout=timeout,
            # Clusters often set a proxy, which cannot reach this machine's own loopback.
            mounts={"all://127.0.0.1": None, "all://localhost": None},
        )

    def health(self) -> Json:
        return self._get("/health")

    def runs(self, *, project: str | None = None) -> list[Json]:
        """Newest first."""
        return list(self._items("/runs", project=project))

    def run(self, run_id: str) -> Json:
        """With its attempts, and the detail of what was dropped or skipped."""
        return self._get(_path(run_id))

    def layers(self, run_id: str) -> list[Json]:
        return list(self._items(_path(run_id, "/layers")))

    def records(
        self,
        run_id: str,
        *,
        layer: str | None = None,
        kind: str | None = None,
        tensor: str | None = None,
        phase: str | None = None,
        rank: int | None = None,
        attempt: int | None = None,
        min_step: int | None = None,
        max_step: int | None = None,
        histograms: bool = True,
    ) -> list[Json]:
        """In step order. `layer` is a name or a glob, and "" is the model itself."""
        filters = {"layer": layer, "kind": kind, "tensor": tensor, "phase": phase, "rank": rank}
        filters |= {"attempt": attempt, "min_step": min_step, "max_step": max_step}
        path = _path(run_id, "/records")
        return list(self._items(path, **filters, histograms=histograms, limit=_RECORDS_PER_PAGE))

    def steps(self, run_id: str, *, attempt: int | None = None) -> list[Json]:
        """Learning rates and the loss scale at sampled steps, and the steps that were skipped."""
        return list(self._items(_path(run_id, "/steps"), attempt=attempt))

    def calls(self, run_id: str, *, label: str | None = None) -> list[Json]:
        """The odd calls that a served model's windows kept whole."""
        return list(self._items(_path(run_id, "/calls"), label=label))

    def alerts(self, run_id: str | None = None, *, state: str | None = None) -> list[Json]:
        """Oldest first, of one run or of all."""
        return list(self._items("/alerts", run=run_id, state=state))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _items(self, path: str, **query: Any) -> Iterator[Json]:
        while True:
            page = self._get(path, **query)
            yield from page["items"]
            if page["next"] is None:
                return
            query["cursor"] = page["next"]

    def _get(self, path: str, **query: Any) -> Json:
        given = {key: value for key, value in query.items() if value is not None}
        try:
            response = self._http.get(path, params=given)
        except httpx.TransportError as error:
            raise QueryError(
                f"no answer from {self.url} ({error}): is `layerwatch-server serve` running there?"
            ) from None
        media_type = response.headers.get("content-type", "")
        if media_type.startswith("application/problem+json"):
            raise QueryError(response.json()["detail"], response.status_code)
        if not response.is_success or not media_type.startswith("application/json"):
            raise QueryError(
                f"{self.url} answered {response.status_code}, but not as a layerwatch server does",
                response.status_code,
            )
        body: Json = response.json()
        return body


def _path(run_id: str, rest: str = "") -> str:
    return f"/runs/{quote(run_id, safe='')}{rest}"
