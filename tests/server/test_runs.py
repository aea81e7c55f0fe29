"""Finding, renaming, tagging and deleting runs."""

import json
import secrets
import sqlite3
from contextlib import closing

import pytest

import layerwatch
from tests.support.servers import wait_for
from tests.support.training import batch, mlp, sgd, train
from tests.support.wire import RawClient, part

RUNS = {
    "base": ({"lr": 0.001, "opt": {"name": "adam"}, "amp": True}, ["good", "big"], "a", 30),
    "fast": ({"lr": 0.1, "opt": {"name": "sgd"}, "amp": 1}, ["big"], "b", 10),
    "Fancy": ({"lr": 3e-4, "opt": {"name": "adam"}, "seed": "7"}, [], "a", 20),
    "bare": ({}, ["good"], None, None),
}


@pytest.fixture(scope="module")
def project(server):
    name = secrets.token_hex(4)
    for label, (config, tags, owner, step) in RUNS.items():
        raw = RawClient(server.address)
        raw.open(project=name, name=label, config=json.dumps(config), tags=tags, owner=owner)
        raw.store(step=step, end={"outcome": "failed" if label == "fast" else "finished"})
        raw.socket.close()
    return name


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({}, "bare Fancy fast base"),
        ({"name": "ba*"}, "bare base"),
        ({"owner": "a"}, "Fancy base"),
        ({"tag": "good"}, "bare base"),
        ({"tag": ["good", "big"]}, "base"),
        ({"state": "failed"}, "fast"),
        ({"state": ["failed", "finished"], "tag": "big"}, "fast base"),
        ({"config": "lr<0.01"}, "Fancy base"),
        ({"config": ["lr >= 1e-3", "opt.name=adam"]}, "base"),
        ({"config": "lr=.1"}, "fast"),
        ({"config": "opt.name!=adam"}, "bare fast"),
        ({"config": "amp=True"}, "base"),
        ({"config": "seed=7"}, "Fancy"),
        ({"config": {"lr": 3e-4, "opt.name": "adam"}}, "Fancy"),
        ({"config": {"opt": {"name": "sgd"}}}, "fast"),
        ({"sort": "name"}, "bare base Fancy fast"),
        ({"sort": "-last_step"}, "base Fancy fast bare"),
        ({"sort": "config.lr"}, "Fancy base fast bare"),
        ({"sort": "-config.lr", "owner": "a"}, "base Fancy"),
        ({"sort": "created"}, "base fast Fancy bare"),
    ],
)
def test_filters_and_orders(client, project, filters, names):
    assert [run["name"] for run in client.runs(project=project, **filters)] == names.split()


@pytest.mark.parametrize("order", [{}, {"sort": "name"}])
def test_pages_of_a_filtered_list(http, project, order):
    query, found = {"project": project, "owner": "a", "limit": 1, "cursor": ""} | order, []
    while query["cursor"] is not None:
        page = http.get("/runs", params=query).json()
        found, query["cursor"] = found + [run["name"] for run in page["items"]], page["next"]
    assert found == (["base", "Fancy"] if order else ["Fancy", "base"])


@pytest.mark.parametrize(
    ("filters", "cause"),
    [
        ({"config": "lr"}, "is not like"),
        ({"config": "lr<x"}, "needs a number"),
        ({"sort": "x"}, "`sort`"),
    ],
)
def test_a_wrong_filter_is_named(client, filters, cause):
    with pytest.raises(layerwatch.QueryError, match=cause):
        client.runs(**filters)


def test_runs_as_a_frame(client, project):
    frame = client.frames.runs(project=project, owner="a")
    assert frame[["name", "config.lr", "config.opt.name"]].to_numpy().tolist() == [
        ["Fancy", 3e-4, "adam"],
        ["base", 1e-3, "adam"],
    ]
    assert client.frames.runs(project="none such").empty


def test_without_tokens_the_owner_is_the_login_name(watch, client, monkeypatch):
    monkeypatch.setenv("LOGNAME", "someone")
    assert (run := watch(mlp())).flush()
    assert client.run(run.id)["owner"] == "someone"


def test_a_rename_and_tags_reach_the_rules_of_a_live_run(connect, client):
    raw, project = connect(), secrets.token_hex(4)
    raw.open(project=project, tags=["old", "kept"])
    client.put_rule("high", project=project, tags=["watched"], kind="metric", above=5)
    raw.store(part(0, 9.0), part(1, 9.0))
    assert client.alerts(raw.run) == []
    assert client.rename(raw.run, "=new")["name"] == "=new"
    assert client.tag(raw.run, "watched", remove="old")["tags"] == ["kept", "watched"]
    raw.store(part(2, 9.0), part(3, 9.0))
    event = next(client.follow_alerts(raw.run, after=0))["alert"]
    assert (event["rule"], event["run_name"]) == ("high", "=new")
    raw.open(project=project, tags=["old"])
    assert client.run(raw.run).items() >= {"name": "=new", "tags": ["kept", "watched"]}.items()
    with pytest.raises(layerwatch.QueryError, match="at most 64 tags"):
        client.tag(raw.run, map(str, range(64)))


def test_a_deleted_run_leaves_nothing_and_frees_its_id(own_server, connect):
    client, (kept, doomed) = own_server.start().client, (connect(own_server) for _ in range(2))
    for raw in (kept, doomed):
        raw.open()
        raw.store(part(0, 0.0, nans=1), part(1))
    client.compact()
    for raw in (kept, doomed):
        raw.store(part(2))
    with pytest.raises(layerwatch.QueryError, match="still running") as refusal:
        client.delete(doomed.run)
    assert refusal.value.status == 409
    client.delete(doomed.finish())
    assert (
        [run["id"] for run in client.runs()] == [a["run_id"] for a in client.alerts()] == [kept.run]
    )
    assert doomed.ask("heartbeat")["code"] == "unknown_stream"

    with closing(sqlite3.connect(own_server.data / "control.sqlite")) as control:
        wait_for(lambda: not control.execute("SELECT * FROM deleted_runs").fetchall())
        assert control.execute("PRAGMA foreign_key_check").fetchall() == []
    assert [path.name for path in (own_server.data / "segments").iterdir()] == ["1"]
    again = connect(own_server)
    assert again.open(run=doomed.run)["attempt"] == 0
    assert (client.records(doomed.run), len(client.records(kept.run))) == ([], 3)


def test_runs_are_found_by_the_start_of_their_id_and_count_their_alerts(watch, client):
    with watch(model := mlp(), optimizer := sgd(model)) as run:
        train(model, optimizer, 1, inputs=lambda step: batch(step) / 0)
    (found,) = client.runs(id_prefix=run.id[:-1])
    assert (found["id"], found["firing_at_end"]["critical"]) == (run.id, 1)
    assert client.runs(id_prefix=run.id[1:]) == []
    assert client.alerts(order="desc")[0]["run_id"] == run.id
    assert (len(client.steps(run.id, rank=0)), client.steps(run.id, rank=1)) == (1, [])
    assert (len(client.layers(run.id, attempt=0)), client.layers(run.id, attempt=1)) == (4, [])
