"""The public fields of merged parts, as JSON can hold them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.parts import COUNTS, Array, Parts, finite_count, l2, sample_std
from layerwatch_server._store.rows import SeriesName


def public_fields(parts: Parts, series: Sequence[SeriesName]) -> list[dict[str, Any]]:
    rows = parts.rows
    has_values = finite_count(rows) > 0
    norms = l2(rows)
    with np.errstate(all="ignore"):
        ratios = norms / rows["weight_l2"]
    moments = {name: rows[name] for name in ("mean", "min", "max", "abs_mean")}
    moments |= {"std": sample_std(rows), "l2": norms, "ratio": ratios}
    columns = {name: rows[name].tolist() for name in ("step", "time", *COUNTS)}
    columns |= {name: _or_null(values, has_values) for name, values in moments.items()}
    columns["histogram"] = _histograms(parts)
    return [
        dict(zip(columns, values, strict=True)) | series[number]._asdict()
        for number, *values in zip(rows["series"].tolist(), *columns.values(), strict=True)
    ]


def _or_null(values: Array, is_defined: Array) -> list[float | None]:
    nullable = values.astype(object)
    nullable[~(is_defined & np.isfinite(values))] = None
    listed: list[float | None] = nullable.tolist()
    return listed


def _histograms(parts: Parts) -> list[dict[str, list[float]] | None]:
    found: list[dict[str, list[float]] | None] = [None] * len(parts)
    if not len(parts.buckets):
        return found
    lower, upper = histogram.bucket_edges(parts.buckets["key"])
    columns = {"lower": lower, "upper": upper, "counts": histogram.estimated_counts(parts)}
    offsets = parts.bucket_offsets()
    for row in np.flatnonzero(parts.rows["buckets"]).tolist():
        own = slice(offsets[row], offsets[row + 1])
        found[row] = {name: values[own].tolist() for name, values in columns.items()}
    return found
