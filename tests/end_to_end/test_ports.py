"""Servers that start at the same time: users' local ones, and those of these tests."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import layerwatch
from layerwatch._transport import local_server
from layerwatch_proto import limits
from tests.support.ports import free_port


@pytest.fixture
def usual_ports(monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_HTTP_PORT", free_port())
    monkeypatch.setattr(limits, "DEFAULT_INGEST_PORT", free_port())
    return limits.DEFAULT_HTTP_PORT, limits.DEFAULT_INGEST_PORT


@pytest.fixture
def start_local(tmp_path):
    def start(user):
        process, server = local_server.start(tmp_path / user, tmp_path / f"{user}.log")
        stack.enter_context(process)
        stack.callback(process.terminate)
        return server

    with ExitStack() as stack:
        yield start


def test_two_users_start_their_local_servers_at_once(usual_ports, start_local):
    with ThreadPoolExecutor() as pool:
        servers = list(pool.map(start_local, ["first", "second"]))
    assert [each.url for each in servers].count(f"http://127.0.0.1:{usual_ports[0]}") == 1
    assert [layerwatch.Client(each.url).runs() for each in servers] == [[], []]


def test_a_local_server_gives_way_on_the_ingest_port_alone(usual_ports, start_local):
    with socket.create_server(("127.0.0.1", usual_ports[1])):
        server = start_local("only")
    assert layerwatch.Client(server.url).health()["ingest_port"] != usual_ports[1]


def test_a_local_server_that_cannot_start_on_any_port_says_why(usual_ports, start_local, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match=r"did not start: .* as the data folder"):
        start_local("file")


def test_no_port_is_given_to_two_tests():
    own = [free_port() for _ in range(200)]
    source = "from tests.support.ports import *; print(*(free_port() for _ in range(200)))"
    printed = subprocess.check_output([sys.executable, "-c", source], cwd=Path(__file__).parents[2])
    given = [*own, *map(int, printed.split())]
    assert len(set(given)) == len(given)
