"""A bounded, uniform sample of a run's steps, and each series' totals over all of them."""

import threading

import numpy as np

from layerwatch._base.whole_steps import WholeSteps
from layerwatch_proto.fields import MEASURES, measures
from layerwatch_proto.merge import merge_by
from layerwatch_proto.parts import COUNTS, PART, Array, Parts, joined

_MOST_ROWS = 200_000
_MOST_CHUNKS = 256
_LEAST_SLACK_ROWS = 2000
# Taking rows in holds the GIL for a time that hardly depends on their number.
_ROWS_AT_ONCE = 4096
_AVERAGED = [name for name in MEASURES if name not in ("min", "max")]


class History:
    """A run's records at the steps whose hashes are lowest, which all runs and ranks share."""

    def __init__(self, most_steps: int) -> None:
        self._most_steps = most_steps
        self._lock = threading.RLock()
        self._whole = WholeSteps()
        self._waiting: list[Array] = []
        self._chunks: list[Array] = []
        self._rows = self._kept_rows = 0
        self._highest_hash = np.uint64(2**64 - 1)
        self._totals = _Totals()

    def add(self, parts: Parts) -> None:
        if not len(parts):
            return
        with self._lock:
            self._waiting.append(parts.rows)
            if sum(map(len, self._waiting)) > _ROWS_AT_ONCE or len(self._waiting) > _MOST_CHUNKS:
                self._take_in()

    def forget_from(self, step: int) -> None:
        """The run has gone back. The totals keep the steps that it did take."""
        with self._lock:
            self._take_in()
            latest = self._whole.add(Parts(), also_open=True).rows
            self._totals = self._totals.plus(latest)
            self._chunks = [rows[rows["step"] < step] for rows in (*self._chunks, latest)]

    def sample(self) -> Array:
        """In step order."""
        with self._lock:
            self._take_in()
            rows = self._thinned([*self._chunks, self._whole.open.rows])
        # A record's parts may have come late, after its step was taken in.
        rows = merge_by(Parts(rows), rows["step"], rows["series"]).rows
        return rows[np.argsort(rows["step"], kind="stable")]

    def averages(self) -> dict[str, Array]:
        """Columns by series. Extremes and counts are over all steps."""
        with self._lock:
            self._take_in()
            return self._totals.plus(self._whole.open.rows).columns()

    def _take_in(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        rows = joined(waiting, PART)
        rows["buckets"] = 0
        rows = self._whole.add(Parts(rows)).rows
        self._totals = self._totals.plus(rows)
        rows = rows.take(np.flatnonzero(_hashed(rows["step"]) <= self._highest_hash))
        self._chunks.append(rows)
        self._rows += len(rows)
        # Slack in proportion to the sample keeps both the memory and the thinning cheap.
        slack = max(self._kept_rows // 4, _LEAST_SLACK_ROWS)
        if self._rows > self._kept_rows + slack or len(self._chunks) > _MOST_CHUNKS:
            self._chunks = [self._thinned(self._chunks)]
            self._rows = self._kept_rows = len(self._chunks[0])

    def _thinned(self, chunks: list[Array]) -> Array:
        rows = joined(chunks, PART)
        hashes = _hashed(rows["step"])
        distinct, sizes = np.unique(hashes, return_counts=True)
        room = min(self._most_steps, max(int((sizes.cumsum() <= _MOST_ROWS).sum()), 1))
        if room < len(distinct):
            self._highest_hash = min(self._highest_hash, distinct[room - 1])
        kept: Array = rows.take(np.flatnonzero(hashes <= self._highest_hash))
        return kept


class _Totals:
    """Sums and extremes by series, which adding to does not change."""

    def __init__(self) -> None:
        self._columns: dict[str, Array] = {}

    def plus(self, rows: Array) -> "_Totals":
        series, values = rows["series"], measures(rows)
        width = max(len(self._columns.get("steps", ())), int(series.max(initial=0)) + 1)
        terms = {"steps": np.ones(len(rows))} | {name: rows[name] for name in COUNTS}
        for name in _AVERAGED:
            terms[name] = np.nan_to_num(values[name])
            terms[f"steps with {name}"] = ~np.isnan(values[name])
        total = _Totals()
        for name, term in terms.items():
            with np.errstate(over="ignore"):
                total._columns[name] = self._wide(name, width, 0) + np.bincount(series, term, width)
        for name, extreme in (("min", np.fmin), ("max", np.fmax)):
            total._columns[name] = self._wide(name, width, np.nan)
            extreme.at(total._columns[name], series, values[name])
        return total

    def columns(self) -> dict[str, Array]:
        found = self._columns
        with np.errstate(invalid="ignore"):
            means = {name: found[name] / found[f"steps with {name}"] for name in _AVERAGED}
            zero_share = found["zeros"] / found["numel"]
        counts = {name: found[name].astype(np.int64) for name in ("steps", "nans", "infs")}
        return {name: means.get(name, found[name]) for name in MEASURES} | {
            "zero_share": zero_share,
            **counts,
        }

    def _wide(self, name: str, width: int, fill: float) -> Array:
        known = self._columns.get(name, np.zeros(0))
        return np.concatenate([known, np.full(width - len(known), fill)])


def _hashed(steps: Array) -> Array:
    """SplitMix64's output function, which gives no two steps the same hash."""
    mixed = (steps.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    hashes: Array = mixed ^ mixed >> np.uint64(31)
    return hashes
