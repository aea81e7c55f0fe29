"""Gathers an extract of some runs, and has a process that can be killed run a query on it."""

import json
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import msgspec
import numpy as np

from layerwatch_proto.masking import masked_json
from layerwatch_server._alerting import public
from layerwatch_server._reading import history
from layerwatch_server._settings import Limits
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import SPAN, Extract
from layerwatch_server._store.rows import RunRow, StreamRow
from layerwatch_server._store.sql.job import REFUSED, SqlJob

logger = logging.getLogger("layerwatch_server")

Row = tuple[Any, ...]
_COMMAND = [sys.executable, "-P", "-m", "layerwatch_server._store.sql.child"]
# Nothing else is passed on, since the environment may hold destinations' secrets.
_INHERITED = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "LD_LIBRARY_PATH", "HOME")
# Both would reserve memory that counts against the limit.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
_ALERT_FIELDS = ("id", "run_id", "attempt", "rule", "severity", "state", "step", "layer")
_MOST_NAMES = 1_000_000
_POLL_SECONDS = 0.1
_FEWER = "name fewer runs with `runs` or `project`"
_ADVICE = f"narrow it, or {_FEWER}"


class SqlError(Exception):
    """Why a user's query was refused or stopped, in words for that user."""


def answer(
    stores: Stores,
    runs: Sequence[RunRow],
    query: str,
    rows: int,
    limits: Limits,
    is_stopping: Callable[[], bool],
) -> bytes:
    """As JSON."""
    control, words = stores.control, set(re.findall(r"\w+", query.lower()))
    deadline = time.monotonic() + limits.sql_seconds

    def check_time() -> None:
        if is_stopping():
            raise SqlError("the server is stopping")
        if time.monotonic() > deadline:
            raise SqlError(f"the query took over {limits.sql_seconds:g} seconds: {_ADVICE}")

    def table(is_named: bool, rows_of: Callable[[RunRow], Iterable[Row]]) -> list[Row]:
        found: list[Row] = []
        for run in runs if is_named else ():
            check_time()
            found += rows_of(run)
            if len(found) > _MOST_NAMES:
                raise SqlError(
                    f"these runs have over {_MOST_NAMES} series, layers or alerts: {_FEWER}"
                )
        return found

    streams = {run: control.runs.streams(run.number) for run in runs}
    is_measured, kind = (
        bool(words & {"records", "metrics"}),
        None if "records" in words else "metric",
    )
    tables = {
        "runs": table("runs" in words, lambda run: [_run(run, streams[run])]),
        "layers": table("layers" in words, lambda run: _layers(control, run, streams[run])),
        "alerts": table("alerts" in words, lambda run: _alerts(control, run)),
        "_series": table(
            is_measured, lambda run: control.structure.listed_series(run.number, kind)
        ),
    }
    series: dict[int, list[int]] = {}
    for run, number, *_ in tables["_series"]:
        series.setdefault(run, []).append(number)
    with (
        stores.scratch() as scratch,
        stores.records.extract(series, scratch, check_time) as extracts,
    ):
        tables["_sources"] = list(_sources(extracts, streams)) if extracts else []
        files = [os.path.relpath(each.path, stores.folder) for each in extracts]
        bounds = (rows, limits.sql_seconds, limits.sql_memory_mb)
        job = SqlJob(query, *bounds, tables, files, str(stores.folder), stores.damage.lines(series))
        return _execute(job, check_time)


def _execute(job: SqlJob, check_time: Callable[[], None]) -> bytes:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(
            _COMMAND, stdin=pipe, stdout=pipe, stderr=pipe, env=inherited | _ENVIRONMENT
        ) as child,
        ThreadPoolExecutor(1) as waiter,
    ):
        outputs = waiter.submit(child.communicate, msgspec.msgpack.encode(job))
        try:
            while not wait([outputs], _POLL_SECONDS).done:
                check_time()
        finally:
            child.kill()
    output, errors = outputs.result()
    if child.returncode == REFUSED:
        raise SqlError(output.decode(errors="replace"))
    if child.returncode:
        facts = {"status": child.returncode, "output": errors[-2000:].decode(errors="replace")}
        logger.warning("a query's process died", extra=facts)
        raise SqlError(f"the query's process died, probably for lack of memory: {_ADVICE}")
    return output


def _run(run: RunRow, streams: list[StreamRow]) -> Row:
    state = history.state(history.latest_attempt(streams), time.time())
    labels = (run.id, run.name, run.project, run.owner, run.mode, state)
    progress = (run.created, max(each.last_seen for each in streams), history.last_step(streams))
    return (*labels, masked_json(run.config), json.loads(run.tags), *progress)


def _layers(control: ControlStore, run: RunRow, streams: list[StreamRow]) -> Iterator[Row]:
    for attempt in sorted({stream.attempt for stream in streams}):
        for layer in control.structure.layers(run.number, attempt):
            yield run.id, attempt, layer.name, layer.type, layer.index, layer.order


def _alerts(control: ControlStore, run: RunRow) -> Iterator[Row]:
    for row in control.alerts.matching(run.number, None):
        alert = public.of_row(row, run)
        yield tuple(alert[name] for name in (*_ALERT_FIELDS, "message", "fired", "resolved"))


def _sources(extracts: Sequence[Extract], streams: dict[RunRow, list[StreamRow]]) -> Iterator[Row]:
    spans = np.concatenate([np.zeros(0, SPAN), *(each.spans for each in extracts)])
    files = np.repeat(np.arange(len(extracts)), [len(each.spans) for each in extracts])
    order = np.lexsort((spans["first_step"], spans["stream"]))
    spans, files = spans[order], files[order]
    for run, own in streams.items():
        ends = history.visible_ends(own, None)
        for stream in own:
            held = slice(*spans["stream"].searchsorted([stream.number, stream.number + 1]))
            clear_from = np.maximum.accumulate(np.append(-1, spans["last_step"][held]))[:-1] + 1
            clear_to = np.append(spans["first_step"][held], history.NO_END)[1:] - 1
            place = (stream.number, run.number, run.id, run.project, stream.attempt, stream.rank)
            for file, *clear in np.array([files[held], clear_from, clear_to]).T.tolist():
                yield file, *place, ends[stream.number], *clear
