"""The full suite runs each test here on every store, and demands the same answers."""

import secrets
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from layerwatch_server._store.clickhouse import address
from layerwatch_server._store.clickhouse.connections import ConnectionPool
from tests.support.clickhouse_http import StandIn
from tests.support.marks import full
from tests.support.ports import free_port
from tests.support.stores import ON_REAL, REAL, every_kind


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    running = StandIn(tmp_path_factory.mktemp("clickhouse"), free_port()).start()
    yield running
    running.kill()


@pytest.fixture(scope="module")
def new_store(request, tmp_path_factory):
    """Gives the `--store` of an empty store of some kind."""
    made = []

    def new(kind):
        database = f"layerwatch_test_{secrets.token_hex(6)}"
        if kind == "chdb":
            return f"chdb://{tmp_path_factory.mktemp('chdb')}/it's data"
        if kind == "one-shard cluster":
            return f"{request.getfixturevalue('stand_in').url}/{database}?cluster=lab"
        if kind == "real":
            made.append(urlsplit(REAL)._replace(path=database).geturl())
            return made[-1]
        return kind

    yield new
    for place in map(address.parse, made):
        everywhere = f"ON CLUSTER `{place.cluster}`" if place.cluster else ""
        with closing(ConnectionPool(place)) as connections:
            connections.command(f"DROP DATABASE IF EXISTS {place.database} {everywhere} SYNC")


@pytest.fixture(scope="module", params=every_kind("duckdb", "chdb"))
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=["chdb", *full("one-shard cluster"), ON_REAL])
def clickhouse_kind(request):
    return request.param


@pytest.fixture
def store_server(own_server, new_store, kind):
    """Not yet started."""
    own_server.flags += ["--store", new_store(kind)]
    return own_server
