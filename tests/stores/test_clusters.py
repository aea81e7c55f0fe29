"""What a ClickHouse cluster may do: lose a node, fail for a while, or keep half of a commit."""

import numpy as np
import pytest

from layerwatch_proto.parts import PART, Parts
from layerwatch_server._errors import StartupError
from layerwatch_server._store import arrow
from layerwatch_server._store.clickhouse import address, connections
from layerwatch_server._store.folder import open_folder
from layerwatch_server._store.records import ORIGIN, OutageError, Scan, StoredParts, Watermark
from tests.support.ports import free_port
from tests.support.proxy import Proxy
from tests.support.training import mlp, sgd, train
from tests.support.wire import part


@pytest.fixture
def records(new_store, tmp_path):
    with open_folder(tmp_path, address.parse(new_store("one-shard cluster"))) as stores:
        yield stores.records


def batches(*seqs):
    rows, origins = np.zeros(len(seqs), PART), np.zeros(len(seqs), ORIGIN)
    rows["step"] = origins["seq"] = seqs
    origins["run"] = origins["stream"] = 1
    return arrow.to_tables(StoredParts(Parts(rows), origins), [])


def test_rows_of_a_failed_commit_stay_hidden_once_a_gap_replaces_them(records, monkeypatch):
    def fail(commits):
        raise OutageError

    records.append(batches(1, 4), {1: Watermark(1, ((4, 4),))})
    with monkeypatch.context() as patch:
        patch.setattr(records, "_write_commits", fail)
        with pytest.raises(OutageError):
            records.append(batches(2, 3, 5), {1: Watermark(5)})
    records.append(batches(6), {1: Watermark(6)}, given_up=[(1, 2, 5)])
    (found,) = records.read(Scan(1, [0], {1: 99}, 0, ["series", "step", "stream"]))
    assert found["step"].to_pylist() == [1, 4, 6]


def test_codes_and_settings_are_the_engines_own(records):
    pool, codes = records._connections, connections._PASSING_CODES
    names = pool.select(f"SELECT errorCodeToName(arrayJoin({list(codes)})) AS name")["name"]
    assert [each.decode() for each in names.to_pylist()] == list(codes.values())
    tables = pool.select(
        f"""SELECT engine_full FROM system.tables
        WHERE database = '{pool.address.database}' AND name = 'parts_local'"""
    )
    assert b"remove_empty_parts = 0" in tables["engine_full"][0].as_py()


def test_ingest_goes_on_through_another_node(stand_in, new_store, own_server, connect, watch):
    with Proxy(stand_in.port) as first:
        hosts = f"@127.0.0.1:{free_port()},{first.address.removeprefix('tcp://')},"
        own_server.flags += ["--store", new_store("one-shard cluster").replace("@", hosts)]
        (raw := connect(own_server.start())).open()
        raw.store(part(0))
    first.cut_all()
    model = mlp()
    with watch(model, optimizer := sgd(model), server=own_server.address) as run:
        train(model, optimizer, 3, run)
    assert len(own_server.client.records(run.id, kind="metric")) == 3
    assert len(own_server.client.records(raw.run)) == 1


def test_several_hosts_need_a_cluster():
    assert (
        address.parse("clickhouse://a,[::1]:9/d?cluster=c").place == "clickhouse://a:8123,[::1]:9/d"
    )
    with pytest.raises(StartupError, match="nodes of one cluster"):
        address.parse("clickhouse://a,b/d")
