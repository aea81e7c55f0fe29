"""How far hidden features lie from the usual ones. It learns from the stream, with no labels.

Features are normalised (arXiv 2505.18032), and each predicted class has a mean, with one covariance
for all. A score adds up two distances: Mahalanobis's to the nearest class, which shows what is far
from everything, and that relative to the whole (arXiv 2106.09022), which shows what lies between.
"""

from collections import deque
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from layerwatch_proto.parts import Array

_MOST_WIDTH = 512
# Rows are learnt in blocks of this many. The first are taken on trust, and the last ends learning.
_BLOCK, _TRUSTED_ROWS, _MOST_ROWS = 128, 768, 20_000
FIRST_ROWS, STEADY_ROWS = 2 * _BLOCK, 4 * _BLOCK
# The latest rows are kept out of the fit, and show how far a usual row lies.
_HELD_SHARE, _MOST_HELD = 0.25, 1024
_REFIT_GROWTH = 1.25
_FEWEST_OF_CLASS = 8
# The share of the mean variance that is added to each, and more while there are few rows.
_RIDGE, _YOUNG_RIDGE = 1e-3, 0.1
# 95% of the usual rows score below this. A block with many more, or some in a row, is not learnt.
_USUAL_SCORE, _MOST_UNUSUAL, _MOST_LASTING, _LASTING_BLOCKS = 0.5, 0.11, 0.08, 4
# In a burst, so many rows have this share of the squared spacing of the latest so many blocks.
_BURST_ROWS, _BURST_SPACING, _SPACINGS = 16, 0.15, 16
_SIGNS = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), 4093)


@dataclass(frozen=True)
class Fit:
    """The usual features. It never changes, so any thread may score with it."""

    center: Array
    # It turns the covariance within classes into the identity.
    whitening: Array
    means: Array
    # The whole's covariance differs from that along these few directions, by these shares.
    directions: Array
    shares: Array
    # Of both distances, and of their sum: the usual rows' median, and their 95th percentile's lead.
    scales: tuple[tuple[float, float], ...] = ((0.0, 1.0),) * 3

    def scores(self, features: Array) -> Array:
        """0 for a typical row. NaN for one that is not finite."""
        return self._scores(_normalised(features))

    def calibrated(self, usual: Array) -> "Fit":
        fit = replace(self, scales=(*map(_scale_of, self._distances(usual)), (0.0, 1.0)))
        return replace(fit, scales=(*fit.scales[:2], _scale_of(fit._scores(usual) / _USUAL_SCORE)))

    def _scores(self, rows: Array) -> Array:
        own = zip(self._distances(rows), self.scales, strict=False)
        middle, lead = self.scales[2]
        first, second = ((x - a) / b for x, (a, b) in own)
        found: Array = (first + second - middle) / lead * _USUAL_SCORE
        return found

    def _distances(self, rows: Array) -> tuple[Array, Array]:
        white = (rows - self.center) @ self.whitening
        nearest = ((self.means**2).sum(axis=1) - 2 * white @ self.means.T).min(axis=1)
        relative = nearest + (white @ self.directions) ** 2 @ self.shares
        return np.sqrt(np.maximum(nearest + (white**2).sum(axis=1), 0)), relative


class FeatureSpace:
    """Scores rows, and then learns those that show no change. The sender's thread owns it."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.fit: Fit | None = None
        self.rows = 0
        size = min(width, _MOST_WIDTH)
        self._products = np.zeros((size, size))
        # By class: the sum of its rows, and their number.
        self._sums: dict[int, tuple[Array, int]] = {}
        self._open: list[tuple[Array, Array, Array]] = []
        self._held: deque[tuple[Array, Array]] = deque()
        self._unusual: deque[float] = deque(maxlen=_LASTING_BLOCKS)
        self._spacings: deque[float] = deque(maxlen=_SPACINGS)
        self._summed = self._fitted = 0

    def add(self, features: Array, classes: Array) -> Array:
        """The scores, which are NaN before the first fit."""
        rows, start = _normalised(features), 0
        scores = np.full(len(rows), np.nan, np.float32)
        while start < len(rows):
            waiting = sum(len(each[0]) for each in self._open)
            own = slice(start, start + _BLOCK - waiting)
            if self.fit is not None:
                scores[own] = self.fit._scores(rows[own])
            if self.rows < _MOST_ROWS:
                self._open.append((rows[own].copy(), classes[own].copy(), scores[own].copy()))
                if waiting + len(rows[own]) == _BLOCK:
                    block, self._open = self._open, []
                    self._weigh(*map(np.concatenate, zip(*block, strict=True)))
            start = own.stop
        return scores

    def _weigh(self, rows: Array, classes: Array, scores: Array) -> None:
        if self.rows >= _TRUSTED_ROWS:
            self._unusual.append(float((scores > _USUAL_SCORE).mean()))
            if self._unusual[-1] > _MOST_UNUSUAL or np.mean(self._unusual) > _MOST_LASTING:
                return
        is_finite = np.isfinite(rows).all(axis=1)
        # One user's repeats would teach it that nothing varies.
        if len(np.unique(rows[is_finite], axis=0)) < _BLOCK // 4 or self._has_burst(
            rows[is_finite]
        ):
            return
        self._held.append((rows[is_finite], classes[is_finite]))
        self.rows += _BLOCK
        while len(self._held) * _BLOCK > min(max(_HELD_SHARE * self.rows, _BLOCK), _MOST_HELD):
            self._sum_up(*self._held.popleft())
        if self._summed > _REFIT_GROWTH * self._fitted:
            self._fitted = self._summed
            self.fit = self._fit().calibrated(np.concatenate([rows for rows, _ in self._held]))

    def _has_burst(self, rows: Array) -> bool:
        """Whether many in a row lie far closer to each other than neighbours usually do."""
        spacings = (np.diff(rows, axis=0) ** 2).sum(axis=1)
        self._spacings.append(float(np.median(spacings)))
        closest = sliding_window_view(spacings, _BURST_ROWS).max(axis=1).min()
        return bool(closest < _BURST_SPACING * np.median(self._spacings))

    def _sum_up(self, rows: Array, classes: Array) -> None:
        rows = rows.astype(np.float64)
        self._products += rows.T @ rows
        self._summed += len(rows)
        for each in np.unique(classes).tolist():
            total, count = self._sums.get(each, (np.zeros(rows.shape[1]), 0))
            own = rows[classes == each]
            self._sums[each] = total + own.sum(axis=0), count + len(own)

    def _fit(self) -> Fit:
        sums, counts = map(np.array, zip(*self._sums.values(), strict=True))
        if (is_rare := counts < _FEWEST_OF_CLASS).any():
            sums = np.vstack([sums[~is_rare], sums[is_rare].sum(axis=0)])
            counts = np.append(counts[~is_rare], counts[is_rare].sum())
        total, size = self._summed, len(self._products)
        center, means = sums.sum(axis=0) / total, sums / counts[:, None]
        within = (self._products - sums.T @ means) / total
        ridge = (_RIDGE + _YOUNG_RIDGE * size / total) * max(within.trace() / size, 1e-12)
        whitening = np.linalg.inv(np.linalg.cholesky(within + ridge * np.eye(size))).T
        means = (means - center) @ whitening
        _, spreads, directions = np.linalg.svd(means * np.sqrt(counts / total)[:, None], False)
        parts = (center, whitening, means, directions.T, spreads**2 / (1 + spreads**2))
        return Fit(*(x.astype(np.float32) for x in parts))  # type: ignore[arg-type]


def _normalised(features: Array) -> Array:
    """Wider ones are folded, with fixed random signs, which keeps their distances."""
    with np.errstate(all="ignore"):
        if (width := features.shape[1]) > _MOST_WIDTH:
            padded = np.pad(features * _signs(width), ((0, 0), (0, -width % _MOST_WIDTH)))
            features = padded.reshape(len(features), -1, _MOST_WIDTH).sum(axis=1)
        rows: Array = features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)
    return rows


@lru_cache(maxsize=4)
def _signs(width: int) -> Array:
    return np.resize(_SIGNS, width)


def _scale_of(values: Array) -> tuple[float, float]:
    """With one class, the relative distance is always 0, and counts for nothing."""
    middle, high = np.quantile(values, (0.5, 0.95)).tolist()
    return middle, max(high - middle, 1e-3)
