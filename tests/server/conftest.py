import httpx
import pytest


@pytest.fixture
def raw(connect):
    opened = connect()
    opened.open()
    return opened


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"{server.url}/api/v1", timeout=60) as session:
        yield session
