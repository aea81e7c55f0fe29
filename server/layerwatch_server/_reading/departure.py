"""Where two runs with different seeds part: no record is equal, but their levels may be.

For each series it follows the logarithm of the ratio of the two runs' sizes, and how that usually
varies. They have parted once it stays far from what is usual, or from zero, or once only one of
them is finite.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from layerwatch_proto.fields import measure
from layerwatch_proto.merge import run_starts
from layerwatch_proto.parts import Array, is_nonfinite
from layerwatch_server._alerting.losses import loss_kind
from layerwatch_server._store.rows import SeriesName

# A leap must be this large a factor, and a slow drift that.
_LEAP, _DRIFT = np.log(2.0), np.log(4.0)
# And so many times the usual deviation, in so many records in a row.
_DEVIATIONS, _LASTING = 5.0, 3
_FEWEST_RECORDS, _MEMORY = 5, 20
# Smaller tensors, such as a head's bias, differ many times over from seed to seed.
_FEWEST_ELEMENTS = 64


def may_show_it(name: SeriesName) -> bool:
    """Gradients and updates follow each batch too closely."""
    is_loss = name.kind == "metric" and loss_kind(name.tensor) is not None
    return is_loss or name.kind in ("param", "input", "output")


class Departure:
    """Takes the records that both runs have, in the order of their steps."""

    def __init__(self, names: Sequence[SeriesName]) -> None:
        self._is_metric = np.array([each.kind == "metric" for each in names], bool)
        self._usual, self._deviation, self._count = np.zeros((3, len(names)))
        self._streak = np.zeros(len(names), np.int64)
        # Of each series' streak: its first step, and the two runs' sizes there.
        self._began = np.zeros((3, len(names)))

    def find(self, pairs: Iterable[tuple[Array, Array]]) -> dict[int, tuple[int, float, float]]:
        """By series, for those that part first: the step, and the two runs' sizes."""
        found: dict[int, tuple[int, float, float]] = {}
        for left, right in pairs:
            order = np.argsort(left["step"], kind="stable")
            left, right = left[order], right[order]
            sizes = [np.where(is_nonfinite(x), np.nan, measure(x, "rms")) for x in (left, right)]
            is_large = (left["numel"] >= _FEWEST_ELEMENTS) | self._is_metric[left["series"]]
            for own in np.split(np.arange(len(left)), run_starts(left["step"])[1:]):
                facts = (left["series"], left["step"], *sizes, is_large)
                found |= self._add(*(each[own] for each in facts))
                # A layer is sampled less often than the loss, and may have begun no later.
                first = min((each[0] for each in found.values()), default=-1)
                is_open = (self._streak > 0) & (self._streak < _LASTING) & (self._began[0] <= first)
                if found and not is_open.any():
                    return _earliest(found)
        return _earliest(found)

    def _add(
        self, series: Array, steps: Array, a: Array, b: Array, is_large: Array
    ) -> dict[int, tuple[int, float, float]]:
        with np.errstate(all="ignore"):
            ratio = np.log(b / a)
        is_known, count = np.isfinite(ratio) & is_large, self._count[series]
        usual, noise = self._usual[series], _DEVIATIONS * self._deviation[series]
        is_far = (abs(ratio - usual) > np.maximum(_LEAP, noise)) | (abs(ratio) > _DRIFT + noise)
        is_far &= is_known & ((count >= _FEWEST_RECORDS) | (abs(ratio) > _DRIFT))
        is_broken = np.isnan(a) != np.isnan(b)
        is_new = (is_far | is_broken) & (self._streak[series] == 0)
        self._began[:, series[is_new]] = steps[is_new], a[is_new], b[is_new]
        self._streak[series] = np.where(is_broken, _LASTING, (self._streak[series] + 1) * is_far)
        calm = is_known & ~is_far
        rate, distance = 1 / np.minimum(count[calm] + 1, _MEMORY), (ratio - usual)[calm]
        self._usual[series[calm]] += rate * distance
        self._deviation[series[calm]] += rate * (abs(distance) - noise[calm] / _DEVIATIONS)
        self._count[series[calm]] += 1
        parted = series[self._streak[series] == _LASTING].tolist()
        return {n: (int(self._began[0, n]), self._began[1, n], self._began[2, n]) for n in parted}


def _earliest(found: dict[int, tuple[int, float, float]]) -> dict[int, tuple[int, float, float]]:
    first = min((each[0] for each in found.values()), default=0)
    return {series: each for series, each in found.items() if each[0] == first}
