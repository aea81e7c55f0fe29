"""Stored parts as Arrow tables and back, with no loop over their rows."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import BUCKET, PART, Parts
from layerwatch_server._store.records import ORIGIN, StoredParts, StoredSketches

_PART_COLUMNS = [name for name in PART.names or () if name != "buckets"]
_ORIGIN_COLUMNS = ORIGIN.names or ()


def to_table(stored: StoredParts) -> pa.Table:
    parts = stored.parts
    columns = {name: np.ascontiguousarray(stored.origins[name]) for name in _ORIGIN_COLUMNS}
    columns |= {name: np.ascontiguousarray(parts.rows[name]) for name in _PART_COLUMNS}
    offsets = parts.bucket_offsets() * BUCKET.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(parts.buckets.tobytes())]
    histograms = pa.Array.from_buffers(pa.large_binary(), len(parts), buffers)
    return pa.table(columns | {"histogram": histograms})


def of_sketches(batches: Sequence[StoredSketches]) -> pa.Table:
    rows = [
        (*batch[:3], position, sketch.series, sketch.step, msgspec.msgpack.encode(sketch))
        for batch in batches
        for position, sketch in enumerate(batch.sketches)
    ]
    names = ["run", "stream", "seq", "position", "series", "step", "sketch"]
    return pa.table(list(zip(*rows, strict=True)), names=names)


def from_table(table: pa.Table) -> StoredParts:
    rows, origins = np.zeros(len(table), PART), np.zeros(len(table), ORIGIN)
    if not len(table):
        return StoredParts(Parts(), origins)
    for name in _PART_COLUMNS:
        rows[name] = table[name].to_numpy()
    for name in _ORIGIN_COLUMNS:
        origins[name] = table[name].to_numpy()
    histograms = table["histogram"].cast(pa.large_binary()).combine_chunks()
    _, offset_buffer, data = histograms.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[histograms.offset :][: len(table) + 1]
    rows["buckets"] = np.diff(offsets) // BUCKET.itemsize
    buckets = np.frombuffer(memoryview(data)[offsets[0] : offsets[-1]], BUCKET)
    return StoredParts(Parts(rows, buckets), origins)
