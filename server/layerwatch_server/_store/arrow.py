"""Stored parts as Arrow tables and back, with no loop over their rows."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Detail, OddFeatures, OddRows, Profile, Row, Sketch
from layerwatch_proto.parts import BUCKET, PART, Array, Parts
from layerwatch_server._store.records import ORIGIN, StoredParts, StoredSketches, Table

_PART_COLUMNS = [name for name in PART.names or () if name != "buckets"]
_ORIGIN_COLUMNS = ORIGIN.names or ()
# So many rows stay in the processor's cache while one column after another is copied.
_CACHED_ROWS = 8192
PARTS = pa.schema(
    [
        *((name, pa.from_numpy_dtype(ORIGIN[name])) for name in _ORIGIN_COLUMNS),
        *((name, pa.from_numpy_dtype(PART[name])) for name in _PART_COLUMNS),
        ("histogram", pa.large_binary()),
    ]
)
WITHOUT_HISTOGRAMS = [name for name in PARTS.names if name != "histogram"]
SKETCHES = pa.schema(
    [
        *map(PARTS.field, ("run", "stream", "seq", "position", "series", "step")),
        ("sketch", pa.large_binary()),
    ]
)
# A sketch is a map. Odd rows are an array, without the series and the step that stand beside it.
# The other details are bytes, which hold a map with its `type`.
_decode_detail = msgspec.msgpack.Decoder(Sketch | tuple[float, list[Row]] | bytes).decode
_decode_typed = msgspec.msgpack.Decoder(Profile | OddFeatures).decode


def to_tables(stored: StoredParts, sketches: Sequence[StoredSketches]) -> dict[Table, pa.Table]:
    return {"parts": to_table(stored), "sketches": _of_sketches(sketches)}


def to_table(stored: StoredParts) -> pa.Table:
    parts = stored.parts
    columns = [*_columns(stored.origins, _ORIGIN_COLUMNS), *_columns(parts.rows, _PART_COLUMNS)]
    offsets = parts.bucket_offsets() * BUCKET.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(parts.buckets.tobytes())]
    histograms = pa.Array.from_buffers(pa.large_binary(), len(parts), buffers)
    return pa.table([*columns, histograms], schema=PARTS)


def _columns(rows: Array, names: Sequence[str]) -> list[Array]:
    columns = [np.empty(len(rows), rows.dtype[name]) for name in names]
    for start in range(0, len(rows), _CACHED_ROWS):
        own = slice(start, start + _CACHED_ROWS)
        for name, column in zip(names, columns, strict=True):
            column[own] = rows[own][name]
    return columns


def _of_sketches(batches: Sequence[StoredSketches]) -> pa.Table:
    rows = [
        (*batch[:3], position, sketch.series, sketch.step, _encoded(sketch))
        for batch in batches
        for position, sketch in enumerate(batch.sketches)
    ]
    return pa.table(list(zip(*rows, strict=True)) or [()] * len(SKETCHES), schema=SKETCHES)


def _encoded(detail: Detail) -> bytes:
    if isinstance(detail, OddRows):
        return msgspec.msgpack.encode(msgspec.structs.astuple(detail)[2:])
    encoded = msgspec.msgpack.encode(detail)
    return encoded if isinstance(detail, Sketch) else msgspec.msgpack.encode(encoded)


def _decoded(series: int, step: int, encoded: bytes) -> Detail:
    each = _decode_detail(encoded)
    if isinstance(each, tuple):
        return OddRows(series, step, *each)
    detail: Detail = _decode_typed(each) if isinstance(each, bytes) else each
    return detail


def to_details(table: pa.Table) -> list[Detail]:
    return list(map(_decoded, *(table[name].to_pylist() for name in ("series", "step", "sketch"))))


def to_sketches(table: pa.Table) -> list[Sketch]:
    return [each for each in to_details(table) if isinstance(each, Sketch)]


def order(table: pa.Table, *names: str) -> Array:
    """The positions that sort the table by these columns."""
    keys = [table[name].to_numpy() for name in reversed(names)]
    varying = [key for key in keys if len(key) and key.min() != key.max()]
    positions: Array = np.lexsort(varying) if varying else np.arange(len(table))
    return positions


def with_split(parts: pa.Table) -> pa.Table:
    """Parts that are sorted by series, step and stream, and whether each is one of several."""
    starts = run_starts(*(parts[name].to_numpy() for name in ("series", "step", "stream")))
    sizes = np.diff(starts, append=len(parts))
    return parts.append_column("split", pa.array(np.repeat(sizes > 1, sizes)))


def from_table(table: pa.Table) -> StoredParts:
    """What it has no column for is 0."""
    rows, origins = np.zeros(len(table), PART), np.zeros(len(table), ORIGIN)
    if not len(table):
        return StoredParts(Parts(), origins)
    for name in set(table.column_names) - {"histogram"}:
        (rows if name in _PART_COLUMNS else origins)[name] = table[name].to_numpy()
    if "histogram" not in table.column_names:
        return StoredParts(Parts(rows), origins)
    histograms = table["histogram"].combine_chunks()
    _, offset_buffer, data = histograms.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[histograms.offset :][: len(table) + 1]
    rows["buckets"] = np.diff(offsets) // BUCKET.itemsize
    buckets = np.frombuffer(memoryview(data)[offsets[0] : offsets[-1]], BUCKET)
    return StoredParts(Parts(rows, buckets), origins)
