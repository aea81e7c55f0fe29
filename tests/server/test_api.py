import re

import httpx
import pytest

import layerwatch
from layerwatch_proto import limits
from layerwatch_server._reading import history
from layerwatch_server._store.rows import StreamRow
from tests.support.ports import free_port
from tests.support.training import ROOT
from tests.support.wire import part

SERIES = [
    ("train", "", "output", "0"),
    ("train", "a.0", "output", "0"),
    ("eval", "a.0", "output", "0"),
    ("train", "a.1", "param", "weight"),
    ("train", "b'; DROP TABLE parts; --", "param", "bias"),
    ("train", "", "state", "lr.0"),
]


@pytest.fixture
def filled(connect):
    raw = connect()
    raw.open(SERIES)
    # Out of order, and with two parts to each record.
    for steps in ([2, 0], [1], [0, 1, 2]):
        raw.store(*(part(step, series, series) for step in steps for series in range(len(SERIES))))
    return raw.run


@pytest.mark.parametrize(
    ("query", "series"),
    [
        ("", [0, 1, 2, 3, 4]),
        ("layer=", [0]),
        ("layer=a.*", [1, 2, 3]),
        ("layer=a.0&phase=eval", [2]),
        ("kind=param", [3, 4]),
        ("tensor=weight", [3]),
        ("layer=b%27%3B DROP TABLE parts%3B --", [4]),
        ("layer=A.*", []),
        ("rank=0&attempt=0&layer=", [0]),
        ("rank=1", []),
        ("attempt=1", []),
    ],
)
def test_filters(http, filled, query, series):
    page = http.get(f"/runs/{filled}/records?{query}").json()
    assert [(r["step"], r["mean"]) for r in page["items"]] == [
        (s, n) for s in range(3) for n in series
    ]
    assert page["next"] is None


def pages(http, path, limit):
    found, cursor = [], ""
    while cursor is not None:
        page = http.get(path, params={"limit": limit, "cursor": cursor}).json()
        assert 0 < len(page["items"]) <= limit
        found += page["items"]
        cursor = page["next"]
    return found


@pytest.mark.parametrize("limit", [1, 4, 5, 15])
def test_pages_never_split_or_repeat_a_record(http, client, filled, limit):
    assert pages(http, f"/runs/{filled}/records", limit) == client.records(filled)
    assert {record["numel"] for record in client.records(filled)} == {2}
    assert [step["step"] for step in pages(http, f"/runs/{filled}/steps", limit)] == [0, 1, 2]


def test_runs_and_layers_come_in_pages(http, client, connect):
    runs = [connect() for _ in range(3)]
    for raw in runs:
        raw.open(project="paged")
    layers = [{"name": f"{index}", "type": "Linear", "index": index} for index in range(12)]
    raw.store(layers=layers[::-1])
    assert [each["index"] for each in layers] == [
        int(layer["name"]) for layer in pages(http, f"/runs/{raw.run}/layers", 5)
    ]
    assert [run["id"] for run in pages(http, "/runs", 50)] == [run["id"] for run in client.runs()]
    assert [run["id"] for run in client.runs(project="paged")] == [each.run for each in runs[::-1]]


def test_the_client_follows_pages(connect, client):
    raw = connect()
    raw.open()
    raw.store(*(part(step) for step in range(12_000)))
    assert [record["step"] for record in client.records(raw.run)] == list(range(12_000))


def test_json_never_holds_a_bare_nan(raw, http):
    huge = {"numel": 100, "spread": 1.7e308, "min": -1.7e308, "max": 1.7e308}
    raw.store(part(0, 0.0, **huge), part(0, 1.7e308), part(1, 0.0, nans=1), part(2, 0.0, numel=0))
    response = http.get(f"/runs/{raw.run}/records")
    assert not re.search("NaN|Infinity", response.text)
    overflowing, nan, empty = response.json()["items"]
    assert (overflowing["l2"], overflowing["max"]) == (None, 1.7e308)
    assert (nan["mean"], nan["nans"], empty["std"]) == (None, 1, None)


@pytest.mark.parametrize(
    ("path", "status", "cause"),
    [
        ("/runs/nobody", 404, "'nobody'"),
        ("/runs/nobody/records", 404, "'nobody'"),
        ("/alerts?run=nobody", 404, "'nobody'"),
        ("/nowhere", 404, "Not Found"),
        ("/runs/{}/records?kind=outputs", 422, "`kind`"),
        ("/runs/{}/records?rank=NaN", 422, "`rank`"),
        ("/runs/{}/records?min_step=99999999999999999999", 422, "`min_step`"),
        ("/runs/{}/records?limit=0", 422, "`limit`"),
        ("/runs/{}/records?cursor=zzz", 422, "`cursor`"),
        ("/runs?cursor=1-2", 422, "`cursor`"),
    ],
)
def test_errors_are_problem_details(raw, http, path, status, cause):
    response = http.get(path.format(raw.run))
    assert response.headers["content-type"] == "application/problem+json"
    assert response.status_code == response.json()["status"] == status
    assert cause in response.json()["detail"]


def test_the_clients_errors_say_what_is_wrong(client):
    with pytest.raises(layerwatch.QueryError, match="no run with the id") as missing:
        client.run("nobody")
    assert missing.value.status == 404
    with pytest.raises(layerwatch.QueryError, match="is `layerwatch-server serve` running"):
        layerwatch.Client(f"http://127.0.0.1:{free_port()}").health()
    with pytest.raises(ValueError, match="must look like"):
        layerwatch.Client("127.0.0.1:7766")


def test_the_clients_url_can_come_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("LAYERWATCH_URL", f"{server.url}/")
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    with layerwatch.Client() as client:
        assert client.health()["protocol"] == limits.VERSION


def test_every_route_is_typed_and_documented(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    manual = (ROOT / "docs" / "api.md").read_text()
    assert len(paths) > 8
    for path, operations in paths.items():
        for method, operation in operations.items():
            assert f"`{method.upper()} {path.removeprefix('/api/v1')}`" in manual
            answer = operation["responses"][min(operation["responses"])].get("content", {})
            assert "$ref" in answer.get("application/json", {"schema": "$ref"})["schema"]
            for parameter in operation.get("parameters", []):
                assert parameter["in"] != "query" or f"`{parameter['name']}`" in manual


def store_on_ranks(connect, placements, parts):
    run = connect().run
    for rank, (placement, own) in enumerate(zip(placements, parts, strict=True)):
        raw = connect()
        series = [("train", "", "param", "weight", *placement)]
        raw.open(series, run=run, rank=rank, world_size=len(parts), launch="one-launch")
        raw.store(*own)
    return run


def test_ranks_merge_by_shard_and_count_one_replica(connect, client):
    placements = [(0, 2), (1, 2), (0, 2), (1, 2)]
    parts = [[part(0, 1.0), part(1, 1.0)], [part(0, 3.0)], [part(0, 99.0), part(1, 1.0)], []]
    run = store_on_ranks(connect, placements, parts)
    merged = [(r["numel"], r["mean"], r["rank"], r["complete"]) for r in client.records(run)]
    assert merged == [(2, 2.0, None, True), (1, 1.0, None, False)]
    assert [(r["mean"], r["rank"]) for r in client.records(run, rank=2)] == [(99.0, 2), (1.0, 2)]


def test_ranks_that_may_hold_slices_are_replicas_only_where_they_agree(connect, client):
    parts = [[part(0, 1.0), part(1, 1.0)], [part(0, 1.0), part(1, 3.0)]]
    run = store_on_ranks(connect, [(0, 1, True)] * 2, parts)
    assert [(r["numel"], r["mean"]) for r in client.records(run)] == [(1, 1.0), (2, 2.0)]


def stream(outcome, last_seen=0.0, rank=0, world_size=3):
    return StreamRow(
        1, "", 1, 0, None, rank, world_size, 0, "{}", 0.0, last_seen, 0, None, 0, outcome, "", None
    )


@pytest.mark.parametrize(
    ("streams", "now", "state"),
    [
        ([stream(None)], 60, "running"),
        ([stream(None)], 61, "lost"),
        ([stream(None, last_seen=500)], 501, "running"),
        ([stream("finished")], 999, "finished"),
        ([stream("finished"), stream(None, rank=1)], 1, "running"),
        ([stream("finished"), stream(None, rank=1)], 999, "lost"),
        ([stream("preempted"), stream("failed", rank=1), stream(None, rank=2)], 1, "failed"),
        ([stream("failed", world_size=1), stream(None, rank=1, world_size=1)], 1, "running"),
    ],
)
def test_a_runs_state(streams, now, state):
    assert history.state(streams, now) == state


def test_a_heartbeat_keeps_a_run_alive(raw, client):
    before = client.run(raw.run)["last_seen"]
    raw.ask("heartbeat")
    assert client.run(raw.run)["last_seen"] > before
