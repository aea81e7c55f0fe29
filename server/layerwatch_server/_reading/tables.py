"""Each column's stored profiles beside its baseline, merged over a run's processes."""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from layerwatch_proto import limits, profiles
from layerwatch_proto.messages import Profile
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import Distribution
from layerwatch_server._alerting.inputs import reference
from layerwatch_server._alerting.inputs.table_tracker import TableKey, table_key
from layerwatch_server._reading import history
from layerwatch_server._reading.before_faults import is_before_faults
from layerwatch_server._reading.records import RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow, SeriesName, StreamRow

# In profiles of each process: the most in a baseline, and those that show a column as it is now.
_FIRST, _LATEST = 8, 6
_MOST_POOLED = 64
_QUANTILES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
_BINS = 24
# The history of all columns together has at most this many stretches.
_MOST_CELLS = 65_536


def against_baselines(
    stores: Stores, run: RunRow, run_slice: RunSlice, stretches: int, limit: int
) -> list[dict[str, Any]]:
    series = stores.control.structure.series(run.number)
    streams = stores.control.runs.streams(run.number)
    ends = history.visible_ends(streams, run_slice.attempt)
    own = [x for x in streams if x.number in ends and run_slice.rank in (None, x.rank)]
    pooled = min(len({each.rank for each in own}), _MOST_POOLED // _FIRST)

    def read(first_step: int, end: int) -> Iterator[tuple[TableKey, Profile]]:
        bounds = [(x.number, first_step, min(end, ends[x.number])) for x in own]
        of_streams = [stores.records.profiles(run.number, *each) for each in bounds]
        for each in heapq.merge(*of_streams, key=attrgetter("step")):
            # A live run may have declared more series by now.
            if each.series < len(series):
                yield table_key(series[each.series], each), each

    tables: dict[TableKey, _TableHistory] = {}
    end = history.NO_END if run_slice.max_step is None else run_slice.max_step + 1
    for key, profile in read(run_slice.min_step, end):
        if key not in tables and len(tables) < limits.TABLES:
            tables[key] = _TableHistory(profile, stretches, _LATEST * pooled)
        if key in tables:
            tables[key].add(profile)
    if not tables:
        return []
    since, others = _baseline_sources(stores, run, own)
    firsts: dict[TableKey, list[Array]] = {key: [] for key in tables}
    is_sound, spoilt = is_before_faults(stores, run, since), dict[TableKey, int]()
    for key, profile in islice(read(since, history.NO_END), 2 * _FIRST * pooled * len(tables)):
        if firsts.get(key) and not is_sound(profile):
            spoilt.setdefault(key, len(firsts[key]))
        firsts.get(key, []).append(Distribution.of(profile).points)
    found = []
    for key, table in tables.items():
        # A short run gives half of its profiles, so that the rest can differ.
        most = spoilt.get(key, (len(firsts[key]) + 1) // 2)
        first = firsts[key][: min(most, _FIRST * pooled)]
        source, baseline = others.get(key, (run.id, first))
        found.append(
            table.shown(series, baseline, limit) | {"baseline_run": source if baseline else None}
        )
    return found


def _baseline_sources(
    stores: Stores, run: RunRow, streams: Sequence[StreamRow]
) -> tuple[int, dict[TableKey, tuple[str, list[Array]]]]:
    """The step from which the run's own profiles count, and those of a reference run."""
    marks = stores.control.alerts.baseline_marks(streams[-1].number)
    if marks:
        return marks[-1].step + (marks[-1].action == "accept"), {}
    if (other := streams[-1].baseline) is not None:
        with suppress(reference.NoBaselineError):
            tables = reference.of_run(stores, other, run.project).tables
            return 0, {key: (other, points) for key, points in tables.items()}
    return 0, {}


class _TableHistory:
    """One table's profiles, in a bounded number of stretches that widen as more come."""

    def __init__(self, first: Profile, stretches: int, latest: int) -> None:
        self._first, self._size = first, len(first.values)
        self._most = max(min(stretches, _MOST_CELLS // first.width), 1)
        self._latest_count, self._each = latest, 1
        self._latest: list[Array] = []
        # Of each stretch: its first and last step, its profiles, and its rows. Then for each column
        # the sums of its finite values and of their number, and its points.
        self._counts: list[list[int]] = []
        self._sums: list[Array] = []
        self._points: list[Array] = []

    def add(self, profile: Profile) -> None:
        if len(profile.values) != self._size:
            return
        own = Distribution.of(profile)
        finite = (1 - own.missing.astype(np.float64)) * profile.rows
        self._latest = [*self._latest[1 - self._latest_count :], own.points]
        self._counts.append([profile.step, profile.step, 1, profile.rows])
        self._sums.append(np.array([np.nan_to_num(own.means) * finite, finite]))
        self._points.append(np.sort(own.points))
        if len(self._counts) > 1 and self._counts[-2][2] < self._each:
            self._join(len(self._counts) - 2)
        if len(self._counts) > self._most:
            self._each *= 2
            for at in range(len(self._counts) // 2):
                self._join(at)

    def shown(
        self, series: Sequence[SeriesName], baseline: list[Array], limit: int
    ) -> dict[str, Any]:
        first, now = self._first, profiles.pooled(self._latest)
        usual = profiles.pooled(baseline) if baseline else now[:, :0]
        distances = np.zeros(first.width)
        if baseline:
            distances = np.array(list(map(profiles.distance, now, usual)))
        order = np.argsort(-distances, kind="stable")[:limit].tolist()
        steps, last_steps, _, rows = np.array(self._counts).T
        sums, finite = np.array(self._sums)[..., order].transpose(1, 2, 0)
        points = np.array([each[order] for each in self._points])
        low, middle, high = profiles.quantiles(points, (0.1, 0.5, 0.9)).T
        with np.errstate(all="ignore"):
            lines = {"mean": sums / finite, "missing": 1 - finite / rows}
        lines |= {"low": low, "median": middle, "high": high}
        features = [
            {"index": column, "name": first.names[column] if first.names else None}
            | {"distance": float(distances[column]) if baseline else None}
            | _side_by_side(now[column], usual[column])
            | {"history": {name: line[at].tolist() for name, line in lines.items()}}
            for at, column in enumerate(order)
        ]
        name = series[first.series]
        return {
            "layer": name.layer,
            "tensor": name.tensor,
            "kind": first.kind,
            "width": first.width,
            "rows": int(rows.sum()),
            "steps": steps.tolist(),
            "last_steps": last_steps.tolist(),
            "features": features,
        }

    def _join(self, at: int) -> None:
        (first, _, count, rows), later = self._counts[at], self._counts.pop(at + 1)
        self._counts[at] = [first, later[1], count + later[2], rows + later[3]]
        self._sums[at] = self._sums[at] + self._sums.pop(at + 1)
        both, size = (
            np.concatenate([self._points[at], self._points.pop(at + 1)], 1),
            self._points[at].shape[1],
        )
        # Each point weighs as its stretch's profiles do.
        order = np.argsort(both, axis=1)
        weights = np.repeat([count, later[2]], size)[order].cumsum(axis=1)
        wanted = (np.arange(size) + (count * 0.618) % 1) * (count + later[2])
        places = (weights[:, None, :] <= wanted[:, None]).sum(axis=2)
        self._points[at] = np.take_along_axis(np.take_along_axis(both, order, 1), places, 1)


def _side_by_side(now: Array, usual: Array) -> dict[str, Any]:
    """Both on the same bins: one for each category, or else equal shares of both together."""
    both = np.sort(np.concatenate([now, usual]))
    both = both[np.isfinite(both)]
    edges = np.unique(both)
    if len(edges) > _BINS:
        edges = np.unique(profiles.quantiles(both, np.arange(_BINS) / _BINS))

    def described(points: Array) -> dict[str, Any] | None:
        finite = points[np.isfinite(points)]
        counts = np.diff(finite.searchsorted(edges), append=len(finite))
        return {
            "missing": 1 - len(finite) / len(points),
            "quantiles": profiles.quantiles(points, _QUANTILES).tolist(),
            "shares": (counts / len(points)).tolist(),
        }

    shown = {"latest": described(now), "baseline": described(usual) if len(usual) else None}
    return {"edges": edges.tolist()} | shown
