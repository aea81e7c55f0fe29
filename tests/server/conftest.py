import httpx
import pytest

from layerwatch_server._alerting.workers.pool import WorkerPool
from layerwatch_server._alerting.workers.starter import Starter


@pytest.fixture
def raw(connect):
    opened = connect()
    opened.open()
    return opened


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"{server.url}/api/v1", timeout=60) as session:
        yield session


@pytest.fixture(scope="module")
def pool():
    yield (workers := WorkerPool(starter := Starter(), 1))
    workers.clear()
    starter.close()
