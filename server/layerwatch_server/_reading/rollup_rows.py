"""The rows of rollups: records that are merged over the ranks, and buckets of steps."""

from collections.abc import Sequence
from typing import get_args

import numpy as np
import pyarrow as pa

from layerwatch_proto.fields import FieldName, measure
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import PART, Array, Parts, is_nonfinite, joined
from layerwatch_server._reading.ranks import MergedRecords
from layerwatch_server._reading.values import Values
from layerwatch_server._store import arrow
from layerwatch_server._store.records import ORIGIN, StoredParts

_OF_ORIGINS = [name for name in ORIGIN.names or () if name != "stream"]
_MERGED = [*(x for x in arrow.WITHOUT_HISTOGRAMS if x not in _OF_ORIGINS), "complete", "peak"]
# The `peak` of a variant, which is no record itself.
_VARIANT = -1
# How a bucket's columns are combined. Its `step` is its first.
_OF_BUCKETS: dict[str, np.ufunc] = {
    "series": np.minimum,
    "step": np.minimum,
    "last_step": np.maximum,
    "nonfinite": np.logical_or,
    "incomplete": np.logical_or,
    "peak": np.maximum,
}
_ENDS: dict[str, np.ufunc] = {"low": np.fmin, "high": np.fmax}


def merged_columns(with_histograms: bool) -> list[str]:
    return [*_MERGED, *["histogram"] * with_histograms]


def of_merged(records: MergedRecords) -> pa.Table:
    count = len(records.variants)
    parts = Parts.concatenate([records.parts, Parts(records.variants)])
    origins = np.zeros(len(parts), ORIGIN)
    origins["stream"][: len(records.parts)] = records.streams
    rows = arrow.to_table(StoredParts(parts, origins)).drop_columns(_OF_ORIGINS)
    rows = rows.append_column("complete", pa.array(_padded(records.complete, count, True)))
    return rows.append_column("peak", pa.array(_peaks(records)))


def to_merged(rows: pa.Table) -> MergedRecords:
    stored = arrow.from_table(rows.drop_columns(["complete", "peak"]))
    complete, peaks = rows["complete"].to_numpy(), rows["peak"].to_numpy()
    own = np.flatnonzero(peaks != _VARIANT)
    parts = stored.parts if len(own) == len(rows) else stored.parts.take(own)
    variants = stored.parts.rows.compress(peaks == _VARIANT)
    return MergedRecords(parts, stored.origins["stream"][own], complete[own], peaks[own], variants)


def with_variants(records: MergedRecords) -> tuple[Array, Array, Array]:
    """All rows in no order, whether each lacks a shard, and its peak."""
    rows, count = records.parts.rows, len(records.variants)
    rows = joined([rows, records.variants], PART) if count else rows
    return rows, _padded(~records.complete, count, False), _peaks(records)


def buckets_of(records: MergedRecords, level: int) -> pa.Table:
    """A bucket may come in several rows, which `coarser` combines."""
    rows, incomplete, peaks = with_variants(records)
    own = {name: np.ascontiguousarray(rows[name]) for name in PART.names or ()}
    starts = run_starts(own["series"], own["step"] >> level)
    facts = (own["series"], own["step"], own["step"], is_nonfinite(own), incomplete, peaks)  # type: ignore[arg-type]
    columns = {
        name: combine.reduceat(values, starts)
        for (name, combine), values in zip(_OF_BUCKETS.items(), facts, strict=True)
    }
    for field in get_args(FieldName):
        values = measure(own, field)  # type: ignore[arg-type]
        columns |= {f"{field}_{end}": x.reduceat(values, starts) for end, x in _ENDS.items()}
    return pa.table(columns)


def coarser(pieces: Sequence[pa.Table], level: int) -> pa.Table:
    rows = pa.concat_tables(pieces)
    order = arrow.order(rows, "series", "step")
    starts = run_starts(rows["series"].to_numpy()[order], rows["step"].to_numpy()[order] >> level)
    combining = {
        name: _OF_BUCKETS.get(name) or _ENDS[name.rpartition("_")[2]] for name in rows.column_names
    }
    return pa.table(
        {n: x.reduceat(rows[n].to_numpy()[order], starts) for n, x in combining.items()}
    )


def bucket_columns(field: str) -> list[str]:
    return [*_OF_BUCKETS, *(f"{field}_{end}" for end in _ENDS)]


def ends_of(buckets: pa.Table, field: str, has_ranks: bool) -> Values:
    """Two values for each: its least at its first step, and its greatest at its last."""

    def pairs(first: str, second: str = "") -> Array:
        both = [buckets[name].to_numpy() for name in (first, second or first)]
        return np.stack(both, axis=1).ravel()

    values = pairs("series"), pairs("step", "last_step"), pairs(f"{field}_low", f"{field}_high")
    peaks = pairs("peak") if has_ranks else None
    return Values(*values, pairs("nonfinite"), pairs("incomplete"), peaks)


def _peaks(records: MergedRecords) -> Array:
    peaks = np.zeros(len(records.parts), np.int64) if records.peaks is None else records.peaks
    return _padded(peaks, len(records.variants), _VARIANT)


def _padded(values: Array, count: int, filling: int) -> Array:
    return np.concatenate([values, np.full(count, filling, values.dtype)])


_NO_RECORDS = MergedRecords(Parts(), np.zeros(0, np.int32), np.zeros(0, bool))
NO_MERGED, NO_BUCKETS = of_merged(_NO_RECORDS), buckets_of(_NO_RECORDS, 0)
