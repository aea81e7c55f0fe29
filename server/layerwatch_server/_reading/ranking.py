"""Which series have the highest or the lowest values of a field."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from layerwatch_proto.merge import run_starts
from layerwatch_server._reading import extremes
from layerwatch_server._reading.grid import SUM_SCALE
from layerwatch_server._reading.values import Values
from layerwatch_server._store.rows import SeriesName

Aggregate = Literal["max", "min", "mean", "last"]


def ranked(
    stretches: Iterable[Values],
    names: Sequence[SeriesName],
    how: Aggregate,
    is_descending: bool,
) -> list[dict[str, Any]]:
    """Series in which the field is never defined are left out."""
    size = len(names)
    best, steps = np.full(size, np.nan), np.zeros(size, np.int64)
    sums, counts, nonfinite, incomplete = np.zeros((4, size))
    for stretch in stretches:
        nonfinite += np.bincount(stretch.series, stretch.nonfinite, size)
        incomplete += np.bincount(stretch.series, stretch.incomplete, size)
        series, step, values = (each[~np.isnan(stretch.value)] for each in stretch[:3])
        if not len(values):
            continue
        sums += np.bincount(series, values * SUM_SCALE, size)
        counts += np.bincount(series, minlength=size)
        starts = run_starts(series)
        if how in ("max", "min"):
            choose = np.fmax if how == "max" else np.fmin
            chosen = extremes.extreme(starts, values, choose)
            known = best[series[chosen]]
            chosen = chosen[choose(known, values[chosen]) != known]
        else:
            chosen = np.append(starts[1:], len(values)) - 1
        best[series[chosen]], steps[series[chosen]] = values[chosen], step[chosen]
    found = np.flatnonzero(counts)
    if how == "mean":
        best[found] = sums[found] / counts[found] / SUM_SCALE
    found = found[np.argsort(-best[found] if is_descending else best[found], kind="stable")]
    return [
        names[each]._asdict()
        | {"value": float(best[each]), "step": None if how == "mean" else int(steps[each])}
        | {"records": int(counts[each]), "nonfinite": int(nonfinite[each])}
        | {"incomplete": int(incomplete[each])}
        for each in found.tolist()
    ]
