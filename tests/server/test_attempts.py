"""What an attempt hides, and in which order attempts stand."""

import json
import sqlite3
import time
from contextlib import closing, contextmanager

import pytest

from tests.support.wire import part


@pytest.fixture
def attempt(connect):
    def store(run, steps, server=None, **hello):
        raw = connect(server)
        raw.open(run=run or raw.run, **hello)
        if steps:
            raw.store(*(part(step) for step in steps))
        return raw.finish()

    return store


@contextmanager
def edited(server):
    (server.data / "sum.control").unlink()
    with closing(sqlite3.connect(server.data / "control.sqlite")) as database, database:
        yield database


def history(client, run):
    return [(record["step"], record["attempt"]) for record in client.records(run)]


def stretch(attempt, first, last):
    return {"attempt": attempt, "first_step": first, "last_step": last}


def test_an_attempt_hides_from_the_first_step_that_it_records(attempt, client):
    run = attempt(None, range(6), config='{"lr": 1}')
    attempt(run, [], config='{"lr": 2}')
    assert history(client, run) == [(step, 0) for step in range(6)]
    attempt(run, [4, 5, 6], config='{"lr": 3}')
    attempt(run, [2], start_step=1)
    assert history(client, run) == [(0, 0), (1, 0), (2, 3)]
    rows = client.sql("SELECT step, attempt FROM metrics ORDER BY step", runs=[run])["rows"]
    assert list(map(tuple, rows)) == history(client, run)
    shown = client.run(run)
    assert (shown["last_step"], shown["config"]) == (2, {"lr": 3})
    assert shown["attempts"] == client.attempts(run)
    facts = ("start_step", "first_step", "last_step", "config", "hides")
    assert [tuple(map(each.get, facts)) for each in shown["attempts"]] == [
        (0, 0, 5, {"lr": 1}, []),
        (0, None, None, {"lr": 2}, []),
        (0, 4, 6, {"lr": 3}, [stretch(0, 4, 5)]),
        (1, 2, 2, {}, [stretch(0, 2, 3), stretch(2, 4, 6)]),
    ]


def test_an_attempt_that_arrives_late_keeps_each_config_in_its_place(attempt, client):
    run = attempt(None, [2, 3], config='{"n": 2}', started=2000.0)
    attempt(run, [0, 1, 2], config='{"n": 1}', started=1000.0, relayed=True)
    assert history(client, run) == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert [each["config"] for each in client.attempts(run)] == [{"n": 1}, {"n": 2}]
    assert client.run(run)["config"] == {"n": 2}


@pytest.mark.parametrize("sender", ["another", "the same", "the spool"])
def test_attempts_keep_their_order_when_the_servers_clock_goes_back(own_server, attempt, sender):
    def hello(pid):
        now = time.time()
        return {"started": now, "sent": now, "environment": {"host": "node", "pid": pid}}

    run = attempt(None, [0, 1], own_server.start(), **hello("1"))
    own_server.stop()
    with edited(own_server) as database:
        database.execute(
            "UPDATE streams SET started = started + 3600, last_seen = last_seen + 3600"
        )
    second = hello("1" if sender == "the same" else "2") | {"relayed": sender == "the spool"}
    attempt(run, [1, 2], own_server.start(), **second)
    assert history(own_server.client, run) == [(0, 0), (1, 1), (2, 1)]


def test_an_older_folders_attempts_hide_only_from_their_first_records(own_server, attempt):
    run = attempt(None, range(4), own_server.start())
    attempt(run, [3, 4], own_server)
    own_server.stop()
    # As the migration leaves it.
    with edited(own_server) as database:
        database.execute("UPDATE streams SET first_step = start_step")
        database.execute("INSERT INTO unchecked_streams SELECT number FROM streams")
    assert history(own_server.start().client, run) == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1)]


def test_a_config_is_stored_and_served_masked(own_server, attempt):
    config = json.dumps({"hf_token": "hunter2x", "pad_token": "<pad>"})
    own_server.start()
    old, new = (attempt(None, [0], own_server, config=config) for _ in range(2))
    own_server.stop()
    assert not any(b"hunter2x" in path.read_bytes() for path in own_server.data.glob("control*"))
    # As a server stored it that did not mask.
    with edited(own_server) as database:
        database.execute("UPDATE runs SET config = ? WHERE id = ?", (config, old))
        database.execute("UPDATE configs SET config = ?", (config,))
    client = own_server.start().client
    answers = [client.runs(), client.run(old), client.diff(old, new), client.sql("FROM runs")]
    assert "hunter2x" not in str(answers)
    assert client.run(old)["config"] == {"hf_token": "***", "pad_token": "<pad>"}
    assert client.runs(config="hf_token=hunter2x") == []
