"""What a list says of each run's metrics and coverage, kept until the run changes."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_proto.signals import LOSS
from layerwatch_server._reading import coverage, history
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import StoreError
from layerwatch_server._store.rows import RunRow, StreamRow

# From the best to the worst.
HealthStatus = Literal["healthy", "partial", "warning", "critical"]
AGGREGATES = ("last", "best", "min", "max")

_MOST_METRICS, _MOST_RUNS = 200, 50_000
# A live run with so many values is read again only after this long.
_MANY_RECORDS, _STALE_SECONDS = 100_000, 30.0
_Kept = TypeVar("_Kept")
_RISES = re.compile(
    r"acc|score|reward|return|auc|f1|precision|recall|bleu|rouge|iou|dice|psnr|ssim|success"
    r"|(?<![a-z])(map|r2|top.?\d)(?![a-z])"
)
_FALLS = re.compile("loss|err")
# Without these, a run that raises nothing has not been shown to be healthy.
_MAIN_GROUPS = {"train": ("layers", "gradients", "updates", "loss"), "serve": ("inputs",)}


class MetricSummary(NamedTuple):
    """The fields of the API's model."""

    last: float | None
    step: int
    min: float | None
    max: float | None
    best: float | None


Metrics = dict[str, MetricSummary]


class Digests:
    """Works each fact out once for each state of a run. Any thread may ask."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._lacking: dict[int, tuple[int, list[str]]] = {}
        self._metrics: dict[int, tuple[int, Metrics, float]] = {}

    def prepare(self, number: int) -> None:
        """Ahead of a list that asks for thousands. A live run's would be out of date by then."""
        runs = self._stores.control.runs
        streams = runs.streams(number)
        if all(each.outcome for each in history.latest_attempt(streams)):
            self.lacking(run := runs.numbered(number), streams)
            self.metrics(run, streams)

    def lacking(self, run: RunRow, streams: Sequence[StreamRow]) -> list[str]:
        """The main groups of detectors that lack their data."""
        version = hash((run.id, *((each.attempt, each.seq) for each in streams)))
        if (known := self._lacking.get(run.number)) is None or known[0] != version:
            reader = RunReader(self._stores, run.number)
            groups = coverage.of_run(reader.series, reader.layers(), run.mode)
            lacking = [each.group for each in groups if each.status == "lacking"]
            known = version, [each for each in lacking if each in _MAIN_GROUPS[run.mode]]
            _keep(self._lacking, run.number, known)
        return known[1]

    def metrics(self, run: RunRow, streams: Sequence[StreamRow]) -> Metrics:
        """While its records cannot be read, the last that were known, so that lists work."""
        version, found, fresh_until = self._metrics.get(run.number, (None, {}, 0.0))
        with suppress(StoreError):
            rows = int(self._stores.records.spans(("parts", run.number))["rows"].sum())
            now = hash((run.id, run.thinned, rows, *history.visible_ends(streams, None).items()))
            is_live = any(each.outcome is None for each in history.latest_attempt(streams))
            if now != version and not (is_live and time.monotonic() < fresh_until):
                found, records = _metrics(RunReader(self._stores, run.number))
                stale_seconds = _STALE_SECONDS * (records > _MANY_RECORDS)
                _keep(self._metrics, run.number, (now, found, time.monotonic() + stale_seconds))
        return found


def _keep(kept: dict[int, _Kept], run: int, value: _Kept) -> None:
    if len(kept) >= _MOST_RUNS:
        kept.clear()
    kept[run] = value


def _metrics(reader: RunReader) -> tuple[Metrics, int]:
    """With the number of their records. The true loss stands in for a logged one."""
    own = [(n, name) for n, name in enumerate(reader.series) if not name.layer]
    numbers = {name.tensor: n for n, name in own if name[2:] == ("signal", LOSS)}
    numbers |= [(name.tensor, n) for n, name in own if name.kind == "metric"][:_MOST_METRICS]
    # By series: the last value and its step, and the least and the greatest.
    found, records = np.full((4, len(reader.series)), np.nan), 0
    for stretch in reader.values(list(numbers.values()), RunSlice(), "mean"):
        starts, values = (
            run_starts(stretch.series),
            np.where(stretch.nonfinite, np.nan, stretch.value),
        )
        records += len(values)
        series, lasts = stretch.series[starts], np.append(starts[1:], len(values)) - 1
        found[0, series], found[1, series] = values[lasts], stretch.step[lasts]
        found[2, series] = np.fmin(found[2, series], np.fmin.reduceat(values, starts))
        found[3, series] = np.fmax(found[3, series], np.fmax.reduceat(values, starts))
    summaries = {}
    for name, number in numbers.items():
        last, step, least, most = (None if x != x else x for x in found[:, number].tolist())
        if step is not None:
            rises = _RISES.search(name.lower()) and not _FALLS.search(name.lower())
            summaries[name] = MetricSummary(last, int(step), least, most, most if rises else least)
    return summaries, records
