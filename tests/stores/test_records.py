"""Each store's own interface, against a plain list."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from layerwatch_server._store import arrow
from layerwatch_server._store.clickhouse import address
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.clickhouse.schema import holder
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.folder import open_folder
from layerwatch_server._store.records import (
    DamageError,
    Scan,
    StoreError,
    Thinning,
    Usage,
    Watermark,
)
from tests.support.marks import full
from tests.support.rows import append, listed, never, read_all, small_pieces
from tests.support.stores import every_kind

pytestmark = pytest.mark.usefixtures(small_pieces.__name__)


@pytest.fixture
def reopen(tmp_path, new_store, kind):
    place = address.parse(new_store(kind))

    @contextmanager
    def opened():
        with open_folder(tmp_path / "data", place) as stores:
            # These streams are not in the catalogue, which would otherwise look like an old copy.
            counter = "REPLACE INTO sqlite_sequence VALUES ('streams', 9)"
            stores.control._database.execute(counter)
            yield stores.records

    return opened


@pytest.fixture
def store(reopen):
    with reopen() as opened:
        yield opened


def rows_held(store):
    """In ClickHouse, also those that no read would return."""
    if isinstance(store, EmbeddedRecords):
        return sum(store.usage(run).parts for run in range(2))
    store.compact(never, "all")
    connections = store._connections
    statement = f"SELECT count() AS n FROM {connections.table('parts')}"
    return connections.select(statement)["n"][0].as_py()


@pytest.mark.parametrize("seed", [0, *full(1, 2, 3, 4)])
def test_reads_match_a_plain_list_through_compactions_and_restarts(reopen, seed):
    chance, sent = np.random.default_rng(seed), {stream: [] for stream in range(4)}
    for _ in range(2 if seed == 0 else 4):
        with reopen() as store:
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


@pytest.mark.parametrize("rewrites", [5, *full(12)])
def test_a_reader_beside_rewriting_misses_nothing_and_sees_nothing_twice(store, rewrites):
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
            for _ in range(rewrites):
                sent += append(store, chance, 0)
                store.thin(
                    0, Thinning(lambda series, steps: series >= 0, {0: store.watermark(0).seq}, 99)
                )
                store.compact(never, "all")
        finally:
            stop.set()
        assert all(reader.result() > 1 for reader in readers)


def test_thinning_spares_what_came_after_its_choice(store):
    chance = np.random.default_rng(0)
    judged = append(store, chance, 0)
    later = append(store, chance, 0) + append(store, chance, 1)
    store.thin(0, Thinning(lambda series, steps: series == 3, {0: 1}, sketched_steps=1))
    assert read_all(store) == sorted(later + [row for row in judged if row[0] == 3])
    assert [sketch.step for sketch in store.latest_sketches(0, 0, 9)] == [2]


@pytest.mark.parametrize("kind", every_kind("duckdb", "chdb", "one-shard cluster"))
def test_thinning_twice_and_deleting_leave_only_what_counts(reopen):
    chance = np.random.default_rng(0)
    with reopen() as store:
        first, other = append(store, chance, 0), append(store, chance, 2)
        store.thin(0, Thinning(lambda series, steps: series < 5, {0: 1}, 9))
        second = append(store, chance, 0)
        store.thin(0, Thinning(lambda series, steps: series > 2, {0: 2}, 9))
    kept = [row for row in first if 2 < row[0] < 5] + [row for row in second if row[0] > 2]
    with reopen() as store:
        assert (read_all(store), store.usage(0).parts) == (sorted(kept), len(kept))
        assert rows_held(store) == len(kept) + len(other)
        store.delete(0)
    with reopen() as store:
        store.compact(never, "all")
        assert (read_all(store), store.usage(0), store.latest_sketches(0, 0, 9)) == (
            [],
            Usage(),
            [],
        )
        assert (read_all(store, 1), rows_held(store)) == (sorted(other), len(other))


def test_a_snapshot_outlasts_thinning_and_deletion(store, tmp_path_factory):
    chance, copy = np.random.default_rng(0), tmp_path_factory.mktemp("it's a copy")
    sent = append(store, chance, 0)
    store.compact(never, "all")
    sent += append(store, chance, 0)
    with store.snapshot() as write:
        append(store, chance, 0)
        store.thin(0, Thinning(lambda series, steps: series == 3, {0: 3}, 1))
        store.delete(0)
        write(copy)
    store.compact(never, "all")
    assert (read_all(store), rows_held(store)) == ([], 0)
    with closing(EmbeddedRecords(copy)) as restored:
        assert (read_all(restored), restored.watermark(0).seq) == (sorted(sent), 2)
        assert len(restored.latest_sketches(0, 0, 9)) == 2


def test_an_early_batch_is_read_and_not_replayed(reopen):
    chance = np.random.default_rng(0)
    with reopen() as store:
        sent = append(store, chance, 0)
        sent += append(store, chance, 0, seq=5, watermark=Watermark(1, ((5, 5),)))
    with reopen() as store:
        assert (read_all(store), store.watermark(0)) == (sorted(sent), (1, ((5, 5),)))
        assert [seq for seq, _, _ in store.replay(0, 0, 0)] == [1]


def test_a_stretch_stays_small_beside_a_far_off_step(store):
    chance = np.random.default_rng(0)
    for seq in [*range(1, 21), 10**9, *range(10**9 + 1, 10**9 + 9)]:
        append(store, chance, 0, seq=seq)
        store.compact(never, "all") if seq == 20 else None
    scan = Scan(0, range(10), {0: 10**12}, 0, arrow.PARTS.names, rows=100)
    assert 40 <= len(next(store.read(scan))) <= 200


@pytest.mark.parametrize("is_written", [False, True])
def test_rows_whose_commit_failed_count_once_when_they_come_again(
    tmp_path, new_store, clickhouse_kind, monkeypatch, is_written
):
    insert = ConnectionPool.insert

    def failing(self, table, rows):
        if table != "ledger" or is_written:
            insert(self, table, rows)
        if table == "ledger":
            raise StoreError("the connection broke")

    with open_folder(tmp_path, address.parse(new_store(clickhouse_kind))) as stores:
        store = stores.records
        sent = append(store, np.random.default_rng(0), 0)
        with monkeypatch.context() as broken:
            broken.setattr(ConnectionPool, "insert", failing)
            with pytest.raises(StoreError):
                append(store, np.random.default_rng(1), 0)
            with pytest.raises(StoreError):
                append(store, np.random.default_rng(2), 2)
        assert (read_all(store), store.watermark(0).seq) == (sorted(sent), 1)
        sent += append(store, np.random.default_rng(1), 0)
        assert (read_all(store), store.usage(0).parts) == (sorted(sent), 80)
        assert [len(sketches) for _, _, sketches in store.replay(0, 0, 0)] == [1, 1]
        store.delete(0)
        store.delete(1)
        assert rows_held(store) == 0


def test_the_watermarks_of_a_deleted_run_are_forgotten(reopen):
    chance = np.random.default_rng(0)
    with reopen() as store:
        append(store, chance, 0)
        kept = append(store, chance, 2)
        store.delete(0)
        store.forget([0])
        store.compact(never, "all")
    with reopen() as store:
        assert (store.positions().keys(), store.runs()) == ({2}, {1})
        assert (store.watermark(0), read_all(store, 1)) == (Watermark(), sorted(kept))


def test_rows_that_clickhouse_has_lost_are_damage(tmp_path, new_store, clickhouse_kind):
    chance = np.random.default_rng(0)
    with open_folder(tmp_path / "data", address.parse(new_store(clickhouse_kind))) as stores:
        store, connections = stores.records, stores.records._connections
        sent, other = append(store, chance, 0), append(store, chance, 2)
        append(store, chance, 0)
        connections.command(f"DELETE FROM {holder(connections, 'parts')} WHERE seq = 2")
        store.scrub(60)
        (damage,) = store.damage()
        with pytest.raises(DamageError, match="`parts` has lost rows, so 40 records"):
            read_all(store)
        (tmp_path / "backup").mkdir()
        with pytest.raises(DamageError), store.snapshot() as write:
            write(tmp_path / "backup")
        assert read_all(store, 1) == sorted(other)
        store.give_up(damage)
        store.verify()
        assert (store.damage(), read_all(store)) == ([], sorted(sent))
