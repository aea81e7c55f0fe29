"""Parts to the binary columns of a batch, and back with validation."""

import numpy as np

from layerwatch_proto import histogram, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.parts import BUCKET, COUNTS, MOMENTS, PART, Array, Parts, finite_count

_COLUMNS = PART.names or ()
_OPTIONAL = ("weight_l2", "buckets")
_BUCKET_DATA = "bucket_data"


def to_columns(parts: Parts) -> dict[str, bytes]:
    if not len(parts):
        return {}
    columns = {name: parts.rows[name].tobytes() for name in _COLUMNS}
    return columns | {_BUCKET_DATA: parts.buckets.tobytes()}


def from_columns(columns: dict[str, bytes]) -> Parts:
    if not columns:
        return Parts()
    rows = np.zeros(len(columns.get("series", b"")) // PART["series"].itemsize, PART)
    for name in _COLUMNS:
        if name in columns or name not in _OPTIONAL:
            rows[name] = _column(columns, name, PART[name], len(rows))
    bucket_count = int(rows["buckets"].sum(dtype=np.int64))
    parts = Parts(rows, _column(columns, _BUCKET_DATA, BUCKET, bucket_count))
    _check_values(parts)
    return parts


def _column(columns: dict[str, bytes], name: str, dtype: np.dtype[np.void], length: int) -> Array:
    data = columns.get(name, b"")
    if len(data) != length * dtype.itemsize:
        raise ProtocolError(
            "malformed", f"column `{name}` has {len(data)} bytes, not {length * dtype.itemsize}"
        )
    return np.frombuffer(data, dtype)


def _check_values(parts: Parts) -> None:
    rows = parts.rows
    for name in ("step", *COUNTS):
        in_range = (rows[name] >= 0) & (rows[name] <= limits.LARGEST_COUNT)
        _require(in_range, f"`{name}` is negative or over 2^53 - 1")
    for name in ("time", *MOMENTS, "weight_l2"):
        _require(np.isfinite(rows[name]), f"`{name}` is not finite")
    for name in ("time", "spread", "abs_mean", "weight_l2"):
        _require(rows[name] >= 0, f"`{name}` is negative")
    _require(rows["zeros"] <= finite_count(rows), "`zeros`, `nans` and `infs` exceed `numel`")
    _require(rows["min"] <= rows["max"], "`min` is above `max`")
    keys = parts.buckets["key"].astype(np.int32)
    _require(np.abs(keys) <= histogram.LARGEST_KEY, "a bucket's key is out of range")
    _require(parts.buckets["weight"] > 0, "a bucket's weight is 0")


def _require(holds: Array, fault: str) -> None:
    if not holds.all():
        raise ProtocolError("malformed", f"{fault}, at position {int(holds.argmin())}")
