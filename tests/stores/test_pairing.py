"""`--store`, `move`, and keeping a data folder with its own database."""

import shutil
from contextlib import closing

import pytest

from layerwatch_server._errors import StartupError
from layerwatch_server._store.clickhouse import address
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from layerwatch_server._store.folder import open_folder
from layerwatch_server._upkeep.move import move
from tests.support.ports import free_port
from tests.support.servers import Server, command
from tests.support.wire import RawClient, part


@pytest.mark.parametrize(
    ("url", "place", "interface"),
    [
        ("clickhouse://db", "clickhouse://db:8123/layerwatch", "http"),
        (" clickhouse://me:p%40ss@db:8443/lab-1/\n", "clickhouse://db:8443/lab-1", "https"),
        (
            "clickhouse://me:p@ss@[::1]/a?secure=True&cluster=b",
            "clickhouse://[::1]:8443/a",
            "https",
        ),
    ],
)
def test_addresses(url, place, interface):
    found = address.parse(url)
    assert (found.place, found.arguments["interface"]) == (place, interface)
    assert found.arguments["password"] == ("p@ss" if "me:" in url else "")
    assert "p@ss" not in repr(found)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgres://me:hunter2@db", "takes `duckdb`"),
        ("db:8123", "takes `duckdb`"),
        ("chdb://", "takes `duckdb`"),
        ("chdb://a?b", "question mark"),
        ("clickhouse://me:hunter2/x@db", "%2F"),
        ("clickhouse://me:12?hunter2@db", "%3F"),
        ("clickhouse://me:hunter2@db/a`b", "database's name"),
        ("clickhouse://me:hunter2@db?cluster=a'b", "cluster's name"),
        ("clickhouse://me:hunter2@db?clutser=a", "no option 'clutser'"),
        ("clickhouse://db?secure=yes", "true or false"),
    ],
)
def test_a_wrong_address_is_refused_without_its_password(url, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        address.parse(url)
    assert "hunter2" not in str(refusal.value)


def test_a_server_that_cannot_be_used_gives_one_line(tmp_path, stand_in):
    for port, cause in ((free_port(), "refused"), (stand_in.port, "Authentication failed")):
        flags = ("--data", tmp_path, "--store", f"clickhouse://me:hunter2@127.0.0.1:{port}")
        (line,) = command("layerwatch_server", "serve", *flags, code=1).stderr.splitlines()
        assert (cause in line, f"127.0.0.1:{port}" in line, "hunter2" in line) == (
            True,
            True,
            False,
        )


def add_runs(data, store, *names, start_step=0):
    server = Server(data, flags=["--store", store]).start()
    try:
        for name in names:
            with closing((raw := RawClient(server.address)).socket):
                raw.open(run=name, start_step=start_step)
                raw.store(*map(part, range(start_step, start_step + 5)))
                raw.finish()
    finally:
        assert server.stop() == 0


def refusal(data, store):
    with pytest.raises(StartupError) as raised, open_folder(data, address.parse(store)):
        pass
    return str(raised.value)


def test_a_folder_opens_only_with_its_own_database(tmp_path, new_store):
    data, store = tmp_path / "data", new_store("chdb")
    add_runs(data, store, "a")
    older = shutil.copytree(data, tmp_path / "older")
    add_runs(data, store, "b")
    assert "pass --store" in refusal(data, "duckdb")
    assert "is empty, and the records" in refusal(data, new_store("chdb"))
    assert "belongs to another data folder" in refusal(tmp_path / "other", store)
    assert "older copy" in refusal(older, store)
    with open_folder(data, address.parse(store)) as stores:
        assert stores.records.usage(2).parts == 5


def test_a_database_keeps_its_form(tmp_path, new_store):
    sharded, plain = new_store("one-shard cluster"), new_store("one-shard cluster").split("?")[0]
    for name, store in (("sharded", sharded), ("plain", plain)):
        with open_folder(tmp_path / name, address.parse(store)):
            pass
    assert "add `?cluster=NAME`" in refusal(tmp_path / "sharded", sharded.split("?")[0])
    assert "take `cluster` out" in refusal(tmp_path / "plain", f"{plain}?cluster=lab")


def test_another_programs_table_is_left_alone(tmp_path, new_store):
    store = new_store("chdb")
    with closing(ConnectionPool(address.parse(store))) as connections:
        connections.command("CREATE DATABASE layerwatch")
        connections.command("CREATE TABLE layerwatch.parts (run Int32) ORDER BY run")
    assert "has a table `parts`" in refusal(tmp_path, store)


@pytest.mark.full
def test_a_move_goes_on_where_it_was_cut_short(tmp_path, new_store, clickhouse_kind, monkeypatch):
    data, store = tmp_path / "data", new_store(clickhouse_kind)
    add_runs(data, "duckdb", "kept", "deleted", "resumed", "cut short")
    assert "first run `layerwatch-server move`" in refusal(data, store)
    insert, copied, damaged = ConnectionPool.insert, [], {4}

    def watched(self, table, rows):
        if table == "parts":
            copied.append(run := rows["run"][0].as_py())
            rows = rows[1:] if run in damaged else rows
        insert(self, table, rows)

    monkeypatch.setattr(ConnectionPool, "insert", watched)
    with pytest.raises(StartupError, match=r"'cut short'.* did not read back"):
        move(data, address.parse(store))
    assert "first run" in refusal(data, store)

    add_runs(data, "duckdb", "resumed", start_step=3)
    with open_folder(data) as stores:
        stores.control.runs.delete(2)
    damaged.clear()
    assert "20 parts of records, of 3 runs" in move(data, address.parse(store))
    assert "already" in move(data, address.parse(store))
    assert copied == [1, 2, 3, 4, 3, 4]
    server = Server(data, flags=["--store", store]).start()
    try:
        found = server.client.sql("SELECT run_id, sum(numel) FROM records GROUP BY 1 ORDER BY 1")
    finally:
        server.stop()
    assert found["rows"] == [["cut short", 5], ["kept", 5], ["resumed", 8]]


def test_a_move_wants_a_stopped_server(own_server, new_store):
    flags = ("--data", own_server.data, "--store", new_store("chdb"))
    assert "not a data folder" in command("layerwatch_server", "move", *flags, code=1).stderr
    own_server.start()
    assert "stop that one" in command("layerwatch_server", "move", *flags, code=1).stderr
