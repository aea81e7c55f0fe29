"""Parts: the mergeable pieces of records, held as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LARGEST_FLOAT = np.finfo(np.float64).max

COUNTS = ("numel", "zeros", "nans", "infs")
# Over the finite elements, and 0 when there are none. `spread` is the population standard
# deviation: a sum of squares would overflow for large float64 values.
MOMENTS = ("mean", "spread", "min", "max", "abs_mean")

PART = np.dtype(
    [
        ("series", "<u4"),
        ("step", "<i8"),
        ("time", "<f8"),
        *((name, "<i8") for name in COUNTS),
        *((name, "<f8") for name in MOMENTS),
        ("weight_l2", "<f8"),
        ("buckets", "<u2"),
    ],
    align=True,
)
BUCKET = np.dtype([("key", "<i2"), ("weight", "<u2")])


@dataclass(frozen=True)
class Parts:
    """Mergeable pieces of records, as `rows` of PART and their histograms.

    The histograms lie end to end: row i owns `rows["buckets"][i]` buckets.
    """

    rows: Array = field(default_factory=lambda: np.zeros(0, PART))
    buckets: Array = field(default_factory=lambda: np.zeros(0, BUCKET))

    def __len__(self) -> int:
        return len(self.rows)

    def bucket_offsets(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.rows["buckets"], dtype=np.int64)])

    def take(self, index: Array) -> "Parts":
        """The parts at these positions, in this order."""
        rows = self.rows.take(index)
        if not len(self.buckets):
            return Parts(rows)
        sizes = rows["buckets"].astype(np.int64)
        shift = self.bucket_offsets()[index] - (np.cumsum(sizes) - sizes)
        return Parts(rows, self.buckets.take(np.repeat(shift, sizes) + np.arange(sizes.sum())))

    @staticmethod
    def concatenate(pieces: Sequence["Parts"]) -> "Parts":
        if len(pieces) <= 1:
            return pieces[0] if pieces else Parts()
        return Parts(
            joined([piece.rows for piece in pieces], PART),
            joined([piece.buckets for piece in pieces], BUCKET),
        )


def joined(pieces: Sequence[Array], dtype: np.dtype[np.void]) -> Array:
    """`np.concatenate` copies structured rows field by field, which is far slower."""
    whole = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([piece.astype(dtype, copy=False).view(whole) for piece in pieces]).view(
        dtype
    )


def finite_count(rows: Array) -> Array:
    count: Array = rows["numel"] - rows["nans"] - rows["infs"]
    return count


def is_nonfinite(rows: Array) -> Array:
    """Whether each holds a NaN, or infinities without being a mask of them and zeros."""
    if not rows["infs"].any():
        has_nans: Array = rows["nans"] > 0
        return has_nans
    is_mask = (rows["zeros"] > 0) & (rows["zeros"] + rows["infs"] == rows["numel"])
    found: Array = (rows["nans"] > 0) | ((rows["infs"] > 0) & ~is_mask)
    return found


def rms(rows: Array) -> Array:
    """The root mean square. `hypot` is several times slower, so it serves only extreme values."""
    mean, spread = rows["mean"], rows["spread"]
    try:
        with np.errstate(over="raise", under="raise"):
            found: Array = np.sqrt(mean * mean + spread * spread)
    except FloatingPointError:
        found = np.hypot(mean, spread)
    return found


def l2(rows: Array) -> Array:
    """Infinite where the norm is past the range of float64."""
    with np.errstate(over="ignore"):
        norm: Array = np.hypot(rows["mean"], rows["spread"]) * np.sqrt(finite_count(rows))
    return norm


def sample_std(rows: Array) -> Array:
    """As `torch.std`: NaN with fewer than two finite elements."""
    count = finite_count(rows)
    with np.errstate(over="ignore"):
        std = rows["spread"] * np.sqrt(count / np.maximum(count - 1, 1))
    return np.where(count > 1, std, np.nan)
