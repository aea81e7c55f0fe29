"""The public fields of merged parts, as the API and the client's own readers show them."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.parts import COUNTS, Array, Parts, finite_count, l2, rms, sample_std

NAMES = ("phase", "layer", "kind", "tensor")
MEASURES = ("mean", "std", "min", "max", "abs_mean", "l2", "ratio")
FieldName = Literal[
    "mean", "std", "min", "max", "abs_mean", "l2", "rms", "ratio",
    "numel", "zeros", "nans", "infs", "zero_share",
]  # fmt: skip
names_of = attrgetter(*NAMES)
_DERIVED: dict[str, Callable[[Array], Array]] = {
    "std": sample_std,
    "l2": l2,
    "rms": rms,
    "ratio": lambda rows: l2(rows) / rows["weight_l2"],
}


def measure(rows: Array, name: str) -> Array:
    """One of MEASURES or COUNTS, `rms` or `zero_share`. NaN where it is not defined."""
    if name in COUNTS:
        counts: Array = rows[name].astype(np.float64)
        return counts
    with np.errstate(all="ignore"):
        if name == "zero_share":
            shares: Array = rows["zeros"] / rows["numel"]
            return shares
        values = _DERIVED[name](rows) if name in _DERIVED else rows[name]
    return np.where((finite_count(rows) > 0) & np.isfinite(values), values, np.nan)


def measures(rows: Array) -> dict[str, Array]:
    return {name: measure(rows, name) for name in MEASURES}


def public_fields(parts: Parts, series: Sequence[object]) -> list[dict[str, Any]]:
    """As JSON can hold them. Each of `series` has the attributes in NAMES."""
    rows = parts.rows
    columns = {name: rows[name].tolist() for name in ("step", "time", *COUNTS)}
    columns |= {name: _or_null(values) for name, values in measures(rows).items()}
    columns["histogram"] = _histograms(parts)
    keys = (*NAMES, *columns)
    return [
        dict(zip(keys, (*names_of(series[number]), *values), strict=True))
        for number, *values in zip(rows["series"].tolist(), *columns.values(), strict=True)
    ]


def _or_null(values: Array) -> list[float | None]:
    nullable = values.astype(object)
    nullable[np.isnan(values)] = None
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
