"""Users' SQL gives the API's numbers, and reaches nothing else."""

import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest

import layerwatch
from layerwatch_proto.fields import MEASURES
from layerwatch_proto.parts import COUNTS
from layerwatch_server._store.sql import child, views
from layerwatch_server._store.sql.job import SqlJob
from tests.support.histories import random_part
from tests.support.servers import wait_for
from tests.support.training import ROOT, mlp, sgd, train
from tests.support.wire import part

FIELDS = ["step", "attempt", *COUNTS, *MEASURES]
ENDLESS = "SELECT sum(hash(range)) FROM range(1000000000000000)"


def test_sql_and_series_equal_the_records_wherever_their_parts_lie(connect, client):
    chance, run = random.Random(0), connect().run
    series = [("train", f"layer.{n}", "update", "w") for n in range(4)]
    for start in (0, 25):
        for rank in range(2):
            raw = connect()
            raw.open(series, run=run, rank=rank, world_size=2, start_step=start)
            for first in range(start, start + 30, 10):
                # The last step goes on in the next batch, and some steps have two parts here.
                steps = [*range(first, first + 11), first + 4]
                raw.store(*(random_part(chance, s, n) for s in steps for n in range(4)))
                if rank == 0:
                    client.compact()
    for rank in range(2):
        query = f"SELECT {', '.join(FIELDS)} FROM records WHERE rank = {rank} ORDER BY step, layer"
        expected = [[record[name] for name in FIELDS] for record in client.records(run, rank=rank)]
        assert len(expected) == 56 * 4
        found = client.sql(query, runs=run)["rows"]
        np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-8)
    for field, rank in itertools.product(FIELDS[2:], (0, None)):
        lines = client.frames.series(run, field, rank=rank).sort_values(["step", "layer"])
        np.testing.assert_allclose(
            lines[field], client.frames.records(run, rank=rank)[field], rtol=1e-12
        )


def test_the_views_and_the_manuals_examples(watch, client):
    model = mlp()
    with watch(model, optimizer := sgd(model), config={"lr": 0.5}, tags="t", project="sql") as run:
        train(model, optimizer, 3, run)
        run.log(loss=float("nan"))
    query = """SELECT name, config->>'lr' AS lr, tags, state, to_timestamp(created) > '2020-01-01',
        (SELECT count(*) FROM layers), (SELECT sum(step) FROM metrics), (SELECT rule FROM alerts),
        'nan'::DOUBLE FROM runs; -- the end"""
    assert client.sql(query, runs=run.id)["rows"] == [
        [run.name, "0.5", ["t"], "finished", True, 4, 3, "non_finite", None]
    ]
    manual = (ROOT / "docs/queries.md").read_text()
    for example in manual.split("```sql")[1:]:
        assert len(client.frames.sql(example.partition("```")[0], project="sql"))


def test_every_column_is_documented():
    database, manual = duckdb.connect(), (ROOT / "docs/queries.md").read_text()
    child._load(database, SqlJob("", 1, 1, 100, {}, []))
    for view in views.NAMES:
        (row,) = [line for line in manual.splitlines() if line.startswith(f"| `{view}` |")]
        assert [name for name in database.table(view).columns if f"`{name}`" not in row] == []


def test_rows_are_limited(client):
    found = client.sql("SELECT * FROM range(10000000000)", limit=3)
    assert found == {
        "columns": [{"name": "range", "type": "BIGINT"}],
        "rows": [[0], [1], [2]],
        "truncated": True,
    }
    with pytest.raises(layerwatch.QueryError, match="over 3 rows"):
        client.frames.sql("FROM range(4)", limit=3)


def test_an_error_that_comes_late_is_shown(client):
    late = "SELECT if(i < 3000000, 0, ('x' || i)::INT) FROM range(4000000) t(i) WHERE i % 10 = 0"
    with pytest.raises(layerwatch.QueryError, match="Could not convert"):
        client.sql(late, limit=1_000_000)


def refused(folder):
    return [
        "DELETE FROM runs",
        "WITH d AS (DELETE FROM runs RETURNING *) SELECT * FROM d",
        f"WITH c AS (COPY (SELECT 1) TO '{folder}/out.csv') SELECT 1",
        f"COPY (SELECT 1) TO '{folder}/out.csv'",
        "COMMIT; DROP TABLE runs",
        "SELECT 1; SELECT 2",
        f"ATTACH '{folder}/new.duckdb'",
        "INSTALL httpfs",
        "SET memory_limit = '1TB'",
        "PRAGMA database_list",
        "SHOW ALL TABLES",
        "CALL duckdb_settings()",
        "FROM duckdb_settings()",
        "FROM pg_catalog.pg_settings",
        "FROM information_schema.tables",
        "SELECT current_setting('home_directory')",
        "SELECT 1 WHERE 1 IN (SELECT getenv('HOME'))",
        f"FROM read_blob('{folder}/own.csv')",
        f"FROM '{folder}/own.csv'",
        f"FROM glob('{folder}/*')",
        f"DESCRIBE FROM read_csv('{folder}/own.csv')",
        f"WITH \"{folder}/own.csv\" AS (FROM '{folder}/own.csv') FROM '{folder}/own.csv'",
        "WITH duckdb_tables AS (FROM duckdb_tables) FROM duckdb_tables",
        "WITH RECURSIVE pg_class AS (FROM pg_class UNION ALL FROM pg_class) FROM pg_class",
        "FROM query('FROM _parts')",
        "FROM query_table('_parts')",
        "FROM _parts",
        "SELECT " + "(" * 5000 + "1" + ")" * 5000,
        "",
    ]


def test_nothing_but_a_select_over_the_views_runs(tmp_path):
    (tmp_path / "own.csv").write_text("a\n1\n")
    for query in refused(tmp_path):
        with pytest.raises((duckdb.ParserException, child._RefusedError, RecursionError)):
            print(query, child._answer(SqlJob(query, 10, 10, 100, {}, [])))
    assert [path.name for path in tmp_path.iterdir()] == ["own.csv"]
    assert b"[[1]]" in child._answer(
        SqlJob(
            "WITH RECURSIVE a AS (SELECT 1 UNION FROM a), B AS (FROM a) FROM b", 9, 9, 99, {}, []
        )
    )


def test_files_are_out_of_reach_even_without_the_check(tmp_path, monkeypatch):
    (tmp_path / "own.csv").write_text("a\n1\n")
    monkeypatch.setattr(child, "_check", lambda *_: None)
    for query in (f"FROM read_blob('{tmp_path}/own.csv')", f"COPY (SELECT 1) TO '{tmp_path}/o'"):
        with pytest.raises(duckdb.PermissionException):
            child._answer(SqlJob(query, 10, 10, 100, {}, []))


def test_a_runaway_query_is_stopped_while_ingest_goes_on(own_server, connect):
    client = own_server.configure("[limits]\nsql_seconds = 1").start().client
    (raw := connect(own_server)).open()
    with pytest.raises(layerwatch.QueryError, match="took over 1 seconds"):
        client.sql(ENDLESS)
    assert own_server.sql_processes() == []

    # No other outcome may race with the time limit.
    own_server.reconfigure("[limits]\nsql_seconds = 3600\nsql_memory_mb = 100")
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(client.sql, ENDLESS)
        (query,) = wait_for(own_server.sql_processes)
        try:
            for step in range(10):
                raw.store(part(step))
            assert not endless.done()
        finally:
            query.kill()
        with pytest.raises(layerwatch.QueryError, match="process died"):
            endless.result()

    for greedy in ("SELECT list(range) FROM range(10000000000)", "SELECT repeat('x', 3000000000)"):
        with pytest.raises(layerwatch.QueryError, match="memory"):
            client.sql(greedy)
    with pytest.raises(layerwatch.QueryError, match='"nothing" not found'):
        client.sql("SELECT nothing FROM records")
    assert (own_server.sql_processes(), list((own_server.data / "scratch").iterdir())) == ([], [])
    assert client.sql("SELECT count(*) FROM records")["rows"] == [[10]]


def test_a_query_does_not_wait_for_sealing(own_server, connect):
    own_server.constants["_store.embedded.compaction._SEAL_SECONDS"] = 0
    own_server.constants["_store.parquet.write"] = never_written
    own_server.start()
    for value in range(3):
        (raw := connect(own_server)).open()
        raw.store(part(0, value), part(1, 1.0), part(1, 3.0))
    wait_for(lambda: any(own_server.data.glob("segments/*/*")))
    found = own_server.client.sql("SELECT step, count(*), sum(value) FROM metrics GROUP BY 1")
    own_server.stop(signal.SIGKILL)
    assert sorted(found["rows"]) == [[0, 3, 3], [1, 3, 6]]


def never_written(rows, path):
    threading.Event().wait()
