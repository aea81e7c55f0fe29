"""`Client`: a method for each route."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from layerwatch._base.text import nearest
from layerwatch._local.tensorboard import TensorBoardWriter
from layerwatch._query import files
from layerwatch._query.filters import COMMON_FILTERS, FILTERS, NAMES, known
from layerwatch._query.frames import Frames
from layerwatch._query.http import Http, Json, QueryError, run_path
from layerwatch_proto.configs import flattened

_RECORDS_PER_PAGE = 5000
_RECONNECT_SECONDS = 1.0


class Client:
    """Reads a layerwatch server over HTTP. Lists come whole, as the API's JSON objects.

    `url` defaults to `LAYERWATCH_URL`, then `http://127.0.0.1:7766`, and `token` to
    `LAYERWATCH_TOKEN`.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 120.0
    ) -> None:
        self._http = Http(url, token, timeout)
        self.url = self._http.url
        self.frames = Frames(self, self._http)

    def health(self) -> Json:
        return self._http.get("/health")

    def me(self) -> Json:
        """The token's user, role and projects."""
        return self._http.get("/me")

    def projects(self) -> list[Json]:
        return list(self._http.items("/projects"))

    def compact(self) -> None:
        """Sort recent rows and return disk space now, and not when the server would."""
        self._http.ask("POST", "/compact")

    def runs(
        self,
        *,
        project: str | None = None,
        name: str | None = None,
        id_prefix: str | None = None,
        owner: str | None = None,
        tag: str | Iterable[str] = (),
        state: str | Iterable[str] = (),
        config: str | Iterable[str] | Mapping[str, Any] = (),
        where: str | Iterable[str] = (),
        health: str | Iterable[str] = (),
        details: bool = False,
        sort: str | None = None,
    ) -> list[Json]:
        """Newest first. `config` takes conditions such as "lr<0.01", or a dict of values.

        `where` also takes those on metrics, such as "best.val_loss<0.2".
        """
        if isinstance(config, Mapping):
            config = [f"{key}={json.dumps(value)}" for key, value in flattened(config)]
        filters = {"tag": _several(tag), "state": _several(state), "config": _several(config)}
        filters |= {"where": _several(where), "health": _several(health)}
        names = {"project": project, "name": name, "id_prefix": id_prefix, "owner": owner}
        return list(self._runs(sort=sort, details=details, **names, **filters))

    def run(self, run_id: str, *, details: bool = False) -> Json:
        """With its attempts, and the detail of what was dropped or skipped."""
        return self._http.get(run_path(run_id), details=details or None)

    def rename(self, run_id: str, name: str) -> Json:
        return self._http.ask("PATCH", run_path(run_id), {"name": name})

    def tag(
        self, run_id: str, add: str | Iterable[str] = (), *, remove: str | Iterable[str] = ()
    ) -> Json:
        change = {"add_tags": _several(add), "remove_tags": _several(remove)}
        return self._http.ask("PATCH", run_path(run_id), change)

    def note(self, run_id: str, text: str) -> Json:
        """Replaces the run's note."""
        return self._http.ask("PATCH", run_path(run_id), {"note": text})

    def report(
        self, run_id: str, path: str | os.PathLike[str], alert_id: int | None = None
    ) -> None:
        """Save the run, or one of its alerts, as an HTML file that needs no server."""
        with self._http.stream("GET", run_path(run_id, "/report"), alert=alert_id) as response:
            files.save(response.iter_bytes(), Path(path))

    def delete(self, run_id: str) -> None:
        """For good, with its records and alerts."""
        self._http.ask("DELETE", run_path(run_id))

    def attempts(self, run_id: str) -> list[Json]:
        """Oldest first: where each began, what it hides, and its own config."""
        return list(self._http.items(run_path(run_id, "/attempts")))

    def layers(self, run_id: str, *, attempt: int | None = None) -> list[Json]:
        return list(self._http.items(run_path(run_id, "/layers"), attempt=attempt))

    def coverage(self, run_id: str) -> list[Json]:
        """Each group of detectors, whether it has its data, and what would supply that."""
        return list(self._http.items(run_path(run_id, "/coverage")))

    def names(self, run_id: str, **filters: Any) -> list[Json]:
        """The run's series, in the order of execution. Takes `layer`, `kind`, `tensor`, `phase`."""
        return list(self._http.items(run_path(run_id, "/names"), **known(filters, NAMES)))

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
        path = run_path(run_id, "/records")
        return list(
            self._http.items(path, **filters, histograms=histograms, limit=_RECORDS_PER_PAGE)
        )

    def series(self, runs: str | Iterable[str], field: str = "mean", **options: Any) -> list[Json]:
        """One field over the steps. Takes `points`, `by_rank`, `smooth` and the filters."""
        chosen = _known(options, "points", "by_rank", "smooth")
        return list(self._http.items("/series", run=_several(runs), field=field, **chosen))

    def matrix(self, run_id: str, field: str = "l2", **options: Any) -> Json:
        """Layers against steps. Takes `columns`, `reduce`, `digits`, `steps_of` and the filters."""
        chosen = _known(options, "columns", "reduce", "digits", "steps_of")
        return self._http.get(run_path(run_id, "/matrix"), field=field, **chosen)

    def histograms(self, run_id: str, **options: Any) -> Json:
        """One series' histograms over the steps. Takes the filters of `records`, and `columns`."""
        return self._http.get(run_path(run_id, "/histograms"), **_known(options, "columns"))

    def top(self, run_id: str, field: str = "l2", **options: Any) -> list[Json]:
        """The highest series. Takes the filters of `records`, `reduce`, `order` and `limit`."""
        chosen = _known(options, "reduce", "order", "limit")
        return list(self._http.items(run_path(run_id, "/top"), field=field, **chosen))

    def inputs(self, run_id: str, **options: Any) -> list[Json]:
        """The model's inputs against their baseline. Takes `kind`, `columns`, `rank` and steps."""
        chosen = known(options, (FILTERS - NAMES) | {"kind", "columns"})
        return list(self._http.items(run_path(run_id, "/inputs"), **chosen))

    def tables(self, run_id: str, **options: Any) -> list[Json]:
        """Each column against its baseline, the farthest first. Takes `limit`, `rank` and steps."""
        chosen = known(options, (FILTERS - NAMES) | {"limit", "columns"})
        return list(self._http.get(run_path(run_id, "/inputs/tables"), **chosen)["items"])

    def accept_shift(self, run_id: str) -> None:
        """Take a live run's present inputs as the new normal."""
        self._http.ask("POST", run_path(run_id, "/baseline"), {"action": "accept"})

    def pin_baseline(self, run_id: str) -> None:
        """Keep a live run's baseline as it is now, so that a slow change is a shift too."""
        self._http.ask("POST", run_path(run_id, "/baseline"), {"action": "pin"})

    def diff(self, a: str, b: str, **options: Any) -> Json:
        """Where two runs first part. Takes `tolerance`, and filters but `rank` and `attempt`."""
        return self._http.get("/diff", a=a, b=b, **known(options, COMMON_FILTERS | {"tolerance"}))

    def sql(
        self,
        query: str,
        *,
        runs: str | Iterable[str] | None = None,
        project: str | None = None,
        limit: int = 10_000,
    ) -> Json:
        """One SELECT over the documented views, as `columns`, `rows` and `truncated`."""
        scope = {"runs": None if runs is None else _several(runs), "project": project}
        return self._http.ask("POST", "/sql", {"query": query, "limit": limit} | scope)

    def export(
        self, run_id: str, path: str | os.PathLike[str], format: str | None = None, **options: Any
    ) -> None:
        """Save a run's records. The format is by default the path's suffix.

        Takes the filters of `records`, and `histograms`. The file appears only once it is whole.
        """
        format, chosen = files.format_of(Path(path), format), _known(options, "histograms")
        files.save(self._exported(run_id, format, chosen), Path(path))

    def to_tensorboard(
        self,
        run_id: str,
        folder: str | os.PathLike[str],
        *,
        layer: str | None = None,
        kind: str | None = None,
    ) -> int:
        """Write a stored run's scalars and histograms for TensorBoard, and count its records."""
        path, count = run_path(run_id, "/records"), 0
        # A wrong run, kind or layer is refused before any file is made.
        if not self._http.get(path, layer=layer, kind=kind, limit=1)["items"] and layer is not None:
            hint = nearest(layer, [each["name"] for each in self.layers(run_id)])
            raise ValueError(f"`layer`: no record matches {layer!r}{hint}")
        records = self._http.items(path, layer=layer, kind=kind, limit=_RECORDS_PER_PAGE)
        with closing(TensorBoardWriter(folder)) as write:
            for _, group in groupby(records, itemgetter("step")):
                write(of_step := list(group))
                count += len(of_step)
        return count

    def steps(
        self, run_id: str, *, rank: int | None = None, attempt: int | None = None
    ) -> list[Json]:
        """Learning rates and the loss scale at sampled steps, and the steps that were skipped."""
        return list(self._http.items(run_path(run_id, "/steps"), rank=rank, attempt=attempt))

    def boundaries(
        self,
        run_id: str,
        *,
        min_step: int | None = None,
        max_step: int | None = None,
        rank: int | None = None,
        attempt: int | None = None,
    ) -> list[Json]:
        """Every step at the boundaries of the model's blocks, with the rows that stood out."""
        steps = {"min_step": min_step, "max_step": max_step, "rank": rank, "attempt": attempt}
        return list(self._http.items(run_path(run_id, "/boundaries"), **steps))

    def calls(
        self,
        run_id: str,
        *,
        label: str | None = None,
        reason: str | Iterable[str] = (),
        min_step: int | None = None,
        max_step: int | None = None,
    ) -> list[Json]:
        """The odd calls that a served model's windows kept whole."""
        filters = {"reason": _several(reason), "min_step": min_step, "max_step": max_step}
        return list(self._http.items(run_path(run_id, "/calls"), label=label, **filters))

    def alerts(
        self,
        run_id: str | None = None,
        *,
        project: str | None = None,
        state: str | None = None,
        resolution: str | None = None,
        order: str | None = None,
    ) -> list[Json]:
        """Of one run or of all. Oldest first, unless `order` is "desc"."""
        filters = {"run": run_id, "project": project, "state": state, "resolution": resolution}
        return list(self._http.items("/alerts", **filters, order=order))

    def alert(self, alert_id: int) -> Json:
        return self._http.get(f"/alerts/{int(alert_id)}")

    def follow_alerts(
        self, run_id: str | None = None, *, project: str | None = None, after: int | None = None
    ) -> Iterator[Json]:
        """Each change of an alert, as `id`, `type` and `alert`, for as long as you iterate.

        It begins when you first ask for an event, or after the event `after`, and goes on across
        restarts of the server.
        """
        has_connected = False
        while True:
            query = {"run": run_id, "project": project, "after": after}
            try:
                with self._http.stream("GET", "/alerts/events", **query) as response:
                    has_connected = True
                    for event in _events(response.iter_lines()):
                        after = int(event["id"])
                        if "data" in event:
                            alert = json.loads(event["data"])
                            yield {"id": after, "type": event["event"], "alert": alert}
            except QueryError as error:
                # While the server restarts, a proxy answers for it.
                if not has_connected or (error.status or 500) < 500:
                    raise
            time.sleep(_RECONNECT_SECONDS)

    def acknowledge(self, alert_id: int, note: str = "", *, user: str | None = None) -> Json:
        """It is kept under the token's name, or on a server without tokens, under `user`."""
        return self._remark(alert_id, "acknowledge", note, user)

    def close_alert(self, alert_id: int, note: str = "", *, user: str | None = None) -> Json:
        """Resolve it by hand. `user` is as for `acknowledge`."""
        return self._remark(alert_id, "close", note, user)

    def silences(self) -> list[Json]:
        return list(self._http.items("/silences"))

    def silence(self, seconds: float, **matchers: str) -> Json:
        """Takes `project`, `run`, `rule`, `layer`, `severity` and `comment`."""
        return self._http.ask("POST", "/silences", {"seconds": seconds, **matchers})

    def end_silence(self, silence_id: int) -> None:
        self._http.ask("DELETE", f"/silences/{int(silence_id)}")

    def destinations(self) -> list[Json]:
        return list(self._http.items("/destinations"))

    def rules(self, *, project: str | None = None) -> list[Json]:
        return list(self._http.items("/rules", project=project))

    def put_rule(self, name: str, **fields: Any) -> Json:
        return self._http.ask("POST", "/rules", {"name": name, **fields})

    def remove_rule(self, name: str, *, project: str | None = None) -> None:
        self._http.ask("DELETE", f"/rules/{quote(name, safe='')}", project=project)

    def detectors(self, *, project: str | None = None) -> list[Json]:
        return list(self._http.items("/detectors", project=project))

    def tune(self, detector: str, *, project: str | None = None, **settings: Any) -> Json:
        return self._http.ask(
            "PUT", f"/detectors/{quote(detector, safe='')}", settings, project=project
        )

    def backtest(
        self,
        run_id: str,
        *,
        rules: Sequence[Json] = (),
        detectors: Mapping[str, Json] | None = None,
    ) -> list[Json]:
        """What these would have raised on a stored run. With neither, what all in force would."""
        body = {"rules": list(rules), "detectors": dict(detectors or {})}
        result = self._http.ask("POST", run_path(run_id, "/backtest"), body)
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

    def _remark(self, alert_id: int, action: str, note: str, user: str | None) -> Json:
        body = {"note": note} if user is None else {"note": note, "user": user}
        return self._http.ask("POST", f"/alerts/{int(alert_id)}/{action}", body)

    def _runs(self, **query: Any) -> Iterator[Json]:
        return self._http.items("/runs", **query)

    def _exported(self, run_id: str, format: str, options: Json) -> Iterator[bytes]:
        path = run_path(run_id, "/export")
        with self._http.stream("GET", path, format=format, **options) as response:
            yield from response.iter_bytes()

    def _last_event(self) -> int:
        with self._http.stream("GET", "/alerts/events") as response:
            return int(next(_events(response.iter_lines()))["id"])


def _several(values: str | Iterable[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _known(options: Json, *further: str) -> Json:
    return known(options, FILTERS.union(further))


def _events(lines: Iterable[str]) -> Iterator[dict[str, str]]:
    """The fields of each server-sent event with an id. This server puts each on one line."""
    fields: dict[str, str] = {}
    for line in lines:
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line:
            if "id" in fields:
                yield fields
            fields = {}
