"""Finds the columns whose latest profiles differ from their baseline's.

Each column is asked the same questions in every profile: what share of it is missing, lies below a
value, or equals it. The values are the baseline's quantiles, the latest profiles' commonest values,
and two far outside. A share has changed only if all of this holds:
- chance cannot account for it, by Chernoff's bound on the likelihood ratio;
- it has moved by a least amount, and by more than it has ever varied;
- it has done so in each of the latest profiles, which one user's burst has not.
Shares are compared as angles, `arcsin(sqrt(share))`, which chance moves alike at any level.
"""

import math
from typing import NamedTuple

import numpy as np

from layerwatch_proto import limits, profiles
from layerwatch_proto.parts import Array

# The chance that a run of independent rows ever raises an alert, however long and wide it is.
FALSE_ALARM_RATE = 0.01
_CUTS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
_MODES = 2
# So many ranges beyond the baseline's, a value is far outside.
_FAR_RANGES = 3
_VALUES = len(_CUTS) + _MODES + 2
# Each value gives three questions, for below it, above it and equal to it. The last is for NaN.
BELOW, ABOVE, EQUAL, MISSING = range(4)
QUESTIONS = 3 * _VALUES + 1
# Above the median, and above the quantiles from 80% on.
ABOVE_MEDIAN = _VALUES + _CUTS.index(0.5)
IS_TAIL = np.isin(np.arange(QUESTIONS), _VALUES + np.arange(_CUTS.index(0.8), len(_CUTS)))
# No row of the baseline's kind says yes to these.
IS_GROSS = np.isin(np.arange(QUESTIONS), (_VALUES - 2, 2 * _VALUES - 1, QUESTIONS - 1))
# Thinning leaves a profile with the evidence of about this many rows.
_THINNED_ROWS = 96
# That share must have changed, or half of it where no row has been thinned out.
_LEAST_SHARE = 0.05
_GROUPS, _KNOWN_SHARE = 4, 0.8
# The range that chance gives the angles of this many profiles or more, without the two extremes.
_FEWEST_EARLIER, _CHANCE_RANGE = 8, 0.16
_IS_MIDDLE = np.isin(
    np.arange(QUESTIONS), [n + side * _VALUES for n in range(3, 10) for side in (0, 1)]
)
# Each of the latest profiles must show this much of their mean change, or lie within chance of it.
_STEADY_SHARE, _STEADY_ANGLE = 0.4, 0.17
# A leap must fit better than any wave of these many profiles, by this many times the noise.
# In a young stream, which has shown no rhythm yet, by twice that.
_PERIODS, _LEAP_GAIN = np.geomspace(16, 256, 17), 8.0
_COLUMNS_AT_ONCE = 256


class Shares(NamedTuple):
    """The answers of some profiles, by column, question and profile, and the values asked about."""

    answers: Array
    values: Array

    def question(self, column: int, number: int) -> tuple[int, float]:
        kind, at = divmod(number, _VALUES)
        return kind, float(self.values[column, at])


def ask(baseline: list[Array], latest: list[Array], asked: list[Array]) -> Shares:
    usual, now = profiles.pooled(baseline), profiles.pooled(latest)
    low, high = profiles.quantiles(usual, (0, 1)).T
    # A constant column has no range to be far from.
    reach = np.where(high > low, _FAR_RANGES * (high - low), np.inf)
    values = np.column_stack(
        [profiles.quantiles(usual, _CUTS), _modes(now), low - reach, high + reach]
    )
    points = np.stack(asked, axis=1)
    answers = np.empty((len(points), QUESTIONS, len(asked)), np.float32)
    for start in range(0, len(points), _COLUMNS_AT_ONCE):
        own = slice(start, start + _COLUMNS_AT_ONCE)
        answers[own] = answer(points[own], values[own])
    return Shares(answers, values)


def answer(points: Array, values: Array) -> Array:
    """`points` is by column, profile and point."""
    own, cuts = points[:, None], values[:, :, None, None]
    below, above, missing = _share(own < cuts), _share(own > cuts), _share(own != own)
    return np.concatenate([below, above, 1 - below - above - missing, missing], axis=1)


def share(points: Array, kind: int, value: float) -> float:
    """One column's answer to one question."""
    return float((points < value, points > value, points == value, points != points)[kind].mean())


def least_evidence(questions: int, test: int) -> float:
    """The tests of a run share its rate out, so that later ones need a little more.

    A stream has several tables, and each profile is tested in up to three ways.
    """
    return math.log(questions * limits.TABLES * 3 * test * (test + 1) / FALSE_ALARM_RATE)


def restlessness(before: Array, earlier: Array) -> Array:
    """How far each share ranges beyond chance, in the baseline or in all of the past.

    A column whose middle moves may reach new values at any time, so that counts for all of it.
    """
    groups = np.array_split(before, min(_GROUPS, before.shape[-1]), axis=-1)
    ranges = np.ptp([angle(each.mean(axis=-1)) for each in groups], axis=0)
    ranges -= math.sqrt(len(groups) / (_THINNED_ROWS * before.shape[-1]))
    if (count := earlier.shape[-1]) >= _FEWEST_EARLIER:
        ordered = np.sort(earlier, axis=-1)
        ranges = np.maximum(
            ranges, angle(ordered[..., count - 2]) - angle(ordered[..., 1]) - _CHANCE_RANGE
        )
    middle = ranges[:, _IS_MIDDLE].mean(axis=1, keepdims=True)
    found: Array = np.maximum(ranges, middle * ~IS_GROSS).clip(min=0)
    return found


def excess(before: Array, after: Array, least: Array, evidence: float, points: int) -> Array:
    """How far each share has moved, against the `least` that it must. 0 unless it has changed.

    The first two have the profiles in their last dimension.
    """
    is_thinned = points < profiles.ROWS
    rows, least_share = (_THINNED_ROWS, _LEAST_SHARE) if is_thinned else (points, _LEAST_SHARE / 2)
    now, mean = after.mean(axis=-1), before.mean(axis=-1)
    found = np.zeros(now.shape)
    at = np.nonzero(np.abs(angle(now) - angle(mean)) > least)
    if not len(at[0]):
        return found
    before, after, now, mean = before[at], after[at], now[at], mean[at]
    # A burst in the baseline moves its mean, and a rare value its median.
    middle = np.median(before, axis=-1)
    usual = np.where(np.abs(middle - now) < np.abs(mean - now), middle, mean)
    counts = (rows * before.shape[-1], rows * after.shape[-1])
    is_near = np.abs(angle(after.T) - angle(now)) < _STEADY_ANGLE
    is_steady = ((after.T - usual) / (now - usual) > np.where(is_near, 0, _STEADY_SHARE)).all(
        axis=0
    )
    is_clear = (_evidence(usual, now, *counts) > evidence) & (np.abs(now - usual) >= least_share)
    moved = np.abs(angle(now) - angle(usual)) / least[at]
    found[at] = np.where(is_steady & is_clear & (moved > 1), moved, 0)
    return found


def is_known(before: Array, after: Array, earlier: Array) -> Array:
    """Whether several earlier profiles have gone most of the same way."""
    usual, now = (angle(each.mean(axis=-1, keepdims=True)) for each in (before, after))
    found: Array = ((angle(earlier) - usual) / (now - usual) > _KNOWN_SHARE).sum(axis=-1) > 1
    return found


def onset(shares: Array, earliest: int) -> tuple[int, float]:
    """Where one question's answers leap, and how clearly that beats a wave. Clear from 1 on."""
    angles, places = angle(shares.astype(np.float64)), np.arange(len(shares))
    errors = {
        at: angles[:at].var() * at + angles[at:].var() * (len(angles) - at)
        for at in range(max(earliest, 2), len(angles) - 1)
    }
    first = min(errors, key=errors.__getitem__)
    # The profile in which it began holds both kinds of row.
    kept = places != _most_mixed(angles, first)
    sides = (angles[kept & (places < first)], angles[kept & (places >= first)])
    of_leap = sum(each.var() * len(each) for each in sides)
    phases = 2 * np.pi * places[kept] / _PERIODS[:, None]
    waves = np.stack([np.ones_like(phases), np.sin(phases), np.cos(phases)], axis=-1)
    of_wave = ((waves @ np.linalg.pinv(waves) @ angles[kept] - angles[kept]) ** 2).sum(axis=1).min()
    noise = max(of_leap / (len(angles) - 3), 1 / (4 * profiles.ROWS))
    gain = _LEAP_GAIN * (2 if len(angles) < _PERIODS[0] * 3 / 4 else 1)
    return first, float((of_wave - of_leap) / (gain * noise))


def angle(shares: Array) -> Array:
    found: Array = np.arcsin(np.sqrt(shares.clip(0, 1)))
    return found


def _most_mixed(angles: Array, first: int) -> int:
    middle = (angles[:first].mean() + angles[first:].mean()) / 2
    return min((first - 1, first), key=lambda at: abs(angles[at] - middle))


def _share(flags: Array) -> Array:
    """Adding eight flags at a time, as the bytes of a word, is much quicker than `mean`."""
    words = np.ascontiguousarray(flags).view(np.uint64)
    total = words[..., 0].copy()
    for at in range(1, words.shape[-1]):
        total += words[..., at]
    counts = (total * np.uint64(0x0101010101010101)) >> np.uint64(56)
    shares: Array = counts.astype(np.float32) / flags.shape[-1]
    return shares


def _modes(ordered: Array) -> Array:
    places = np.arange(ordered.shape[1])
    is_new = np.diff(ordered, prepend=np.nan) != 0
    lengths = places - np.maximum.accumulate(places * is_new, axis=1)
    lengths[:, :-1] *= is_new[:, 1:]
    return np.take_along_axis(ordered, np.argsort(-lengths, axis=1)[:, :_MODES], axis=1)


def _evidence(first: Array, second: Array, first_rows: int, second_rows: int) -> Array:
    """The logarithm of the likelihood ratio of two shares against one."""
    both = (first * first_rows + second * second_rows) / (first_rows + second_rows)
    found: Array = first_rows * _divergence(first, both) + second_rows * _divergence(second, both)
    return found


def _divergence(own: Array, other: Array) -> Array:
    p, q = (each.astype(np.float64).clip(1e-12, 1 - 1e-12) for each in (own, other))
    found: Array = p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))
    return found
