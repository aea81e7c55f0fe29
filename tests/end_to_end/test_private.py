"""A default server serves its own user with no setting up, and nobody else."""

import getpass
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

import layerwatch
from layerwatch._base import places
from layerwatch._cli.app import app
from layerwatch._transport import local_server
from layerwatch._transport.connection import Connection
from layerwatch_proto import limits, owner_token, tickets
from tests.support.marks import full_rows
from tests.support.ports import free_port
from tests.support.servers import (
    Server,
    command,
    refusal_to_start,
    require,
    require_program,
    wait_for,
)
from tests.support.training import ROOT, mlp, script

NOBODY = 65534


@pytest.fixture
def become(monkeypatch, tmp_path):
    """Takes another home, as that of a user who has never started a server."""

    def user(name):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / name))
        monkeypatch.setenv("LAYERWATCH_DIR", str(tmp_path / name / "layerwatch"))
        return tmp_path / name / "layerwatch"

    return user


@pytest.fixture
def _root():
    require(os.geteuid() == 0 and sys.platform == "linux", "the right to act as another user")


def cli(*words, code=0):
    result = CliRunner().invoke(app, list(words))
    assert result.exit_code == code, result.output
    return result.output


def status(server, bearer, path="runs"):
    headers = {"Authorization": f"Bearer {bearer}"} if bearer else {}
    return httpx.get(f"{server.url}/api/v1/{path}", headers=headers).status_code


def ticket_in(text):
    return re.search(r"\?ticket=(\w+)", text)[1]


def losses(client, run):
    return [record["mean"] for record in client.records(run.id, kind="metric")]


def log(run, step):
    run.set_step(step)
    run.log(loss=float(step))


def handshake(address, token=None):
    """The connection, once it has succeeded or knows why not."""

    def is_settled():
        connection.receive(time.monotonic())
        return connection.has_shaken_hands or connection.refusal

    with closing(Connection(address, token)) as connection:
        wait_for(is_settled)
    return connection


def open_to_others(*paths):
    return [str(path) for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize("has_shared_token", [False, True])
def test_its_user_needs_only_the_address(
    server, watch, monkeypatch, tmp_path, host, has_shared_token
):
    if has_shared_token:
        monkeypatch.setenv("LAYERWATCH_TOKEN", Server(tmp_path / "lab").token("write", "*"))
    url, address = f"http://{host}:{server.port}", f"tcp://{host}:{server.ingest_port}"
    with watch(mlp(), server=address) as run:
        log(run, 0)
        assert run.flush()
        assert status(server, ticket_in(run.show().url)) == 200
    client, name = layerwatch.Client(url), getpass.getuser()
    assert (losses(client, run), client.run(run.id)["owner"]) == ([0], name)
    assert client.me() == {"token": "owner", "user": name, "role": "admin", "projects": ["*"]}
    monkeypatch.setenv("BROWSER", "true")
    for words in (["show", run.id], ["open", run.id]):
        link = cli(*words, "--url", url).splitlines()[-1]
        assert link.startswith(f"{url}/#/runs/{run.id}?")
        assert status(server, ticket_in(link)) == 200
    found = json.loads(cli("doctor", "--json", "--url", url, "--server", address))
    assert [each["status"] for each in found[:3]] == ["ok"] * 3
    assert found[1]["detail"] == f"the server is private to you, {name}"
    client.delete(run.id)


def test_the_readmes_curl_line(server, watch):
    require_program("curl")
    watch(mlp(), name="by-curl").close()
    (line,) = re.findall(r"^curl .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    answer = subprocess.check_output(
        ["sh", "-c", line.replace(places.DEFAULT_URL, server.url)],
        env=os.environ | {"LAYERWATCH_URL": server.url, "PATH": path, "no_proxy": "*"},
    )
    assert "by-curl" in [run["name"] for run in json.loads(answer)["items"]]


def test_a_job_starts_before_its_users_first_server_and_outlives_restarts(
    become, own_server, watch, notices
):
    state = become("new")
    run, client = watch(mlp(), server=own_server.address), own_server.client
    log(run, 0)
    assert not run.flush(0.1)
    spooled = wait_for(lambda: list((state / "spool").glob("*.spool")))
    assert open_to_others(*spooled, state / "spool") == []
    own_server.start()
    assert run.flush()
    first_link, first_ticket = ticket_in(own_server.log.read_text()), client._http.auth.bearer
    for step, is_private in ((1, True), (2, False), (3, True)):
        own_server.stop(signal.SIGKILL)
        log(run, step)
        own_server.is_private = is_private
        own_server.start()
        assert run.flush()
        assert losses(client, run) == list(range(step + 1))
    run.close()
    assert (status(own_server, first_link), status(own_server, first_ticket)) == (200, 401)
    assert not [each for each in notices.warnings if "refuses" in each]

    secret = (state / owner_token.FILE_NAME).read_text()[3:40].encode()
    files = [path for path in own_server.data.parent.rglob("*") if path.is_file()]
    assert [path for path in files if secret in path.read_bytes()] == [
        state / owner_token.FILE_NAME
    ]
    assert open_to_others(state / owner_token.FILE_NAME) == []


@pytest.mark.parametrize("has_own_token", [False, True])
def test_another_user_is_told_why_and_loses_nothing(
    server, become, watch, notices, monkeypatch, has_own_token
):
    owners = os.environ["XDG_STATE_HOME"]
    become("other")
    if has_own_token:
        owner_token.find_or_create()
    with pytest.raises(layerwatch.QueryError, match="private to the user") as refusal:
        layerwatch.Client(server.url).runs()
    assert refusal.value.status == 401
    assert "private to the user" in cli("token", "--url", server.url, code=2)
    run = watch(mlp())
    log(run, 0)
    (warning,) = wait_for(lambda: notices.warnings)
    assert re.search("refuses this run: .*another user", warning)
    run.close(0.1)
    assert "another user" in cli("sync", code=1)
    monkeypatch.setenv("XDG_STATE_HOME", owners)
    assert run.id not in [each["id"] for each in server.client.runs()]
    cli("sync")
    assert losses(server.client, run) == [0]


def test_every_route_but_health_is_the_owners(server):
    paths = httpx.get(f"{server.url}/openapi.json").json()["paths"]
    routes = [(m, re.sub("{.*?}", "1", path)) for path in paths for m in paths[path]]
    routes.remove(("get", "/api/v1/health"))
    assert len(routes) > 30
    with httpx.Client(base_url=server.url) as http:
        for method, path in [*routes, ("get", "/metrics"), ("post", "/tickets")]:
            assert http.request(method, path).status_code == 401, path


def test_no_other_token_or_ticket_counts(server):
    own, instance = server.owner_token, server.client.health()["instance"]
    created = server.token("admin", "*")
    later = tickets.for_seconds(own, 60).replace("_1", "_2", 1)
    for bearer in (
        created,
        later,
        tickets.for_seconds(own, -1),
        tickets.for_seconds(created, 60),
        tickets.for_instance(own, "0" * 16, ("127.0.0.1", server.port)),
        tickets.for_instance(own, instance, ("127.0.0.1", server.port + 1)),
        tickets.for_instance(own, instance, ("::1", server.port)),
    ):
        assert status(server, bearer) == 401
    assert status(server, own) == 200
    assert status(server, tickets.for_instance(own, instance, ("127.0.0.1", server.port))) == 200
    assert handshake(server.address, created).refusal
    with pytest.raises(layerwatch.QueryError, match="only that user's token"):
        layerwatch.Client(server.url, created).runs()


@pytest.mark.usefixtures("_root")
def test_a_ticket_from_a_log_is_of_no_use_to_another_user(server):
    def answer(user, *more):
        words = [require_program("curl"), "-q", "--silent", "--noproxy", "*", *more]
        words += ["-H", f"Authorization: Bearer {tickets.for_seconds(server.owner_token, 60)}"]
        return json.loads(subprocess.check_output([*words, f"{server.url}/api/v1/me"], user=user))

    assert answer(0)["role"] == "admin"
    assert answer(NOBODY)["status"] == 401
    assert answer(NOBODY, "-H", "X-Forwarded-For: 127.0.0.2")["status"] == 401


@contextmanager
def relay_to(server, host, port):
    """Another program on a port, which passes requests on. It yields the bearers that it sees."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers.get("Authorization", "").removeprefix("Bearer "))
            challenge = httpx.get(f"{server.url}/api/v1/me").headers["www-authenticate"]
            self.send_response(401)
            self.send_header("WWW-Authenticate", challenge)
            self.end_headers()

        def log_message(self, *facts):
            pass

    class Listener(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Listener((host, port), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        yield seen
        listener.shutdown()


@pytest.mark.parametrize("place", ["another port", "another loopback address"])
def test_whoever_holds_a_port_gets_nothing_of_use(server, place):
    host, port = ("127.0.0.1", free_port()) if "port" in place else ("127.0.0.2", server.port)
    with relay_to(server, host, port) as seen, pytest.raises(layerwatch.QueryError):
        layerwatch.Client(f"http://{host}:{port}").runs()
    assert [status(server, bearer) for bearer in seen] == [401, 401]
    assert server.owner_token[3:40] not in "".join(seen)


OPEN_PORT = f"""
    import os, sys, zmq
    os.setuid({NOBODY})
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(sys.argv[1])
    poller = zmq.Poller()
    poller.register(router, zmq.POLLIN)
    poller.register(sys.stdin.fileno(), zmq.POLLIN)
    print("a message" if router in dict(poller.poll()) else "nothing", flush=True)
    os._exit(0)
"""


@pytest.mark.usefixtures("_root")
def test_a_job_does_not_move_to_another_users_open_server(own_server, watch, notices):
    run = watch(mlp(), server=own_server.start().address)
    assert run.flush()
    own_server.stop(signal.SIGKILL)
    log(run, 0)
    with script(OPEN_PORT, own_server.address, stdin=subprocess.PIPE) as other:
        wait_for(lambda: other.poll() is not None or "another user" in "".join(notices.warnings))
        assert other.communicate()[0] == "nothing\n"
    own_server.start()
    assert run.flush()
    assert losses(own_server.client, run) == [0]


def test_another_hosts_page_gets_no_ticket(watch):
    run = watch(mlp())
    assert run.show("https://lab.example.org").url == f"https://lab.example.org/#/runs/{run.id}"
    assert ticket_in(run.show("http://localhost:9999").url)


def test_a_local_server_on_other_ports_is_private_and_is_found(
    server, become, watch, monkeypatch, capsys
):
    """The shared server stands for another user's, which has the usual ports."""
    monkeypatch.setattr(limits, "DEFAULT_HTTP_PORT", server.port)
    monkeypatch.setattr(limits, "DEFAULT_INGEST_PORT", server.ingest_port)
    monkeypatch.setattr(places, "DEFAULT_URL", server.url)
    monkeypatch.setattr(local_server, "_announced", set())
    monkeypatch.setenv("LAYERWATCH_AUTH", "false")
    monkeypatch.setenv("LAYERWATCH_INSECURE", "true")
    owners, home = os.environ["XDG_STATE_HOME"], become("home")
    monkeypatch.setenv("LAYERWATCH_DIR", str(folder := home.parent / "scratch"))
    watch(mlp(), server="local", name="local").close()
    local = local_server.find_shared()
    try:
        assert (status(local, None), status(local, ticket_in(capsys.readouterr().err))) == (
            401,
            200,
        )
        assert open_to_others(folder, *folder.rglob("*")) == []
        # Another process, and then one in a container that has only LAYERWATCH_DIR.
        local_server._announced.clear()
        assert [run["name"] for run in layerwatch.Client().runs()] == ["local"]
        monkeypatch.setenv("XDG_STATE_HOME", str(home.parent / "container"))
        assert [run["name"] for run in layerwatch.Client().runs()] == ["local"]
        # Where the usual address serves the user too, it comes first.
        monkeypatch.setenv("XDG_STATE_HOME", owners)
        assert layerwatch.Client().url == server.url
        monkeypatch.setenv("LAYERWATCH_SERVER", "local")
        assert layerwatch.Client().url == local.url
    finally:
        with suppress(ProcessLookupError):
            os.kill(local.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("flags", "variable", "strangers", "owners"),
    [
        ([], "false", 200, 200),
        (["--insecure"], "", 200, 200),
        *full_rows(
            ([], "", 401, 200),
            ([], "true", 401, 401),
            (["--no-auth"], "true", 200, 200),
            (["--auth", "--insecure"], "false", 401, 401),
        ),
    ],
)
def test_who_is_served(own_server, monkeypatch, flags, variable, strangers, owners):
    monkeypatch.setenv("LAYERWATCH_AUTH", variable)
    own_server.flags += flags
    own_server.start()
    assert (status(own_server, None), status(own_server, own_server.owner_token)) == (
        strangers,
        owners,
    )
    assert handshake(own_server.address).has_shaken_hands == (owners == 200)


def test_with_nowhere_to_keep_the_token_it_does_not_start(become, tmp_path):
    (tmp_path / "file").touch()
    become("file")
    assert "cannot keep the owner's token" in refusal_to_start(tmp_path / "data")


def test_files_are_closed_to_other_users(own_server, tmp_path):
    data, backup = own_server.data, tmp_path / "backup"
    command("layerwatch_server", "token", "create", "--project=a", "--role=read", "--data", data)
    assert open_to_others(data, *data.rglob("*")) == []
    own_server.start().stop()
    command("layerwatch_server", "backup", backup, "--data", data)
    assert open_to_others(backup, *backup.rglob("*"), *data.rglob("*")) == []
    for has_other_things in (False, True):
        theirs = [data, data / "notes.txt"] if has_other_things else []
        for path in theirs:
            path.touch()
        for path in (data, *data.iterdir()):
            path.chmod(0o755)
        own_server.start()
        assert open_to_others(data, *data.iterdir()) == list(map(str, theirs))
        own_server.stop()
