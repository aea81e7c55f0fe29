"""A model's stored sketches beside a baseline that stands still, so that drift shows too."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np

from layerwatch_proto import limits, sketches
from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import Array
from layerwatch_proto.sketches import FEATURES, Summary
from layerwatch_server._alerting.inputs import reference
from layerwatch_server._alerting.inputs.explanation import explain_difference
from layerwatch_server._alerting.inputs.reference import NoBaselineError, TensorKey
from layerwatch_server._reading import history
from layerwatch_server._reading.before_faults import is_before_faults
from layerwatch_server._reading.grid import Grid
from layerwatch_server._reading.records import RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rows import RunRow, SeriesName, StreamRow

_FEATURES = {
    "mean": sketches.MEAN,
    "std": sketches.SPREAD,
    "abs_mean": sketches.ABS_MEAN,
    "min": sketches.MIN,
    "max": sketches.MAX,
    "zero_share": sketches.ZEROS,
    "roughness": sketches.ROUGHNESS,
}
_REGIONS = sketches.HALVES[0]
_LEARNT_SKETCHES, _MOST_ODD = 1000, 100


def against_baselines(
    stores: Stores, run: RunRow, kind: str, run_slice: RunSlice, columns: int
) -> list[dict[str, Any]]:
    series = stores.control.structure.series(run.number)
    streams = stores.control.runs.streams(run.number)
    ends = history.visible_ends(streams, run_slice.attempt)
    rank = min(each.rank for each in streams) if run_slice.rank is None else run_slice.rank
    own = [each for each in streams if each.rank == rank and each.number in ends]

    def read(first_step: int, end: int) -> Iterable[list[Sketch]]:
        for stream in own:
            bounds = (first_step, min(end, ends[stream.number]))
            for stretch in stores.records.sketches(run.number, stream.number, *bounds):
                # A live run may have declared more series by now.
                known = [each for each in stretch if each.series < len(series)]
                yield [s for s in known if series[s.series].kind == kind and not s.validation]

    first = islice(chain.from_iterable(read(0, history.NO_END)), _LEARNT_SKETCHES)
    baselines = _baselines(
        stores, run, own, takewhile(is_before_faults(stores, run), first), series
    )
    histories: dict[TensorKey, _FeatureHistory] = {}
    end = history.NO_END if run_slice.max_step is None else run_slice.max_step + 1
    for stretch in read(run_slice.min_step, end):
        grouped: dict[TensorKey, list[Sketch]] = {}
        for sketch in stretch:
            grouped.setdefault(reference.key_of(series[sketch.series]), []).append(sketch)
        for key, group in grouped.items():
            if key not in histories and len(histories) < limits.SKETCHED_TENSORS:
                source, baseline = baselines.get(key, (None, None))
                histories[key] = _FeatureHistory(source, baseline, columns)
            if key in histories:
                histories[key].add(group)
    return [
        {"layer": layer, "kind": kind, "tensor": tensor, "rank": rank} | each.shown()
        for (layer, _, tensor), each in histories.items()
    ]


def _baselines(
    stores: Stores,
    run: RunRow,
    streams: Sequence[StreamRow],
    first: Iterable[Sketch],
    series: Sequence[SeriesName],
) -> dict[TensorKey, tuple[str, Summary]]:
    """The reference run's, or else what the detectors learn from the run's own first calls."""
    levels = reference.learn(first, series, run.mode == "serve")
    found = {key: (run.id, level.summary) for key, level in levels.items()}
    if streams and (other := streams[-1].baseline) is not None:
        with suppress(NoBaselineError):
            levels = reference.of_run(stores, other, run.project).levels
            found |= {key: (other, level.summary) for key, level in levels.items()}
    return found


class _FeatureHistory:
    """One tensor's features over the steps."""

    def __init__(self, source: str | None, baseline: Summary | None, columns: int) -> None:
        self._source, self._baseline = source, baseline
        self._ranges = Grid(len(_FEATURES) + 1, columns, low=np.fmin, high=np.fmax)
        # Its last row counts the calls.
        self._sums = Grid(_REGIONS.stop + 1, columns, sum=np.add)
        self._odd: list[dict[str, Any]] = []
        self._odd_count = 0

    def add(self, group: Sequence[Sketch]) -> None:
        self._latest = group[-1]
        steps, calls = np.array([(each.step, each.calls) for each in group]).T
        means, lows, highs = _features(group)
        scores = self._judge(group, lows, highs)
        chosen = list(_FEATURES.values())
        ranges = {"low": lows, "high": highs}
        ranges = {name: np.c_[each[:, chosen], scores] for name, each in ranges.items()}
        _add_rows(self._ranges, steps, ranges)
        weighted = np.c_[means[:, : _REGIONS.stop], np.ones(len(group))] * calls[:, None]
        _add_rows(self._sums, steps, {"sum": weighted})

    def shown(self) -> dict[str, Any]:
        baseline, sums = self._baseline, self._sums.planes["sum"].T
        means, lows, highs = sums[:-1] / sums[-1], *(p.T for p in self._ranges.planes.values())
        usual = np.full((3, FEATURES), np.nan)
        pattern = np.zeros((0, 0))
        if baseline is not None:
            usual = np.array([baseline.mean, baseline.low, baseline.high])
            sigmas = np.sqrt(baseline.variance[_REGIONS])
            # A region that has hardly varied would otherwise outshine all the others.
            sigmas = np.maximum(sigmas, np.median(sigmas) or 0.01 * baseline.unit)
            pattern = (means[_REGIONS] - baseline.mean[_REGIONS, None]) / sigmas[:, None]
        features = {
            name: dict(zip(("usual", "usual_low", "usual_high"), usual[:, n].tolist(), strict=True))
            | {"mean": means[n].tolist(), "low": lows[row].tolist(), "high": highs[row].tolist()}
            for row, (name, n) in enumerate(_FEATURES.items())
        }
        return self._ranges.steps() | {
            "dtype": self._latest.dtype,
            "shape": self._latest.shape,
            "calls": int(sums[-1].sum()),
            "baseline_run": self._source,
            "features": features,
            "scores": highs[-1].tolist(),
            "pattern": pattern.tolist(),
            "odd_count": self._odd_count,
            "odd": self._odd,
        }

    def _judge(self, group: Sequence[Sketch], lows: Array, highs: Array) -> Array:
        if (baseline := self._baseline) is None:
            return np.full(len(group), np.nan)
        sizes = np.array([(each.shape[0], np.prod(each.shape, dtype=float)) for each in group])
        with np.errstate(all="ignore"):
            noisiness = baseline.noisiness(*np.maximum(sizes, 1).T)
            below, above = (baseline.oddness(each, noisiness) for each in (lows, highs))
        is_text = sketches.holds_ids(baseline.dtype)
        is_comparable = [sketches.holds_ids(each.dtype) == is_text for each in group]
        scores: Array = np.where(is_comparable, np.maximum(below, above), np.nan)
        odd = np.flatnonzero(scores >= 1)
        self._odd_count += len(odd)
        for at in odd[: _MOST_ODD - len(self._odd)].tolist():
            sketch, extreme = group[at], (lows if below[at] > above[at] else highs)[at]
            place = {"step": sketch.step, "number": sketch.number, "label": sketch.label}
            explanation = explain_difference(extreme, baseline).state
            self._odd.append(place | {"score": float(scores[at]), "message": explanation})
        return scores


def _features(group: Sequence[Sketch]) -> tuple[Array, Array, Array]:
    """The means, the least and the most, with a row for each sketch."""
    rows = np.frombuffer(b"".join(each.features for each in group), "<f4").reshape(-1, FEATURES)
    is_several = np.array([each.calls > 1 for each in group])
    sizes = 1 + 3 * is_several
    starts = np.cumsum(sizes) - sizes
    means, lows, highs = (rows[starts + row * is_several].astype(float) for row in (0, 2, 3))
    return means, lows, highs


def _add_rows(grid: Grid, steps: Array, planes: dict[str, Array]) -> None:
    """Each plane has a row for each step, and in it a value for each of the grid's rows."""
    width = next(iter(planes.values())).shape[1]
    rows = np.tile(np.arange(width), len(steps))
    grid.add(rows, np.repeat(steps, width), **{name: p.ravel() for name, p in planes.items()})
