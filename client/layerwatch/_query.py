"""The query client. It needs no torch."""

import json
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import Any, Self
from urllib.parse import quote

from layerwatch._tensorboard import TensorBoardWriter
from layerwatch._text import nearest
from layerwatch_proto import limits

# httpx imports rich, which draws from the global generator that a training script has seeded.
_random_state = random.getstate()
import httpx  # noqa: E402

random.setstate(_random_state)

Json = dict[str, Any]

DEFAULT_URL = f"http://127.0.0.1:{limits.DEFAULT_HTTP_PORT}"
_RECORDS_PER_PAGE = 5000
_RECONNECT_SECONDS = 1.0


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

    def to_tensorboard(
        self,
        run_id: str,
        folder: str | os.PathLike[str],
        *,
        layer: str | None = None,
        kind: str | None = None,
    ) -> int:
        """Write a stored run's scalars and histograms for TensorBoard, and count its records."""
        path, count = _path(run_id, "/records"), 0
        # A wrong run, kind or layer is refused before any file is made.
        if not self._get(path, layer=layer, kind=kind, limit=1)["items"] and layer is not None:
            hint = nearest(layer, [each["name"] for each in self.layers(run_id)])
            raise ValueError(f"`layer`: no record matches {layer!r}{hint}")
        records = self._items(path, layer=layer, kind=kind, limit=_RECORDS_PER_PAGE)
        with closing(TensorBoardWriter(folder)) as write:
            for _, group in groupby(records, itemgetter("step")):
                write(of_step := list(group))
                count += len(of_step)
        return count

    def steps(self, run_id: str, *, attempt: int | None = None) -> list[Json]:
        """Learning rates and the loss scale at sampled steps, and the steps that were skipped."""
        return list(self._items(_path(run_id, "/steps"), attempt=attempt))

    def calls(self, run_id: str, *, label: str | None = None) -> list[Json]:
        """The odd calls that a served model's windows kept whole."""
        return list(self._items(_path(run_id, "/calls"), label=label))

    def alerts(
        self, run_id: str | None = None, *, project: str | None = None, state: str | None = None
    ) -> list[Json]:
        """Oldest first, of one run or of all."""
        return list(self._items("/alerts", run=run_id, project=project, state=state))

    def alert(self, alert_id: int) -> Json:
        return self._get(f"/alerts/{int(alert_id)}")

    def follow_alerts(
        self, run_id: str | None = None, *, project: str | None = None, after: int | None = None
    ) -> Iterator[Json]:
        """Each change of an alert, as `id`, `type` and `alert`, for as long as you iterate.

        It begins when you first ask for an event, or after the event `after`, and goes on across
        restarts of the server.
        """
        has_connected = False
        while True:
            query = _given({"run": run_id, "project": project, "after": after})
            try:
                with self._http.stream("GET", "/alerts/events", params=query) as response:
                    if not response.is_success:
                        response.read()
                        self._answer(response)
                    has_connected = True
                    for event in _events(response):
                        after = int(event["id"])
                        if "data" in event:
                            yield {
                                "id": after,
                                "type": event["event"],
                                "alert": json.loads(event["data"]),
                            }
            except httpx.TransportError as error:
                if not has_connected:
                    raise self._no_answer(error) from None
            time.sleep(_RECONNECT_SECONDS)

    def acknowledge(self, alert_id: int, note: str = "") -> Json:
        return self._ask("POST", f"/alerts/{int(alert_id)}/acknowledge", {"note": note})

    def silences(self) -> list[Json]:
        return list(self._items("/silences"))

    def silence(self, seconds: float, **matchers: str) -> Json:
        """Takes `project`, `run`, `rule`, `layer` and `comment`."""
        return self._ask("POST", "/silences", {"seconds": seconds, **matchers})

    def end_silence(self, silence_id: int) -> None:
        self._ask("DELETE", f"/silences/{int(silence_id)}")

    def destinations(self) -> list[Json]:
        return list(self._items("/destinations"))

    def rules(self, *, project: str | None = None) -> list[Json]:
        return list(self._items("/rules", project=project))

    def put_rule(self, name: str, **fields: Any) -> Json:
        return self._ask("POST", "/rules", {"name": name, **fields})

    def remove_rule(self, name: str, *, project: str | None = None) -> None:
        self._ask("DELETE", f"/rules/{quote(name, safe='')}", project=project)

    def detectors(self, *, project: str | None = None) -> list[Json]:
        return list(self._items("/detectors", project=project))

    def tune(self, detector: str, *, project: str | None = None, **settings: Any) -> Json:
        return self._ask("PUT", f"/detectors/{quote(detector, safe='')}", settings, project=project)

    def backtest(
        self,
        run_id: str,
        *,
        rules: Sequence[Json] = (),
        detectors: Mapping[str, Json] | None = None,
    ) -> list[Json]:
        """What these would have raised on a stored run. With neither, what all in force would."""
        body = {"rules": list(rules), "detectors": dict(detectors or {})}
        result = self._ask("POST", _path(run_id, "/backtest"), body)
        for rule, error in result["rule_errors"].items():
            raise QueryError(f"{rule} failed in the backtest: {error}", 500)
        alerts: list[Json] = result["items"]
        return alerts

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
        return self._ask("GET", path, **query)

    def _ask(self, method: str, path: str, body: Json | None = None, **query: Any) -> Json:
        try:
            return self._answer(self._http.request(method, path, params=_given(query), json=body))
        except httpx.TransportError as error:
            raise self._no_answer(error) from None

    def _no_answer(self, error: Exception) -> QueryError:
        return QueryError(
            f"no answer from {self.url} ({error}): is `layerwatch-server serve` running there?"
        )

    def _answer(self, response: httpx.Response) -> Json:
        if response.status_code == httpx.codes.NO_CONTENT:
            return {}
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


def _given(query: Json) -> Json:
    return {key: value for key, value in query.items() if value is not None}


def _events(response: httpx.Response) -> Iterator[dict[str, str]]:
    """The fields of each server-sent event with an id. This server puts each on one line."""
    fields: dict[str, str] = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line:
            if "id" in fields:
                yield fields
            fields = {}


def _path(run_id: str, rest: str = "") -> str:
    return f"/runs/{quote(run_id, safe='')}{rest}"
