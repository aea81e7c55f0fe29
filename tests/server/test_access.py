"""With `--auth`, nothing shows or changes another project's data, on either port."""

import json
import os
import re
import stat
from types import SimpleNamespace

import httpx
import pytest

import layerwatch
from layerwatch._transport import connection
from tests.support.marks import full_rows
from tests.support.proxy import Proxy
from tests.support.servers import Server, command, refusal_to_start, wait_for
from tests.support.training import mlp
from tests.support.wire import RawClient, columns, part

SECRET = "s3cret"
NAN = {"nans": 1, "mean": 0, "min": 0, "max": 0, "abs_mean": 0}
RULE = {"kind": "metric", "field": "mean", "above": 1e9}
CONFIG = f"""
[[destinations]]
name = "{SECRET}-hook"
type = "slack"
url = "URL"
projects = ["{SECRET}"]
severity = "critical"
wait_seconds = 3600
"""


def fill(server, token, project):
    raw = RawClient(server.address, token)
    labels = {"name": f"{project}-name", "tags": [f"{project}-tag"], "project": project}
    raw.open(
        [("train", "", "metric", f"{project}-loss")], config=json.dumps({project: 1}), **labels
    )
    raw.store(part(0, histogram={4093: 1}), part(1, **NAN), part(2))
    raw.finish()
    raw.socket.close()
    return raw


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A server with two projects. All that belongs to the other has SECRET in its names."""
    server = Server(tmp_path_factory.mktemp("lab") / "data", flags=["--auth"])
    # Nothing is sent within the hour, so the address is never used.
    server.configure(CONFIG.replace("URL", server.url))
    tokens = {role: server.token(role, "mine", user=role) for role in ("read", "write", "admin")}
    other, root = server.token("admin", SECRET), server.token("admin", "*")
    server.start()
    theirs, mine = fill(server, other, SECRET), fill(server, tokens["write"], "mine")
    them = layerwatch.Client(server.url, other)
    them.put_rule(f"{SECRET}_rule", **RULE)
    them.tune("loss_spike", enabled=False)
    ids = {"alert": them.alerts()[0]["id"], "silence": them.silence(3600, comment=SECRET)["id"]}
    yield SimpleNamespace(
        server=server, root=root, them=them, theirs=theirs, mine=mine, **tokens, **ids
    )
    assert server.stop() == 0
    assert "Traceback" not in server.log.read_text()


def session(lab, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(base_url=lab.server.url, headers=headers, timeout=60)


def all_requests(lab, run, **query):
    """One for each route that the server describes, so that a new route cannot be forgotten."""
    bodies = {
        "/sql": {"query": "FROM runs, records, alerts"} | query,
        "/silences": {"seconds": 1} | query,
        "/rules": {"name": f"{SECRET}_rule"} | RULE | query,
        "/runs/{id}": {"name": "changed"},
    }
    for path, methods in httpx.get(f"{lab.server.url}/openapi.json").json()["paths"].items():
        short = path.removeprefix("/api/v1")
        id = {"runs": run, "alerts": lab.alert, "silences": lab.silence}.get(short.split("/")[1])
        url = path.format(id=id, name="loss_spike" if "detectors" in path else f"{SECRET}_rule")
        parameters = {"run": run, "a": run, "b": run, "format": "csv"} | query
        for method in methods if short not in ("/health", "/alerts/events") else ():
            body = None if method in ("get", "delete") else bodies.get(short, {})
            yield method.upper(), url, {"params": parameters, "json": body}


def state_of_theirs(lab):
    them = lab.them
    return them.runs(), them.alerts(), them.rules(), them.silences(), them.detectors()


@pytest.mark.parametrize("token", [None, "nonsense", "lw_" + "A" * 86])
def test_every_route_but_health_needs_a_token(lab, token):
    requests = [*all_requests(lab, lab.mine.run), ("GET", "/metrics", {})]
    with session(lab, token) as http:
        for method, url, options in [*requests, ("GET", "/api/v1/alerts/events", {})]:
            response = http.request(method, url, **options)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert http.get("/api/v1/health").json().items() >= {"status": "ok", "auth": True}.items()
    assert len(requests) > 30


@pytest.mark.parametrize("project", [SECRET, "*"])
def test_no_route_shows_or_changes_another_project(lab, project):
    before = state_of_theirs(lab)
    with session(lab, lab.admin) as http:
        for method, url, options in all_requests(lab, lab.theirs.run, project=project):
            response = http.request(method, url, **options)
            if response.is_success:
                assert SECRET not in response.text, url
                assert lab.theirs.run not in response.text, url
            else:
                assert response.status_code in (403, 404), (url, response.text)
        for url in ("runs", "alerts", "rules", "silences", "destinations", "projects", "health"):
            assert SECRET not in http.get(f"/api/v1/{url}").raise_for_status().text
        assert SECRET not in http.get("/metrics").raise_for_status().text
    assert state_of_theirs(lab) == before
    with session(lab, lab.root) as http:
        for url in ("runs", "alerts", "rules", "silences", "destinations", "projects"):
            assert SECRET in http.get(f"/api/v1/{url}").text


def test_another_projects_run_looks_like_none(lab):
    client, answers = layerwatch.Client(lab.server.url, lab.admin), []
    for run in (lab.theirs.run, "f" * 16):
        with pytest.raises(layerwatch.QueryError) as refusal:
            client.sql("FROM records", runs=run)
        answers.append((refusal.value.status, str(refusal.value).replace(run, "")))
    assert answers[0] == answers[1]
    rows = client.sql("SELECT DISTINCT run_id FROM records UNION SELECT run_id FROM alerts")["rows"]
    assert rows == [[lab.mine.run]]


def test_a_reader_changes_nothing(lab):
    with session(lab, lab.read) as http:
        for method, url, options in all_requests(lab, lab.mine.run):
            is_reading = method == "GET" or url.endswith(("/sql", "/backtest"))
            status = http.request(method, url, **options).status_code
            assert status in ((200, 404) if is_reading else (403,)), (method, url)


def test_the_event_stream_keeps_to_its_projects_and_ends_with_its_token(lab):
    token = lab.server.token("read", "mine")
    events = layerwatch.Client(lab.server.url, token).follow_alerts(after=0)
    assert next(events)["alert"]["project"] == "mine"
    command("layerwatch_server", "token", "revoke", token, "--data", lab.server.data)
    with pytest.raises(layerwatch.QueryError, match="revoked"):
        list(events)


def test_a_rule_or_a_silence_is_by_default_the_tokens_project(lab):
    client = layerwatch.Client(lab.server.url, lab.write)
    assert client.put_rule("own", **RULE)["project"] == client.silence(1)["project"] == "mine"
    client.remove_rule("own")
    assert client.me().items() >= {"user": "write", "role": "write", "projects": ["mine"]}.items()
    with pytest.raises(layerwatch.QueryError, match="name one"):
        layerwatch.Client(lab.server.url, lab.server.token("write", "a", "b")).silence(1)


def test_only_the_owner_or_an_admin_deletes(lab):
    def client(token):
        return layerwatch.Client(lab.server.url, token)

    maker, nameless = lab.server.token("write", "team", user="a"), lab.server.token("write", "team")
    runs = [fill(lab.server, token, "team").run for token in (maker, maker, nameless)]
    assert client(maker).run(runs[0])["owner"] == "a"
    for token in (lab.server.token("write", "team", user="b"), lab.server.token("write", "team")):
        for run in runs:
            with pytest.raises(layerwatch.QueryError, match="only the run's owner"):
                client(token).delete(run)
    client(lab.server.token("write", "team", user="a")).delete(runs[0])
    client(lab.server.token("admin", "team")).delete(runs[1])
    client(nameless).delete(runs[2])
    assert client(maker).runs() == []


def test_only_those_who_may_delete_a_run_add_an_attempt(lab, connect):
    def write(token, step):
        raw = connect(lab.server, token)
        welcome = raw.open(run="guarded", project="owned", config=json.dumps({"step": step}))
        raw.store(part(step))
        raw.finish()
        return welcome.get("run", "guarded"), welcome["attempt"]

    def token(role, user=None):
        return lab.server.token(role, "owned", user=user)

    assert write(token("write", "a"), 5) == ("guarded", 0)
    other, attempt = write(token("write", "b"), 0)
    assert (other != "guarded", attempt) == (True, 0)
    assert write(token("write"), 0)[0] not in ("guarded", other)
    reader = layerwatch.Client(lab.server.url, token("read"))
    assert [record["step"] for record in reader.records("guarded")] == [5]
    assert reader.run("guarded")["config"] == {"step": 5}
    # Each finds its own run again.
    assert write(token("write", "b"), 1) == (other, 1)
    assert write(token("write", "a"), 6) == ("guarded", 1)
    assert write(token("admin", "c"), 7) == ("guarded", 2)


def test_ingest_keeps_to_the_tokens_projects(lab, connect):
    before, raw = state_of_theirs(lab), connect(lab.server, lab.admin)
    assert raw.ask("hello", run="new", name="x", project=SECRET)["code"] == "forbidden"
    welcome = raw.open(run=lab.theirs.run, project="mine")
    assert (welcome["id_reason"], SECRET in str(welcome)) == ("taken", False)
    raw.finish()
    layerwatch.Client(lab.server.url, lab.admin).delete(welcome["run"])
    raw.stream = lab.theirs.stream
    assert raw.ask("batch", seq=3, parts=columns(part(9)))["code"] == "unknown_stream"
    assert raw.ask("hello", run=lab.theirs.run, name="x", project="mine")["code"] == "run_conflict"
    assert raw.ask("hello", run="new", name="x", project="mine")["code"] == "run_conflict"
    assert state_of_theirs(lab) == before
    welcome = connect(lab.server, lab.root).open(project="third", baseline=lab.theirs.run)
    assert "has no run" in welcome["baseline_error"]


def test_a_revoked_token_stops_a_connection_that_is_open(lab, connect):
    flags = ["--data", lab.server.data]
    creation = ["token", "create", *flags, "--project", "x", "--project", "y", "--role", "write"]
    (token,) = command("layerwatch_server", *creation, "--user", "[bold]u").stdout.splitlines()
    raw = connect(lab.server, token)
    raw.open(project="y")
    listed = json.loads(command("layerwatch_server", "token", "list", *flags, "--json").stdout)[-1]
    assert listed.items() >= {"projects": ["x", "y"], "role": "write", "revoked": None}.items()
    table = command("layerwatch_server", "token", "list", *flags).stdout
    assert re.search(rf"{listed['id']} +write +\[bold\]u +x, y", table)
    command("layerwatch_server", "token", "revoke", listed["id"], *flags)
    assert raw.ask("batch", seq=1, parts=columns(part(0)))["code"] == "forbidden"
    assert (
        "no such token"
        in command("layerwatch_server", "token", "revoke", "0", *flags, code=1).stderr
    )


def test_tokens_are_not_stored_or_logged_or_sent_in_the_clear(lab, watch):
    with Proxy(lab.server.ingest_port) as proxy:
        token = lab.server.token("write", "wire")
        with watch(
            mlp(), server=proxy.address, token=token, project="wire", name="plain-name"
        ) as run:
            run.log(loss=1.0)
    assert len(layerwatch.Client(lab.server.url, token).records(run.id)) == 1
    assert len(proxy.seen) > 1000
    assert b"plain-name" not in proxy.seen
    files = [path for path in lab.server.data.rglob("*") if path.is_file()]
    for content in (proxy.seen, *(path.read_bytes() for path in (*files, lab.server.log))):
        assert token[3:40].encode() not in content
    assert [path.name for path in files if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("none", "need.* a token"),
        *full_rows(
            ("wrong project", "is for 'mine', and not for the project 'late'"),
            ("cut short", "cut short"),
            ("revoked", "revoked"),
            ("another server's", "another server's"),
            ("reader", "needs `write`"),
        ),
    ],
)
def test_a_refused_client_says_why_once_and_keeps_its_spool(
    lab, watch, notices, own_server, monkeypatch, spool, fault, cause
):
    monkeypatch.setattr(connection, "_REOPEN_REFUSED_SECONDS", 0.1)
    good = lab.server.token("write", "late")
    token = {
        "none": None,
        "cut short": good[:-3],
        "revoked": lab.server.token("write", "late"),
        "another server's": own_server.token("write", "late"),
        "reader": lab.server.token("read", "late"),
        "wrong project": lab.write,
    }[fault]
    if fault == "revoked":
        command("layerwatch_server", "token", "revoke", token, "--data", lab.server.data)
    run = watch(mlp(), server=lab.server.address, token=token, project="late")
    run.log(loss=1.0)
    wait_for(lambda: notices.warnings)
    assert not run.flush(2.5)
    (warning,) = notices.warnings
    assert re.search(f"refuses this run: .*{cause}", warning)
    run.close(0.1)
    refused = command("layerwatch", "sync", *(["--token", token] if token else []), code=1)
    assert re.search(cause, refused.stderr)
    command("layerwatch", "sync", env=os.environ | {"LAYERWATCH_TOKEN": good})
    assert len(layerwatch.Client(lab.server.url, good).records(run.id)) == 1


def test_a_token_is_never_used_without_encryption(lab, watch, notices):
    run = watch(mlp(), token=lab.write)
    (warning,) = wait_for(lambda: notices.warnings)
    assert "without `--auth`" in warning
    run.close(0.1)


def test_health_withholds_errors_that_may_name_a_project(lab):
    lab.server.configure(f"[projects.{SECRET}]\nwrong = 1")
    try:
        root = layerwatch.Client(lab.server.url, lab.root)
        assert SECRET in wait_for(lambda: root.health()["config_error"])
        assert SECRET not in lab.server.client.health()["config_error"]
    finally:
        lab.server.configure(CONFIG.replace("URL", lab.server.url))


def test_listening_beyond_loopback_needs_a_flag(tmp_path):
    assert "add --auth, or --insecure" in refusal_to_start(tmp_path, "--host", "0.0.0.0")
