"""Fixed log-spaced buckets: a value's sign, its exponent and two bits of its mantissa.

A part's bucket weights are relative. Scaled to sum to its finite count, they estimate how many
of its elements lie in each bucket.
"""

import numpy as np

from layerwatch_proto.parts import BUCKET, LARGEST_FLOAT, Array, Parts, finite_count

_SHIFT = 52 - 2
LARGEST_KEY = 0x7FF << 2
_KEYS = 2 * LARGEST_KEY + 1
_LARGEST_WEIGHT = np.iinfo(np.uint16).max


def bucket_keys(values: Array) -> Array:
    """The bucket of each finite float64. Keys sort as their values do, and only zero has key 0."""
    # The top 16 bits hold all that is needed, and narrow arrays are quick.
    top = (values.view(np.int64) >> 48).astype(np.int16)
    sign = (values > 0).view(np.int8) - (values < 0).view(np.int8)
    keys: Array = (((top & 0x7FFF) >> (_SHIFT - 48)) + 1) * sign
    return keys


def bucket_edges(keys: Array) -> tuple[Array, Array]:
    """The lower and upper edge of each bucket. The edge nearer zero belongs to the bucket."""
    magnitude = np.abs(keys.astype(np.int64))
    inner = (np.maximum(magnitude - 1, 0) << _SHIFT).view(np.float64)
    outer = np.minimum((magnitude << _SHIFT).view(np.float64), LARGEST_FLOAT)
    return np.where(keys < 0, -outer, inner), np.where(keys < 0, -inner, outer)


def from_samples(values: Array, owners: Array, part_count: int) -> tuple[Array, Array]:
    """Each part's number of buckets, and the buckets, given each sampled value's part."""
    finite = np.isfinite(values)
    if not finite.all():
        values, owners = values[finite], owners[finite]
    cells = _cells(owners, bucket_keys(values))
    # Narrow integers sort twice as fast.
    cells = cells.astype(np.int32) if part_count * _KEYS < 2**31 else cells
    cells, counts = np.unique(cells, return_counts=True)
    return _buckets(cells, counts, part_count)


def estimated_counts(parts: Parts) -> Array:
    """For each bucket, about how many of its part's elements lie in it."""
    owners = np.repeat(np.arange(len(parts)), parts.rows["buckets"])
    weights = parts.buckets["weight"].astype(np.float64)
    totals = np.bincount(owners, weights, len(parts))
    counts: Array = weights * finite_count(parts.rows)[owners] / totals[owners]
    return counts


def merged(parts: Parts, groups: Array, group_count: int) -> tuple[Array, Array]:
    """Each group's number of buckets, and the buckets, given each part's group."""
    owners = np.repeat(groups, parts.rows["buckets"])
    cells, position = _distinct_cells(owners, parts.buckets["key"], group_count)
    counts = np.bincount(position, estimated_counts(parts))
    cell_groups = cells // _KEYS
    largest = np.ones(group_count)
    np.maximum.at(largest, cell_groups, counts)
    # A small tensor's counts stay exact. A large one's use the whole range of a weight.
    weights = counts * np.minimum(1, _LARGEST_WEIGHT / largest)[cell_groups]
    return _buckets(cells, np.maximum(np.rint(weights), 1), group_count)


def _distinct_cells(owners: Array, keys: Array, owner_count: int) -> tuple[Array, Array]:
    """In rising order, with each bucket's place among them. Many ranks' are not worth sorting."""
    least = int(keys.min())
    width = int(keys.max()) - least + 1
    if owner_count * width > 4 * len(keys):
        return np.unique(_cells(owners, keys), return_inverse=True)
    places = owners * width + (keys - least)
    is_there = np.zeros(owner_count * width, bool)
    is_there[places] = True
    own_owners, own_keys = np.divmod(np.flatnonzero(is_there), width)
    return _cells(own_owners, own_keys + least), (np.cumsum(is_there) - 1)[places]


def _cells(owners: Array, keys: Array) -> Array:
    cells: Array = owners.astype(np.int64) * _KEYS + keys + LARGEST_KEY
    return cells


def _buckets(cells: Array, weights: Array, owner_count: int) -> tuple[Array, Array]:
    buckets = np.empty(len(cells), BUCKET)
    buckets["key"] = cells % _KEYS - LARGEST_KEY
    buckets["weight"] = weights
    return np.bincount(cells // _KEYS, minlength=owner_count), buckets
