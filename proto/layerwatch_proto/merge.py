"""The arithmetic that turns several parts of a record into one."""

import numpy as np

from layerwatch_proto import histogram
from layerwatch_proto.parts import COUNTS, LARGEST_FLOAT, Array, Parts, finite_count


def run_starts(*keys: Array) -> Array:
    """Where each run of equal keys begins, in arrays that are sorted by those keys."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(changed)


def group_numbers(starts: Array, length: int) -> Array:
    return np.repeat(np.arange(len(starts)), np.diff(starts, append=length))


def merge(parts: Parts, starts: Array) -> Parts:
    """One part for each stretch that begins at one of `starts`, named as its first part is."""
    if len(starts) == len(parts):
        return parts
    rows = parts.rows
    groups = group_numbers(starts, len(rows))
    merged = rows.take(starts)
    merged["time"] = np.minimum.reduceat(rows["time"], starts)
    for name in COUNTS:
        merged[name] = np.add.reduceat(rows[name], starts)
    with np.errstate(over="ignore", under="ignore"):
        _merge_moments(rows, starts, groups, merged)
        weight_l2 = np.hypot.reduceat(rows["weight_l2"], starts)
    merged["weight_l2"] = np.minimum(weight_l2, LARGEST_FLOAT)
    if not len(parts.buckets):
        return Parts(merged)
    merged["buckets"], buckets = histogram.merged(parts, groups, len(starts))
    return Parts(merged, buckets)


def merge_by(parts: Parts, *keys: Array) -> Parts:
    """One part for each combination of the keys, in the order in which they first appear."""
    if len(parts) < 2:
        return parts
    order = np.lexsort(keys[::-1])
    starts = run_starts(*(key[order] for key in keys))
    if len(starts) == len(parts):
        return parts
    return merge(parts.take(order), starts).take(np.argsort(order[starts]))


def _merge_moments(rows: Array, starts: Array, groups: Array, merged: Array) -> None:
    count, total = finite_count(rows), finite_count(merged)
    share = count / np.maximum(total, 1)[groups]

    def largest(values: Array) -> Array:
        found = np.maximum.reduceat(np.where(count > 0, values, -np.inf), starts)
        return np.where(total > 0, found, 0.0)

    def average(values: Array) -> Array:
        sums: Array = np.add.reduceat(share * values, starts)
        return sums

    merged["max"] = largest(rows["max"])
    merged["min"] = 0.0 - largest(-rows["min"])
    # Scaling by a power of two is exact, and keeps squares in range at any magnitude.
    _, exponent = np.frexp(np.maximum(merged["max"], -merged["min"]))

    def scaled(name: str) -> Array:
        values: Array = np.ldexp(np.where(count > 0, rows[name], 0.0), -exponent[groups])
        return values

    def unscaled(values: Array) -> Array:
        restored: Array = np.ldexp(values, exponent).clip(-LARGEST_FLOAT, LARGEST_FLOAT)
        return restored

    # Means are taken relative to one of them, so that a large common offset cancels exactly.
    means = scaled("mean")
    pivot = largest(means)
    offsets = means - pivot[groups]
    shift = average(offsets)
    variance = average(scaled("spread") ** 2 + (offsets - shift[groups]) ** 2)
    merged["mean"] = unscaled(pivot + shift)
    merged["spread"] = unscaled(np.sqrt(variance))
    merged["abs_mean"] = unscaled(average(scaled("abs_mean")))
