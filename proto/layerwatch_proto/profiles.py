"""Profiles: the distribution of each column of a table, as evenly spaced quantiles.

Those quantiles, its points, need no common scale or bins, so profiles of any process merge. Each
stands for as many rows. Values that are not finite are NaN, and sort last.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layerwatch_proto import limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Profile
from layerwatch_proto.parts import Array

ROWS, POINTS = 128, 32
LARGEST = 1e30
_FIXED = 2


class Distribution(NamedTuple):
    """The contents of a profile, with a row for each column."""

    means: Array
    missing: Array
    points: Array

    @staticmethod
    def of(profile: Profile) -> "Distribution":
        values = np.frombuffer(profile.values, "<f4").reshape(profile.width, -1)
        return Distribution(values[:, 0], values[:, 1], values[:, _FIXED:])

    def packed(self) -> bytes:
        return np.column_stack(self).astype("<f4").tobytes()


def thinned(ordered: Array, count: int, offset: float = 0.5) -> Array:
    """That many points of each sorted row. An `offset` that varies leaves the tails unbiased."""
    places = (np.arange(count) + offset) * ordered.shape[-1] / count
    return ordered[..., places.astype(np.int64)]


def pooled(points: Sequence[Array]) -> Array:
    return np.sort(np.concatenate(points, axis=-1), axis=-1)


def quantiles(ordered: Array, shares: Sequence[float] | Array) -> Array:
    """Of each sorted row's finite values. NaN if it has none."""
    counts = np.isfinite(ordered).sum(axis=-1, keepdims=True)
    places = np.minimum(np.multiply(shares, counts), counts - 1).astype(np.int64)
    return np.take_along_axis(ordered, places, axis=-1)


def distance(first: Array, second: Array) -> float:
    """Kolmogorov and Smirnov's, of two sorted rows: 0 if they are alike, and 1 if far apart."""
    both = np.concatenate([first, second])
    below = [each.searchsorted(both, "right") / len(each) for each in (first, second)]
    return float(np.abs(below[0] - below[1]).max())


def check(profile: Profile) -> None:
    count, rest = divmod(len(profile.values), 4 * profile.width)
    if rest or count - _FIXED not in (POINTS, limits.POINTS):
        cause = f"must hold {_FIXED + POINTS} or {_FIXED + limits.POINTS} floats for each column"
        raise ProtocolError("malformed", f"a profile's `values` {cause}")
    if (np.abs(np.frombuffer(profile.values, "<f4")) > 2 * LARGEST).any():
        raise ProtocolError("malformed", "a profile's `values` is not within 1e30")
    if profile.names is not None and len(profile.names) != profile.width:
        raise ProtocolError("malformed", "a profile's `names` must have one for each column")
