"""A server on ClickHouse against one on DuckDB, whose answers the other tests hold to be right."""

import shutil
from contextlib import contextmanager

import pytest

import layerwatch
from tests.support import histories
from tests.support.servers import Server, command, wait_for
from tests.support.stores import every_kind

THINNING = "[storage]\nthin_after_days = 0"


@contextmanager
def serving(data, store="duckdb", config=None):
    server = Server(data, flags=["--store", store])
    try:
        yield (server.configure(config) if config else server).start()
        assert server.client.health()["rule_errors"] == {}
    finally:
        assert server.stop() == 0
    assert "Traceback" not in server.log.read_text()


def fill(server, spool):
    histories.sync(spool, server.address, server.data.with_suffix(".spool"))
    histories.send_made_up_runs(server.address)


def answers(server):
    return histories.answers(server.client, server.data.parent)


def thinned_answers(data, store="duckdb"):
    with serving(data, store, THINNING) as server:
        wait_for(lambda: all(run["thinned"] for run in server.client.runs()), 120)
        return answers(server)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for question, answer in expected.items():
        assert found[question] == answer, question


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A stopped server on DuckDB, with its `answers`, and those once it is `thinned`."""
    folder = tmp_path_factory.mktemp("original")
    histories.spool_real_run(folder / "spool")
    with serving(folder / "data") as server:
        fill(server, folder / "spool")
        server.spool, server.answers = folder / "spool", answers(server)
    server.thinned = thinned_answers(shutil.copytree(server.data, folder / "thinned"))
    return server


def test_the_histories_hold_the_hard_cases(original):
    found, ranks = original.answers, original.answers["ranks: records"]
    assert {(r["attempt"], r["complete"]) for r in ranks} == {(0, True), (1, True), (1, False)}
    assert any(r["nans"] for r in ranks)
    assert any(r["mean"] is None for r in found["real: records"])
    assert found["ranks: records of the first attempt"]
    assert found["histograms"]["steps"] == [0, 20, 40]
    # The input without one finite value has no sketch.
    assert (found["empty: records"], found["real: inputs"][0]["calls"]) == ([], 59)
    assert 333 in found["long: series"][0]["steps"]
    assert 99 in [r["mean"] for r in original.thinned["long: records"]]
    assert len(original.thinned["long: records"]) < len(found["long: records"]) == 601


@pytest.mark.full
def test_through_restarts_backups_retention_and_deletion(
    original, new_store, clickhouse_kind, tmp_path
):
    data, store = tmp_path / "data", new_store(clickhouse_kind)
    with serving(data, store) as server:
        fill(server, original.spool)
        assert_same(answers(server), original.answers)
        command("layerwatch_server", "backup", tmp_path / "backup", "--data", data)
    assert not (data / "records.duckdb").exists()
    command("layerwatch_server", "restore", tmp_path / "backup", "--data", tmp_path / "restored")
    with serving(tmp_path / "restored") as server:
        assert_same(answers(server), original.answers)
    assert_same(thinned_answers(data, store), original.thinned)
    with serving(data, store) as server:
        server.client.delete("ranks")
        server.client.compact()
        left = answers(server)
        assert server.client.sql("SELECT DISTINCT run_id FROM records ORDER BY 1")["rows"] == [
            ["long"],
            ["real"],
        ]
    assert all(left[key] == original.thinned[key] for key in left if ": " in key)


def test_after_a_move(original, new_store, clickhouse_kind, tmp_path):
    data, store = shutil.copytree(original.data, tmp_path / "data"), new_store(clickhouse_kind)
    said = command("layerwatch_server", "move", "--data", data, "--store", store).stdout
    assert f"{original.answers['projects'][0]['parts']:,} parts of records, of 4 runs" in said
    (data / "records.duckdb").unlink()
    with serving(data, store) as server:
        assert_same(answers(server), original.answers)


@pytest.mark.parametrize("kind", every_kind("chdb"))
def test_users_sql_keeps_to_its_limits_and_its_projects(store_server, connect):
    store_server.flags.append("--auth")
    store_server.configure("[limits]\nsql_seconds = 3600\nsql_memory_mb = 64")
    tokens = {project: store_server.token("write", project) for project in ("mine", "theirs")}
    store_server.start()
    for project, token in tokens.items():
        (raw := connect(store_server, token)).open(project=project)
        raw.store(*map(histories.part, range(5)))
    client = layerwatch.Client(store_server.url, tokens["mine"])
    found = client.sql("SELECT project, step FROM records ORDER BY step", limit=2)
    assert (found["rows"], found["truncated"]) == ([["mine", 0], ["mine", 1]], True)
    assert client.sql("SELECT count(*) FROM metrics")["rows"] == [[5]]
    for query, cause in {
        "FROM layerwatch.parts": "not among the views",
        "FROM read_parquet('scratch/*/*'), records": "not allowed",
        "DELETE FROM records": "only a SELECT",
        "SELECT list(range) FROM records, range(1000000000)": "memory",
    }.items():
        with pytest.raises(layerwatch.QueryError, match=cause):
            client.sql(query)
    # Only now, so that no other outcome races with the time limit.
    store_server.reconfigure("[limits]\nsql_seconds = 1")
    with pytest.raises(layerwatch.QueryError, match="over 1 seconds"):
        client.sql("SELECT count(*) FROM records, range(1000000000000000)")
    assert list(store_server.data.glob("scratch/*")) == []
