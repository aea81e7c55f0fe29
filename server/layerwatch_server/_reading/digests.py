"""What a list says of each run's metrics and coverage, kept until the run changes."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_proto.signals import LOSS
from layerwatch_server._reading import coverage
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow, StreamRow

# From the best to the worst.
HealthStatus = Literal["healthy", "partial", "warning", "critical"]
AGGREGATES = ("last", "best", "min", "max")

_MOST_METRICS, _MOST_RUNS = 200, 50_000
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


class Digest(NamedTuple):
    """A run's metrics by name, and the main groups of detectors that lack their data."""

    metrics: dict[str, MetricSummary]
    lacking: list[str]


class Digests:
    """Reads a run's metrics once for each state of it. Any thread may ask."""

    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._kept: dict[int, tuple[object, Digest]] = {}

    def of(self, run: RunRow, streams: Sequence[StreamRow]) -> Digest:
        # The records are stored after the catalogue has noted them.
        marks = [(x.attempt, x.seq, self._stores.records.watermark(x.number)) for x in streams]
        version, known = hash((run.id, run.thinned, *marks)), self._kept.get(run.number)
        if known is None or known[0] != version:
            if len(self._kept) >= _MOST_RUNS:
                self._kept = {}
            known = self._kept[run.number] = (
                version,
                _read(RunReader(self._stores, run.number), run),
            )
        return known[1]


def _read(reader: RunReader, run: RunRow) -> Digest:
    groups = coverage.of_run(reader.series, reader.layers(), run.mode)
    lacking = [
        x.group for x in groups if x.status == "lacking" and x.group in _MAIN_GROUPS[run.mode]
    ]
    return Digest(_metrics(reader), lacking)


def _metrics(reader: RunReader) -> dict[str, MetricSummary]:
    """The true loss stands in for a logged one."""
    own = [(n, name) for n, name in enumerate(reader.series) if not name.layer]
    numbers = {name.tensor: n for n, name in own if name[2:] == ("signal", LOSS)}
    numbers |= [(name.tensor, n) for n, name in own if name.kind == "metric"][:_MOST_METRICS]
    # By series: the last value and its step, and the least and the greatest.
    found = np.full((4, len(reader.series)), np.nan)
    for stretch in reader.values(list(numbers.values()), RunSlice(), "mean"):
        starts, values = (
            run_starts(stretch.series),
            np.where(stretch.nonfinite, np.nan, stretch.value),
        )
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
    return summaries
