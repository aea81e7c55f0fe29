"""Merges the parts of each record: all of a rank's, then one replica of each shard."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np

from layerwatch_proto import limits
from layerwatch_proto.fields import FieldName, measure
from layerwatch_proto.merge import group_numbers, merge, run_starts
from layerwatch_proto.parts import COUNTS, MOMENTS, PART, Array, Parts, is_nonfinite, joined
from layerwatch_server._reading import extremes
from layerwatch_server._store.records import StoredParts

# Replicas merged from different parts differ by rounding alone.
_REPLICA_TOLERANCE = 1e-9
_RANK_BITS = (limits.RANKS - 1).bit_length()
_LAST_RANK = (1 << _RANK_BITS) - 1


@dataclass(frozen=True)
class MergedRecords:
    """Whole records, each merged from all of its parts and shards."""

    parts: Parts
    # One of the streams behind each record, and whether none of its shards is missing.
    streams: Array
    complete: Array
    # On request: the size of each record's largest element with its rank, as one number that
    # `rank_of_peak` reads. Where replicas differ, also the records that the extreme ones give.
    peaks: Array | None = None
    variants: Array = field(default_factory=lambda: np.zeros(0, PART))

    def take(self, index: Array) -> "MergedRecords":
        return MergedRecords(self.parts.take(index), self.streams[index], self.complete[index])


def merge_ranks(
    stored: StoredParts, rank_of: Mapping[int, int], with_extremes: bool = False
) -> MergedRecords:
    """`stored` is sorted by series, step and stream, and so is the result."""
    rows, origins = stored.parts.rows, stored.origins
    starts = run_starts(rows["step"], rows["series"])
    if len(starts) == len(rows) and not with_extremes:
        return MergedRecords(stored.parts, origins["stream"], origins["shards"] <= 1)
    records, own = group_numbers(starts, len(rows)), origins["stream"].copy()
    if len(by_rank := run_starts(records, own)) < len(rows):
        stored = StoredParts(merge(stored.parts, by_rank), origins[by_rank])
        records, own = records[by_rank], own[by_rank]
    numbers, ranks = np.array(sorted(rank_of.items())).T
    ranks = np.minimum(ranks[numbers.searchsorted(own)], _LAST_RANK)
    peaks = _peaks(stored.parts.rows, ranks, run_starts(records)) if with_extremes else None
    stored = stored.take(_by_shard(stored, records, ranks))
    rows, origins = stored.parts.rows, stored.origins
    is_first = np.zeros(len(rows), bool)
    is_first[shard_starts := run_starts(records, origins["shard"])] = True
    if origins["may_be_split"].any():
        is_first[1:] |= origins["may_be_split"][1:] & _differ(rows[1:], rows[:-1])
    firsts = np.flatnonzero(is_first)
    distinct = stored if len(firsts) == len(rows) else stored.take(firsts)
    starts = run_starts(records[firsts])
    present = np.bincount(records[shard_starts])
    complete = present >= np.maximum.reduceat(distinct.origins["shards"], starts)
    variants = _variants(rows, records, is_first) if with_extremes else rows[:0]
    streams = distinct.origins["stream"][starts]
    return MergedRecords(merge(distinct.parts, starts), streams, complete, peaks, variants)


def rank_of_peak(peaks: Array) -> Array:
    ranks: Array = _LAST_RANK - (peaks.astype(np.int64) & _LAST_RANK)
    return ranks


def _peaks(rows: Array, ranks: Array, starts: Array) -> Array:
    """A float32's bits rise with its size. With a rank's below them, they still fit a float64."""
    sizes = np.maximum(rows["max"], -rows["min"]).clip(0, np.finfo(np.float32).max)
    bits = abs(np.where(is_nonfinite(rows), np.inf, sizes)).astype(np.float32).view(np.int32)
    peaks: Array = np.maximum.reduceat(bits.astype(int) << _RANK_BITS | _LAST_RANK - ranks, starts)
    return peaks


def _by_shard(stored: StoredParts, records: Array, ranks: Array) -> Array:
    """The order in which each record's replicas of a shard lie side by side, by their ranks."""
    rows, origins = stored.parts.rows, stored.origins
    shards = origins["shard"].astype(np.int64)
    places = shards << _RANK_BITS | ranks
    bits = int(places.max()).bit_length()
    if not origins["may_be_split"].any() and bits + len(rows).bit_length() < 63:
        return np.argsort(records << bits | places, kind="stable")
    # Where ranks may hold slices, only equal ones are replicas.
    likeness = [np.where(origins["may_be_split"], rows[name], 0) for name in ("mean", "max", "min")]
    order: Array = np.lexsort((ranks, *likeness, shards, records))
    return order


def _variants(rows: Array, records: Array, is_first: Array) -> Array:
    """Each set of replicas begins where `is_first` is true."""
    if is_first.all():
        return rows[:0]
    has_drifted = np.zeros(len(rows) - 1, bool)
    for name in (*COUNTS, *MOMENTS, "weight_l2"):
        has_drifted |= rows[name][1:] != rows[name][:-1]
    own = np.flatnonzero(np.isin(records, records[1:][has_drifted & ~is_first[1:]]))
    if not len(own):
        return rows[:0]
    rows, sets = rows.take(own), np.flatnonzero(is_first[own])
    starts = run_starts(records[own][sets])
    found = [merge(Parts(rows.take(each)), starts).rows for each in _extremes(rows, sets)]
    variants = joined(found, PART)
    variants["time"] = variants["buckets"] = 0
    return np.unique(variants)


def _extremes(rows: Array, sets: Array) -> Iterator[Array]:
    """For each field and direction, the position of each set's farthest replica."""
    yield extremes.extreme(sets, 1.0 * is_nonfinite(rows), np.fmax)
    for name in get_args(FieldName):
        values = measure(rows, name)
        for signed in (values, -values):
            yield extremes.extreme(sets, np.where(np.isnan(signed), -np.inf, signed), np.fmax)


def _differ(first: Array, second: Array) -> Array:
    differ: Array = np.zeros(len(first), bool)
    for name in (*COUNTS, "min", "max"):
        differ |= first[name] != second[name]
    for name in ("mean", "spread", "abs_mean"):
        scale = _REPLICA_TOLERANCE * first["abs_mean"]
        differ |= np.abs(first[name] / 2 - second[name] / 2) > scale
    return differ
