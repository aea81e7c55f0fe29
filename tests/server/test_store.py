"""The store gives the same answers whatever compaction has done, or is doing."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

from layerwatch_proto.messages import Sketch
from layerwatch_proto.parts import BUCKET, PART, Parts
from layerwatch_server._errors import StartupError
from layerwatch_server._store import arrow
from layerwatch_server._store.embedded import compaction, database, segments, sweep
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.records import (
    ORIGIN,
    Scan,
    StoredParts,
    StoredSketches,
    StoreError,
    Thinning,
    Watermark,
)

NO_END = 2**53


def never():
    return False


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(compaction, "_SEGMENT_BYTES", 20_000)
    monkeypatch.setattr(segments, "_GROUP_ROWS", 16)
    monkeypatch.setattr(database, "_STREAMED_ROWS", 50)
    monkeypatch.setattr(sweep, "_MANY_ROWS", 30)
    monkeypatch.setattr(sweep, "_MOST_HELD_BYTES", 20_000)


@pytest.fixture
def store(tmp_path):
    with closing(EmbeddedRecords(tmp_path)) as opened:
        yield opened


def append(store, chance, stream, size=40):
    """Streams 0 and 1 are run 0's, and so on. Says what it stored."""
    seq, rows, origins = (
        store.watermark(stream).seq + 1,
        np.zeros(size, PART),
        np.zeros(size, ORIGIN),
    )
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
    store.append(arrow.to_tables(stored, sketches), {stream: Watermark(seq)})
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


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 8))]
)
def test_reads_match_a_plain_list_through_compactions_and_restarts(tmp_path, seed):
    chance, sent = np.random.default_rng(seed), {stream: [] for stream in range(4)}
    for _ in range(4):
        with closing(EmbeddedRecords(tmp_path)) as store:
            for stream in chance.integers(4, size=20).tolist():
                sent[stream].append(append(store, chance, stream))
                if chance.random() < 0.15:
                    store.compact(never, "all")
                series = sorted(set(chance.integers(10, size=3).tolist()))
                ends = {s: int(chance.integers(150)) for s in (stream, stream ^ chance.integers(2))}
                scan = Scan(
                    stream // 2, series, ends, int(chance.integers(30)), arrow.PARTS.names, rows=10
                )
                stretches = [listed(arrow.from_table(each)) for each in store.read(scan)]
                assert sorted(row for rows in stretches for row in rows) == sorted(
                    row
                    for s, end in ends.items()
                    for rows in sent[s]
                    for row in rows
                    if row[0] in series and scan.first_step <= row[1] < end
                )
                assert all(rows == sorted(rows, key=lambda r: r[:3]) for rows in stretches)
                steps = [step for rows in stretches for step in sorted({row[1] for row in rows})]
                assert steps == sorted(set(steps))
            for stream, batches in sent.items():
                replayed = list(store.replay(stream // 2, stream, 1))
                assert [[r[:4] for r in listed(b)] for _, b, _ in replayed] == [
                    [r[:4] for r in batch] for batch in batches[1:]
                ]
                assert all([s.step for s in sketches] == [seq] for seq, _, sketches in replayed)
                latest = store.latest_sketches(stream // 2, stream, 3)
                assert [s.step for s in latest] == list(range(1, len(batches) + 1))[-3:]


def test_a_reader_beside_compaction_misses_nothing_and_sees_nothing_twice(store):
    chance, sent, stop = np.random.default_rng(0), [], threading.Event()

    def keep_reading():
        reads = 0
        while not stop.is_set():
            known, found = set(sent), read_all(store)
            assert known <= set(found)
            assert len(set(found)) == len(found)
            reads += 1
        return reads

    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(keep_reading) for _ in range(2)]
        try:
            for _ in range(12):
                sent += append(store, chance, 0)
                store.compact(never, "all")
        finally:
            stop.set()
        assert all(reader.result() > 1 for reader in readers)


def test_an_interrupted_compaction_is_taken_up_again_and_leaves_no_stray_file(tmp_path):
    chance = np.random.default_rng(0)
    with closing(EmbeddedRecords(tmp_path)) as store:
        sent = [row for _ in range(10) for row in append(store, chance, 0)]
        assert not store.compact(lambda: True, "all")
        sent += append(store, chance, 0)
    (stray := tmp_path / "segments/0/999.parts.parquet").parent.mkdir(exist_ok=True)
    stray.write_text("what a crash left")
    with closing(EmbeddedRecords(tmp_path)) as store:
        assert (read_all(store), stray.exists()) == (sorted(sent), False)
        assert store.compact(never)
        assert read_all(store) == sorted(sent)
    (tmp_path / "records.duckdb").unlink()
    with pytest.raises(StartupError, match="restore a backup"):
        EmbeddedRecords(tmp_path)


def test_a_snapshot_outlasts_compaction_and_deletion(store, tmp_path_factory):
    chance, copy = np.random.default_rng(0), tmp_path_factory.mktemp("it's a copy")
    sent = append(store, chance, 0)
    store.compact(never, "all")
    sent += append(store, chance, 0)
    with store.snapshot() as write:
        append(store, chance, 0)
        store.delete(0)
        write(copy)
    assert (read_all(store), list(store._files.folder.glob("segments/*"))) == ([], [])
    with closing(EmbeddedRecords(copy)) as restored:
        assert (read_all(restored), restored.watermark(0).seq) == (sorted(sent), 2)


def test_a_damaged_segment_is_an_error_and_not_wrong_numbers(store, tmp_path):
    append(store, np.random.default_rng(0), 0)
    store.compact(never, "all")
    (path,) = tmp_path.glob("segments/0/*.parts.parquet")
    chunk = pq.read_metadata(path).row_group(0).column(arrow.PARTS.names.index("mean"))
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 40] ^= 1
    path.write_bytes(data)
    with pytest.raises(StoreError, match="checksum"):
        read_all(store)


def test_the_database_shrinks_although_its_last_blocks_are_in_use(store, tmp_path, monkeypatch):
    monkeypatch.undo()
    chance, path = np.random.default_rng(0), tmp_path / "records.duckdb"
    for _ in range(8):
        append(store, chance, 0, size=40_000)
    large = path.stat().st_size
    store._database.begin_generation()
    late = append(store, chance, 2)
    store._database.file.shrink()
    assert store.compact(never, "all")
    assert path.stat().st_size < large / 5
    late += append(store, chance, 2)
    store.close()
    with closing(EmbeddedRecords(tmp_path)) as reopened:
        assert (reopened.usage(0).parts, read_all(reopened, 1)) == (320_000, sorted(late))
        assert reopened.watermark(0).seq == 8


def test_a_failed_commit_leaves_no_segments_behind(store, tmp_path, monkeypatch):
    sent = append(store, np.random.default_rng(0), 0)
    with monkeypatch.context() as broken:
        broken.setattr(database, "fields", lambda _: [])
        with pytest.raises(ValueError, match="names"):
            store.compact(never, "all")
    assert list(tmp_path.glob("segments/*")) == []
    assert store.compact(never)
    assert read_all(store) == sorted(sent)


def test_thinning_spares_what_came_after_its_choice(store):
    chance = np.random.default_rng(0)
    judged = append(store, chance, 0)
    later = append(store, chance, 0) + append(store, chance, 1)
    store.thin(0, Thinning(lambda series, steps: series == 3, {0: 1}, sketched_steps=1))
    assert read_all(store) == sorted(later + [row for row in judged if row[0] == 3])
    assert [sketch.step for sketch in store.latest_sketches(0, 0, 9)] == [2]
