"""Downsampling that keeps real points: each bucket's highest and lowest, so spikes survive.

Buckets are powers of two of steps wide, and begin at multiples of that. So they need no range in
advance, they merge exactly, and a live plot's old points stay where they are.
"""

from bisect import bisect_left

import numpy as np

from layerwatch_proto.merge import group_numbers, run_starts
from layerwatch_proto.parts import Array

_WIDEST_SHIFT = 54


def shift_for(steps: Array, buckets: int, least: int = 0) -> int:
    """The exponent of the narrowest width at which these sorted steps fill so many buckets."""

    def fits(shift: int) -> bool:
        return len(run_starts(steps >> shift)) <= buckets

    return least if fits(least) else bisect_left(range(_WIDEST_SHIFT), True, least, key=fits)


def firsts(starts: Array, is_candidate: Array) -> Array:
    """The position of each bucket's first candidate, if it has one."""
    positions = np.flatnonzero(is_candidate)
    found: Array = positions[run_starts(group_numbers(starts, len(is_candidate))[positions])]
    return found


def extreme(starts: Array, values: Array, choose: np.ufunc) -> Array:
    """Where `np.fmax` or `np.fmin` finds each bucket's value."""
    best = np.repeat(choose.reduceat(values, starts), np.diff(starts, append=len(values)))
    return firsts(starts, values == best)


def peaks(starts: Array, values: Array) -> Array:
    return np.concatenate([extreme(starts, values, choose) for choose in (np.fmax, np.fmin)])
