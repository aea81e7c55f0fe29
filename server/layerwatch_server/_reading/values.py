"""One field of many records, which is all that a plot or a ranking needs."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from layerwatch_proto.fields import measure
from layerwatch_proto.merge import merge, run_starts
from layerwatch_proto.parts import COUNTS, Array, is_nonfinite
from layerwatch_server._store import arrow

_ALWAYS = ("series", "step", "stream", *COUNTS)
_NEEDED = {
    "mean": ("mean",),
    "std": ("mean", "spread"),
    "l2": ("mean", "spread"),
    "rms": ("mean", "spread"),
    "ratio": ("mean", "spread", "weight_l2"),
    "min": ("min",),
    "max": ("max",),
    "abs_mean": ("abs_mean",),
}


class Values(NamedTuple):
    """One field of many records, as columns that are sorted by series and step."""

    series: Array
    step: Array
    # NaN where the field is not defined.
    value: Array
    nonfinite: Array
    # Where a rank's shard is missing.
    incomplete: Array
    # As in `MergedRecords`, for a matrix of several ranks.
    peak: Array | None = None

    def take(self, index: Array) -> "Values":
        return Values._make(None if column is None else column[index] for column in self)


def columns_for(field: str, may_lack_shards: bool) -> list[str]:
    return [*_ALWAYS, *_NEEDED.get(field, ()), *["shards"] * may_lack_shards]


def of_rows(rows: Any, field: str, incomplete: Array | None = None) -> Values:
    """`rows` gives an array for each name."""
    incomplete = np.zeros(len(rows["step"]), bool) if incomplete is None else incomplete
    facts = (measure(rows, field), is_nonfinite(rows), incomplete)
    return Values(rows["series"], rows["step"], *facts)


def of_one_rank(table: pa.Table, field: str) -> Values:
    """Only the few records that came in several parts are merged."""
    columns = {name: table[name].to_numpy() for name in table.column_names}
    parts = of_rows(columns, field, columns["shards"] > 1 if "shards" in columns else None)
    starts = run_starts(parts.series, parts.step)
    if len(starts) == len(table):
        return parts
    sizes = np.diff(starts, append=len(table))
    split = arrow.from_table(table.filter(np.repeat(sizes > 1, sizes))).parts
    rows = split.rows
    if field not in ("min", "max"):
        # Merging scales by the largest magnitude, for which these stand in.
        rows["max"] = np.maximum.reduce([np.abs(rows["mean"]), rows["spread"], rows["abs_mean"]])
    merged = of_rows(merge(split, run_starts(rows["series"], rows["step"])).rows, field)
    found = parts.take(starts)
    found.value[sizes > 1], found.nonfinite[sizes > 1] = merged.value, merged.nonfinite
    return found
