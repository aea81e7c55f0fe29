"""What the server does about a folder that is copied, torn, mixed up, damaged or out of room."""

import json
import multiprocessing
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing

import duckdb
import httpx
import pytest

import layerwatch
from layerwatch._transport import batch_log
from layerwatch_proto.messages import Gap
from layerwatch_server._errors import StartupError
from layerwatch_server._store import control_batches
from layerwatch_server._store.embedded.store import EmbeddedRecords
from layerwatch_server._store.folder import open_folder
from layerwatch_server._store.sqlite import SqliteDatabase
from tests.support.counting import impatient
from tests.support.folders import Job, Past, assert_right_or_named, flip, serving
from tests.support.marks import full
from tests.support.servers import Server, command, refusal_to_start, wait_for
from tests.support.training import mlp
from tests.support.wire import columns, part

pytestmark = pytest.mark.usefixtures(impatient.__name__)
LOST = "lost by the server"
BLOBS = ["CREATE TABLE t (x BLOB)"]


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    return Past(tmp_path_factory.mktemp("past"))


@pytest.fixture
def stopped(past, tmp_path):
    return past.copy("stopped", tmp_path / "copy")


def run_command(*arguments, code=0):
    result = command("layerwatch_server", *arguments, code=code)
    return result.stdout + result.stderr


def refusal(data):
    with pytest.raises(StartupError) as raised, open_folder(data):
        pass
    return str(raised.value)


def gaps(client, run):
    found = client.run(run)["gaps"]
    return [(g["reason"], g["first_step"], g["last_step"], g["records"]) for g in found]


def test_after_a_clean_stop_the_databases_alone_are_the_whole_folder(past, stopped):
    assert [*stopped.glob("*wal"), *stopped.glob("*-shm")] == []
    for extra in [*stopped.glob("sum.*"), stopped / "reserve"]:
        extra.unlink()
    with serving(stopped) as server:
        assert [job.read(server.client) for job in past.jobs] == [job.sent for job in past.jobs]


@pytest.mark.parametrize("older", [None, "first stop", "before the last batches"])
def test_a_catalogue_that_is_behind_is_refused_without_its_sum_too(past, stopped, older):
    for path in stopped.glob("*control*"):
        path.unlink()
    for path in (past.root / older / "data").glob("*control*") if older else ():
        shutil.copy(path, stopped)
    assert "control.sqlite has never seen" in refusal(stopped)


@pytest.mark.parametrize("name", ["access", "control"])
def test_an_older_database_is_refused_with_all_files_of_its_name(past, stopped, name):
    for path in (past.root / "before the last batches" / "data").glob(f"{name}*"):
        shutil.copy(path, stopped)
    assert f"{name}.sqlite" in refusal_to_start(stopped)


def test_copies_that_went_their_own_ways_do_not_mix(past, stopped, tmp_path):
    """Both have a fifth run and a fifth stream, with as many batches."""
    twin = past.copy("stopped", tmp_path / "twin")
    for data, job in ((stopped, Job(5, "ours", "one")), (twin, Job(6, "theirs", "two"))):
        with serving(data) as server:
            job.send(server, 1)
    shutil.copy(twin / "records.duckdb", stopped)
    assert "has never seen" in refusal(stopped)


def test_the_checksum_follows_commits_through_checkpoints_and_shrinking(tmp_path):
    path, schema, chance = tmp_path / "a.sqlite", BLOBS, random.Random(0)
    with closing(SqliteDatabase(path, schema, is_sole_writer=True)) as database:
        for turn in range(60):
            database.execute(
                "INSERT INTO t VALUES (?)", chance.randbytes(chance.randrange(600_000))
            )
            if turn % 7 == 6:
                database.execute("DELETE FROM t WHERE rowid % 3 = ?", turn % 3)
                with pytest.raises(ZeroDivisionError), database.transaction():
                    database.execute("INSERT INTO t VALUES (?)", bytes(3_000_000)).rowcount / 0
            if turn % 20 == 19:
                killed = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-{turn}"))
                SqliteDatabase(killed / path.name, schema, is_sole_writer=turn > 20).close()
    flip(path, path.stat().st_size // 2)
    with pytest.raises(StartupError, match=r"a\.sqlite is damaged.*delete sum\.a"):
        SqliteDatabase(path, schema, is_sole_writer=True)


def keep_writing(path, seed, ready):
    database, chance = SqliteDatabase(path, BLOBS, is_sole_writer=True), random.Random(seed)
    ready.set()
    while True:
        database.execute("INSERT INTO t VALUES (?)", chance.randbytes(chance.randrange(300_000)))
        database.execute("DELETE FROM t WHERE rowid % 5 = ?", chance.randrange(40))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_kill_makes_a_sound_database_look_damaged(tmp_path):
    path, chance, context = tmp_path / "a", random.Random(0), multiprocessing.get_context("fork")
    for seed in range(100):
        writer = context.Process(target=keep_writing, args=(path, seed, ready := context.Event()))
        writer.start()
        try:
            assert ready.wait(60)
            time.sleep(chance.uniform(0, 0.1))
        finally:
            writer.kill()
            writer.join()
    with closing(SqliteDatabase(path, BLOBS)) as database:
        assert database.execute("SELECT count(*) FROM t").fetchone()[0]


def test_an_edit_by_another_program_is_taken_once_its_sum_is_deleted(stopped):
    with closing(sqlite3.connect(stopped / "control.sqlite", isolation_level=None)) as control:
        control.execute("UPDATE runs SET project = 'other' WHERE id = 'a'")
    assert "delete sum.control" in refusal(stopped)
    (stopped / "sum.control").unlink()
    with open_folder(stopped) as stores:
        assert stores.control.runs.find("a").project == "other"


def test_a_gap_closes_as_far_as_the_job_can_send_its_records_again(own_server, connect):
    raw = connect(own_server.start())
    raw.open()
    raw.store(part(0))
    own_server.stop()
    raw.socket.close()
    again = connect(own_server.start())
    again.stream, again.seq = raw.stream, 1
    again.open(run=raw.run)
    for first in (10, 20, 30, 40):
        again.store(part(first), part(first + 5))
    own_server.stop(signal.SIGKILL)
    (own_server.data / "records.duckdb.wal").unlink()
    client, last = own_server.start().client, connect(own_server)
    assert gaps(client, raw.run) == [(LOST, 10, 45, 8)]
    assert "records.duckdb lacks 8 records of steps 10 to 45" in own_server.log.read_text()
    last.stream, last.seq = raw.stream, 2
    assert last.open(run=raw.run)["seq"] == 1
    # As the first release's client says it, which knows neither the steps nor the count.
    last.store(
        first_seq=2, gaps=[{"reason": LOST, "first_step": 45, "last_step": 45, "records": 0}]
    )
    last.store(part(30), part(35))
    last.store(part(40), part(45))
    assert gaps(client, raw.run) == [(LOST, 10, 25, 4)]
    own_server.stop()
    assert gaps(own_server.start().client, raw.run) == [(LOST, 10, 25, 4)]


@pytest.mark.full
def test_a_gap_is_true_when_its_batches_are_no_longer_noted_one_by_one(own_server):
    own_server.constants |= {f"_store.control_batches.{n}": 2 for n in ("_KEPT", "_FOLDED_AT_ONCE")}
    job = Job(1, "a", "one").send(own_server.start(), 2)
    own_server.stop()
    job.send(own_server.start(), 7)
    own_server.stop(signal.SIGKILL)
    (own_server.data / "records.duckdb.wal").unlink()
    assert assert_right_or_named(own_server.start().client, job) == 140
    own_server.stop()
    with open_folder(own_server.data) as stores:
        assert stores.control.batches.older([1]) == [control_batches.BatchRow(1, 6, 0, 59, 120)]


def test_after_a_restore_a_running_job_has_a_true_gap(
    own_server, watch, connect, tmp_path, notices
):
    run, older = watch(mlp(), server=own_server.start().address), connect(own_server)

    def log(steps):
        for step in steps:
            run.set_step(step)
            run.log(first=step, second=step)
            assert step % 50 or run.flush()
        assert run.flush()

    log(range(100))
    older.open()
    older.store(*map(part, range(100)))
    run_command("backup", tmp_path / "backup", "--data", own_server.data)
    log(range(100, 300))
    older.store(part(100, 0.0, nans=1), *map(part, range(101, 300)))
    (alert,) = own_server.client.alerts()
    own_server.stop(signal.SIGKILL)
    shutil.rmtree(own_server.data)
    run_command("restore", tmp_path / "backup", "--data", own_server.data)
    client, again = own_server.start().client, connect(own_server)
    log(range(300, 310))
    run.close()
    assert gaps(client, run.id) == [(LOST, 100, 299, 400)]
    assert len(client.records(run.id)) == 220
    again.stream, again.seq = older.stream, 1
    again.open(run=older.run)
    again.store(
        first_seq=2, gaps=[{"reason": LOST, "first_step": 299, "last_step": 299, "records": 0}]
    )
    assert gaps(client, older.run) == [(LOST, 100, 299, 0)]
    again.store(part(300, 0.0, nans=1))
    assert client.alerts()[0]["id"] > alert["id"]


def test_a_client_remembers_what_each_batch_held_in_little_memory():
    log, chance = batch_log.BatchLog(), random.Random(0)
    batches = [(3 * n, 3 * n + 3, chance.choice([0, 500, 520])) for n in range(20_000)]
    for batch in batches:
        log.add(*batch)
    for first, last in [(1, 20_000), (4096, 4107), (4097, 9000), (19_990, 20_000)]:
        firsts, lasts, counts = zip(*(b for b in batches[first - 1 : last] if b[2]), strict=True)
        assert log.gaps("why", first, last) == [Gap("why", min(firsts), max(lasts), sum(counts))]
    assert sum(map(len, log._packed)) < 4 * len(batches)


def test_damage_is_named_stays_with_its_run_and_ends_when_the_file_is_back(past, stopped, tmp_path):
    (a, b, _), (path,) = past.jobs, stopped.glob("segments/3/*")
    name, sound = path.relative_to(stopped).as_posix(), path.read_bytes()
    with serving(stopped) as server:
        client = server.client
        assert "is sound: 3 runs, with 330 parts" in run_command("check", "--data", stopped)
        path.write_bytes(sound[:-9])
        (line,) = wait_for(lambda: client.health()["damage"])
        assert line.startswith(f"run 'b': {name} has")
        assert line.endswith("so 40 records of steps 0 to 19 cannot be read")
        assert client.health()["status"] == "degraded"
        assert "layerwatch_damaged_files 1.0" in httpx.get(f"{server.url}/metrics").text
        assert assert_right_or_named(client, b, name) == 40
        assert f'run="b" file="{name}"' in server.log.read_text()
        assert (a.read(client), client.run("a")["gaps"]) == (a.sent, [])
        assert len(b.read(client, min_step=20)) == 90
        with pytest.raises(layerwatch.QueryError, match=name):
            client.export("b", tmp_path / "b.csv")
        counts = "SELECT run_id, count(*) FROM records GROUP BY 1 ORDER BY 1"
        answer = client.sql(counts)
        assert (answer["rows"], answer["damage"]) == ([["a", 100], ["b", 90], ["c", 100]], [line])
        assert "damage" not in client.sql(counts, project="one")
        assert line in run_command("check", "--data", stopped, code=1)
        assert line in run_command("backup", tmp_path / "backup", "--data", stopped, code=1)
        assert list((tmp_path / "backup").iterdir()) == []
        client.compact()
        assert client.health()["upkeep_error"] is None
        path.write_bytes(sound)
        wait_for(lambda: not client.run("b")["gaps"])
        assert (b.read(client), client.health()["status"]) == (b.sent, "ok")


def test_another_runs_segment_is_not_read_in_a_missing_ones_place(past, stopped):
    (ours,), (theirs,) = stopped.glob("segments/3/*"), stopped.glob("segments/1/*")
    shutil.copy(theirs, ours)
    assert f"run 'b': segments/3/{ours.name}" in run_command("check", "--data", stopped, code=1)


def test_a_catalogue_that_is_damaged_under_a_running_server_fails_its_backup(stopped, tmp_path):
    with serving(stopped):
        path = stopped / "control.sqlite"
        flip(path, path.read_bytes().index(b"renamed"))
        for arguments in (["backup", tmp_path / "backup"], ["check"]):
            assert f"{path} is damaged" in run_command(*arguments, "--data", stopped, code=1)


def test_a_join_that_the_log_has_lost_is_made_again(own_server):
    job = Job(1, "a", "one").send(own_server.start(), 1)
    own_server.stop()
    data = own_server.data
    with closing(EmbeddedRecords(data)) as store:
        store._compaction.seal()
    job.send(own_server.start(), 1)
    own_server.stop()
    with closing(EmbeddedRecords(data)) as store:
        store._compaction.seal()
    before = (data / "records.duckdb").read_bytes()
    with closing(EmbeddedRecords(data)) as store:
        store.compact(lambda: False, "all")
    (data / "records.duckdb").write_bytes(before)
    assert [path.name for path in data.glob("segments/1/*")] == ["3.parts.parquet"]
    assert assert_right_or_named(own_server.start().client, job) == 0


@pytest.mark.parametrize("harm", [*full("segment", "database"), "both"])
def test_a_repair_keeps_what_is_sound_and_leaves_true_gaps(past, stopped, tmp_path, harm):
    if harm != "database":
        flip(next(stopped.glob("segments/1/*")), 100)
    if harm != "segment":
        flip(stopped / "records.duckdb", 10)
        assert "check --repair" in refusal_to_start(stopped)
    assert "is sound" in run_command("check", "--repair", "--data", stopped)
    run_command("backup", tmp_path / "backup", "--data", stopped)
    with serving(stopped) as server:
        missing = [assert_right_or_named(server.client, job) for job in past.jobs]
        assert server.client.health()["status"] == "ok"
    assert (
        missing == {"segment": [100, 0, 0], "database": [0, 90, 100], "both": [100, 90, 100]}[harm]
    )


def test_a_repair_does_not_trust_a_new_catalogue(stopped):
    for path in [*stopped.glob("*control*"), stopped / "records.duckdb"]:
        path.unlink()
    assert "has never seen" in run_command("check", "--repair", "--data", stopped, code=1)
    assert len(list(stopped.glob("segments/*/*"))) == 2


def test_nothing_of_a_deleted_run_stays(stopped):
    with duckdb.connect(stopped / "records.duckdb", read_only=True) as records:
        streams = records.execute("SELECT DISTINCT stream FROM watermarks ORDER BY 1").fetchall()
    assert streams == [(1,), (3,), (4,)]
    with closing(sqlite3.connect(stopped / "control.sqlite")) as control:
        for query in ("SELECT stream FROM batches", "SELECT run FROM run_bytes"):
            assert set(control.execute(query)) == set(streams)


def fill(path):
    with path.open("ab", buffering=0) as file:
        while shutil.disk_usage(path).free:
            file.write(bytes(4096))


@pytest.mark.parametrize("stop", [signal.SIGKILL, *full(signal.SIGTERM)])
def test_with_no_byte_left_the_server_starts_and_deletes(small_disk, tmp_path, connect, stop):
    server, chance = Server(small_disk / "data"), random.Random(0)
    server.log = tmp_path / "log"
    try:
        big = connect(server.start())
        big.open()
        for first in range(0, 90_000, 30_000):
            big.store(*(part(step, chance.random()) for step in range(first, first + 30_000)))
            if first == 30_000:
                server.client.compact()
        big.finish()
        kept = Job(1, "kept", "one").send(server, 2)
        fill(small_disk / "filler")
        server.stop(stop)
        fill(small_disk / "filler")
        client = server.start().client
        assert kept.read(client) == kept.sent
        fill(small_disk / "filler")
        before = stored_bytes(server.data)
        client.delete(big.run)
        wait_for(lambda: not (server.data / "segments/1").exists())
        wait_for(lambda: stored_bytes(server.data) < before - 1_500_000)
        assert kept.read(client) == kept.sent
    finally:
        assert server.stop() == 0


def stored_bytes(data):
    usage = shutil.disk_usage(data)
    return usage.used - sum(p.stat().st_size for p in (data / "reserve", data.parent / "filler"))


@pytest.mark.parametrize("what", ["calls", "gaps", "events"])
def test_what_is_no_record_counts_in_the_quota_too(server, connect, what):
    raw, project = connect(), f"quota of {what}"
    raw.open(project=project)

    def used():
        (own,) = (each for each in server.client.projects() if each["name"] == project)
        assert own["parts"] == 0
        return own["bytes"]

    before, text = used(), "x" * 500
    call = {"number": 0, "label": text, "reason": "odd", "score": 2.0, "parts": columns(part(0))}
    content = {
        "calls": {"calls": [call] * 20},
        "gaps": {"gaps": [{"reason": text, "first_step": 0, "last_step": 0, "records": 1}] * 20},
        "events": {"checks": [{"check": "c", "state": "firing", "step": 0, "message": 4 * text}]},
    }
    raw.store(**content[what])
    assert used() - before > len(json.dumps(4 * text)) * (1 if what == "events" else 5)
    server.client.delete(raw.finish())
