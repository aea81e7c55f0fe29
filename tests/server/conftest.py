import httpx
import pytest

from tests.support.wire import RawClient


@pytest.fixture
def connect(request):
    """Makes raw clients, of the shared server unless another is named."""
    clients = []

    def new(server=None, token=None):
        clients.append(RawClient((server or request.getfixturevalue("server")).address, token))
        return clients[-1]

    yield new
    for each in clients:
        each.socket.close()


@pytest.fixture
def raw(connect):
    opened = connect()
    opened.open()
    return opened


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"{server.url}/api/v1", timeout=60) as session:
        yield session
