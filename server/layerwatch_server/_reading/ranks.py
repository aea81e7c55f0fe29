"""Merges the parts of each record: all of a rank's, then one replica of each shard."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from layerwatch_proto.merge import group_numbers, merge, run_starts
from layerwatch_proto.parts import Array, Parts
from layerwatch_server._store.records import StoredParts

# Replicas merged from different parts differ by rounding alone.
_REPLICA_TOLERANCE = 1e-9
# A number for each row. Of several replicas, that with the lowest stands for all.
Preference = Callable[[Array], Array]


@dataclass(frozen=True)
class MergedRecords:
    """Whole records, each merged from all of its parts and shards."""

    parts: Parts
    # One of the streams behind each record, and whether none of its shards is missing.
    streams: Array
    complete: Array

    def take(self, index: Array) -> "MergedRecords":
        return MergedRecords(self.parts.take(index), self.streams[index], self.complete[index])


def merge_ranks(
    stored: StoredParts, rank_of: Mapping[int, int], preference: Preference | None = None
) -> MergedRecords:
    """`stored` is sorted by series, step and stream, and so is the result."""
    rows, origins = stored.parts.rows, stored.origins
    if len(run_starts(rows["step"], rows["series"])) == len(rows):
        return MergedRecords(stored.parts, origins["stream"], origins["shards"] <= 1)
    starts = run_starts(rows["step"], rows["series"], origins["stream"])
    by_rank = StoredParts(merge(stored.parts, starts), origins[starts])
    distinct = _without_replicas(by_rank, rank_of, preference)
    rows, origins = distinct.parts.rows, distinct.origins
    starts = run_starts(rows["step"], rows["series"])
    shard_starts = run_starts(rows["step"], rows["series"], origins["shard"])
    present = np.bincount(group_numbers(starts, len(rows))[shard_starts])
    complete = present >= np.maximum.reduceat(origins["shards"], starts)
    return MergedRecords(merge(distinct.parts, starts), origins["stream"][starts], complete)


def _without_replicas(
    stored: StoredParts, rank_of: Mapping[int, int], preference: Preference | None
) -> StoredParts:
    """Sorted by series, step and shard. Of equally preferred replicas, the lowest rank's stays."""
    streams, position = np.unique(stored.origins["stream"], return_inverse=True)
    if len(streams) == 1:
        return stored
    ranks = np.array([rank_of[stream] for stream in streams.tolist()])[position]
    rows, origins = stored.parts.rows, stored.origins
    # Where ranks may hold slices, this order puts equal ones, the replicas, side by side.
    likeness = [np.where(origins["may_be_split"], rows[name], 0) for name in ("mean", "max", "min")]
    liking = [] if preference is None else [preference(rows)]
    stored = stored.take(
        np.lexsort((ranks, *liking, *likeness, origins["shard"], rows["step"], rows["series"]))
    )
    rows, origins = stored.parts.rows, stored.origins
    is_kept = np.zeros(len(rows), bool)
    is_kept[run_starts(rows["step"], rows["series"], origins["shard"])] = True
    is_kept[1:] |= origins["may_be_split"][1:] & _differ(rows[1:], rows[:-1])
    return stored.take(np.flatnonzero(is_kept))


def _differ(first: Array, second: Array) -> Array:
    differ: Array = np.zeros(len(first), bool)
    for name in ("numel", "zeros", "nans", "infs", "min", "max"):
        differ |= first[name] != second[name]
    for name in ("mean", "spread", "abs_mean"):
        scale = _REPLICA_TOLERANCE * first["abs_mean"]
        differ |= np.abs(first[name] / 2 - second[name] / 2) > scale
    return differ
