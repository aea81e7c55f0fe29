"""The store gives the same answers whatever compaction has done, or is doing."""

from contextlib import closing

import numpy as np
import pyarrow.parquet as pq
import pytest

from layerwatch_server._errors import StartupError
from layerwatch_server._store import arrow
from layerwatch_server._store.embedded import database
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.records import StoreError
from tests.support.rows import append, never, read_all, small_pieces

pytestmark = pytest.mark.usefixtures(small_pieces.__name__)


@pytest.fixture
def store(tmp_path):
    with closing(EmbeddedRecords(tmp_path)) as opened:
        yield opened


def test_an_interrupted_compaction_is_taken_up_again_and_leaves_no_stray_file(tmp_path):
    chance = np.random.default_rng(0)
    with closing(EmbeddedRecords(tmp_path)) as store:
        sent = [row for _ in range(10) for row in append(store, chance, 0)]
        assert not store.compact(lambda: True, "all")
        sent += append(store, chance, 0)
    (stray := tmp_path / "segments/0/999.parts.parquet").parent.mkdir(exist_ok=True)
    stray.write_text("what a crash left")
    with closing(EmbeddedRecords(tmp_path)) as store:
        store.settle_unlisted(lambda runs: set())
        assert (read_all(store), stray.exists()) == (sorted(sent), False)
        assert store.compact(never)
        assert read_all(store) == sorted(sent)
    (tmp_path / "records.duckdb").unlink()
    with pytest.raises(StartupError, match="restore a backup"):
        EmbeddedRecords(tmp_path)


def test_segments_that_a_snapshot_kept_go_after_it(store):
    append(store, np.random.default_rng(0), 0)
    store.compact(never, "all")
    with store.snapshot():
        store.delete(0)
        assert list(store._files.folder.glob("segments/*"))
    assert list(store._files.folder.glob("segments/*")) == []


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
    assert path.stat().st_size < large / 4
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


def test_outdated_watermarks_do_not_pile_up(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_MOST_OUTDATED_MARKS", 3)
    chance = np.random.default_rng(0)
    with closing(EmbeddedRecords(tmp_path)) as store:
        for stream in [2, *[0, 1] * 6]:
            append(store, chance, stream)
    with closing(EmbeddedRecords(tmp_path)) as store:
        assert [store.watermark(stream).seq for stream in range(3)] == [6, 6, 1]
        assert store._database._mark_rows <= 7
