"""Random rows for a store, and the plain lists that its reads are held against."""

import numpy as np
import pytest

from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import BUCKET, PART, Parts
from layerwatch_server._reading.history import NO_END
from layerwatch_server._store import arrow, parquet
from layerwatch_server._store.embedded import compaction, database, segment_cursor
from layerwatch_server._store.records import ORIGIN, Scan, StoredParts, StoredSketches, Watermark


def never():
    return False


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(compaction, "_SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(parquet, "_GROUP_ROWS", 16)
    monkeypatch.setattr(database, "_STREAMED_ROWS", 50)
    monkeypatch.setattr(segment_cursor, "_MANY_ROWS", 30)
    monkeypatch.setattr(segment_cursor, "_MOST_HELD_BYTES", 20_000)


def append(store, chance, stream, size=40, seq=None, watermark=None):
    """Streams 0 and 1 are run 0's, and so on. Says what it stored."""
    seq = seq or store.watermark(stream).seq + 1
    rows, origins = np.zeros(size, PART), np.zeros(size, ORIGIN)
    rows["series"], rows["step"] = (
        chance.integers(10, size=size),
        5 * seq + chance.integers(8, size=size),
    )
    rows["mean"], rows["buckets"] = chance.random(size), chance.integers(3, size=size)
    buckets = np.zeros(rows["buckets"].sum(), BUCKET)
    buckets["key"] = chance.integers(1000, size=len(buckets))
    origins["run"], origins["stream"], origins["seq"] = stream // 2, stream, seq
    origins["position"] = np.arange(size)
    stored = StoredParts(Parts(rows, buckets), origins)
    sketch = Sketch(0, seq, "float32", [1], 1.0, 1.0, b"")
    sketches = [StoredSketches(stream // 2, stream, seq, [sketch])]
    store.append(arrow.to_tables(stored, sketches), {stream: watermark or Watermark(seq)})
    return listed(stored)


def listed(stored):
    rows, offsets = stored.parts.rows, stored.parts.bucket_offsets()
    keys = [tuple(each.tolist()) for each in np.split(stored.parts.buckets["key"], offsets[1:-1])]
    columns = (rows["series"], rows["step"], stored.origins["stream"], rows["mean"])
    return list(zip(*(each.tolist() for each in columns), keys, strict=True))


def read_all(store, run=0):
    scan = Scan(
        run,
        range(10),
        dict.fromkeys((2 * run, 2 * run + 1), NO_END),
        0,
        arrow.PARTS.names,
        rows=100,
    )
    return sorted(row for stretch in store.read(scan) for row in listed(arrow.from_table(stretch)))
