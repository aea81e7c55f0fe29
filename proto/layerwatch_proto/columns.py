"""Parts to the binary columns of a batch, and back with validation."""

from collections.abc import Sequence

import numpy as np

from layerwatch_proto import histogram, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.parts import BUCKET, COUNTS, PART, Array, Parts

_COLUMNS = PART.names or ()
_OPTIONAL = ("weight_l2", "buckets")
_WHOLE = ("step", *COUNTS)
_POSITIVE = ("time", "spread", "abs_mean", "weight_l2")
_FLOATS = (*_POSITIVE, "mean", "min", "max")
_BUCKET_DATA = "bucket_data"


def to_columns(parts: Parts) -> dict[str, bytes]:
    if not len(parts):
        return {}
    columns = {name: parts.rows[name].tobytes() for name in _COLUMNS}
    return columns | {_BUCKET_DATA: parts.buckets.tobytes()}


def from_columns(columns: dict[str, bytes]) -> Parts:
    if not columns:
        return Parts()
    length = len(columns.get("series", b"")) // PART["series"].itemsize
    values = {
        name: _column(columns, name, PART[name], length)
        if name in columns or name not in _OPTIONAL
        else np.zeros(length, PART[name])
        for name in _COLUMNS
    }
    buckets = _column(columns, _BUCKET_DATA, BUCKET, int(values["buckets"].sum(dtype=np.int64)))
    _check_values(values, buckets)
    rows = np.zeros(length, PART)
    for name, column in values.items():
        rows[name] = column
    return Parts(rows, buckets)


def _column(columns: dict[str, bytes], name: str, dtype: np.dtype[np.void], length: int) -> Array:
    data = columns.get(name, b"")
    if len(data) != length * dtype.itemsize:
        raise ProtocolError(
            "malformed", f"column `{name}` has {len(data)} bytes, not {length * dtype.itemsize}"
        )
    return np.frombuffer(data, dtype)


def _check_values(columns: dict[str, Array], buckets: Array) -> None:
    """Columns of one kind are checked together, and singly only to name a fault."""
    counts = np.array([columns[name] for name in _WHOLE])
    in_range = counts.view(np.uint64) <= limits.LARGEST_COUNT
    _require_each(in_range, _WHOLE, "is negative or over 2^53 - 1")
    floats = np.array([columns[name] for name in _FLOATS])
    _require_each(np.isfinite(floats), _FLOATS, "is not finite")
    _require_each(floats[: len(_POSITIVE)] >= 0, _POSITIVE, "is negative")
    _require(counts[2:].sum(axis=0) <= counts[1], "`zeros`, `nans` and `infs` exceed `numel`")
    _require(columns["min"] <= columns["max"], "`min` is above `max`")
    if len(buckets):
        keys = buckets["key"].astype(np.int32)
        _require(np.abs(keys) <= histogram.LARGEST_KEY, "a bucket's key is out of range")
        _require(buckets["weight"] > 0, "a bucket's weight is 0")


def _require_each(holds: Array, names: Sequence[str], fault: str) -> None:
    if not holds.all():
        for name, own in zip(names, holds, strict=True):
            _require(own, f"`{name}` {fault}")


def _require(holds: Array, fault: str) -> None:
    if not holds.all():
        raise ProtocolError("malformed", f"{fault}, at position {int(holds.argmin())}")
