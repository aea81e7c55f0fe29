"""Starting, stopping and failing."""

import os
import resource
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import duckdb
import psutil
import pytest

from layerwatch_server._store.control_schema import MIGRATIONS
from layerwatch_server._store.embedded import database
from layerwatch_server._store.sqlite import SqliteDatabase
from tests.support.ports import free_port
from tests.support.servers import refusal_to_start, wait_for
from tests.support.wire import columns, part


@pytest.mark.parametrize("flag", ["port", "ingest_port"])
def test_a_port_in_use_gives_one_line(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal_to_start(tmp_path, **{flag: port})
    assert f"port {port} on 127.0.0.1 is already in use" in line
    assert line.endswith(f"--{flag.replace('_', '-')}")


def test_a_locked_folder_gives_one_line(server):
    assert "is locked by another layerwatch server" in refusal_to_start(server.data)
    assert (server.data / "server.json").exists()


def test_a_folder_that_is_a_file_gives_one_line(tmp_path):
    (tmp_path / "file").touch()
    assert "as the data folder" in refusal_to_start(tmp_path / "file")


@pytest.mark.parametrize("name", ["records.duckdb", "control.sqlite"])
def test_a_damaged_database_gives_one_line_and_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("not a database" * 999)
    assert f"cannot open {tmp_path / name}" in refusal_to_start(tmp_path)
    assert (tmp_path / name).read_text() == "not a database" * 999


def test_data_from_a_later_version_is_refused(own_server):
    own_server.start().stop()
    with duckdb.connect(own_server.data / "records.duckdb") as records:
        records.execute("INSERT INTO schema_version VALUES (98)")
    assert "schema version 98" in refusal_to_start(own_server.data)
    with closing(sqlite3.connect(own_server.data / "control.sqlite")) as control:
        control.execute("PRAGMA user_version = 99")
    assert "schema version 99" in refusal_to_start(own_server.data)


def test_a_migration_runs_once_and_keeps_the_data(own_server, connect, monkeypatch):
    raw = connect(own_server.start())
    raw.open()
    raw.store(part(0))
    own_server.stop()
    script = "CREATE TABLE added AS SELECT * FROM {}"
    monkeypatch.setattr(database, "_MIGRATIONS", [*database._MIGRATIONS, script.format("parts_1")])
    for _ in range(2):
        database.RecordDatabase(own_server.data).file.close()
        control = SqliteDatabase(
            own_server.data / "control.sqlite", [*MIGRATIONS, script.format("runs")]
        )
    assert control.execute("SELECT id FROM added").fetchall() == [(raw.run,)]
    control.close()
    with duckdb.connect(own_server.data / "records.duckdb") as records:
        assert records.execute("SELECT mean FROM added").fetchall() == [(1.0,)]


def test_each_flag_has_a_variable_and_the_server_loads_no_torch(tmp_path):
    port, ingest_port = free_port(), free_port()
    variables = {"DATA": tmp_path, "HOST": "localhost", "PORT": port, "INGEST_PORT": ingest_port}
    environment = os.environ | {f"LAYERWATCH_{key}": str(value) for key, value in variables.items()}
    command = [sys.executable, "-m", "layerwatch_server", "serve"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            libraries = [each.path for each in psutil.Process(process.pid).memory_maps()]
        finally:
            process.send_signal(signal.SIGINT)
    assert f"http://127.0.0.1:{port}, ingesting on tcp://127.0.0.1:{ingest_port}" in line
    assert any("duckdb" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)
    assert process.returncode == 0


def test_sigterm_commits_what_was_received(own_server, connect):
    raw = connect(own_server.start())
    raw.open()
    own_server.process.send_signal(signal.SIGSTOP)
    for seq in range(1, 31):
        raw.send("batch", seq=seq, parts=columns(part(seq)))
    assert own_server.stop(signal.SIGTERM) == 0
    raw.socket.close()
    assert len(own_server.start().client.records(raw.run)) == 30


def test_what_was_acknowledged_survives_a_kill_and_is_not_stored_again(own_server, connect):
    raw = connect(own_server.start())
    raw.open()
    raw.store(part(0))
    own_server.stop(signal.SIGKILL)
    again = connect(own_server.start())
    again.stream = raw.stream
    assert again.ask("heartbeat")["code"] == "unknown_stream"
    assert again.open(run=raw.run).items() >= {"seq": 1, "series": 0, "attempt": 0}.items()
    again.store(part(0))
    again.store(part(1))
    assert [record["numel"] for record in own_server.client.records(raw.run)] == [1, 1]


def test_a_failed_commit_is_not_acknowledged_and_its_resend_counts_once(own_server, connect):
    raw = connect(own_server.start())
    raw.open()
    process = psutil.Process(own_server.process.pid)
    unlimited = process.rlimit(resource.RLIMIT_FSIZE)
    # Room for the control store's small commit, and none for the records'.
    process.rlimit(resource.RLIMIT_FSIZE, (1 << 20, unlimited[1]))
    parts = [part(step, step) for step in range(30_000)]
    gap = {"reason": "queue full", "first_step": 0, "last_step": 0, "records": 1}
    raw.send("batch", seq=1, parts=columns(*parts), gaps=[gap])
    wait_for(lambda: own_server.client.health()["status"] == "degraded")
    assert not raw.socket.poll(0)
    process.rlimit(resource.RLIMIT_FSIZE, unlimited)
    assert raw.open()["seq"] == 0
    raw.store(*parts, gaps=[gap])
    assert own_server.client.health()["status"] == "ok"
    assert own_server.client.run(raw.run)["dropped"] == {"queue full": 1}
    assert [r["numel"] for r in own_server.client.records(raw.run, min_step=29_998)] == [1, 1]
