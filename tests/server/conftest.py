import pytest

from tests.support.wire import RawClient


@pytest.fixture
def connect(request):
    """Makes raw clients, of the shared server unless another is named."""
    clients = []

    def new(server=None):
        clients.append(RawClient((server or request.getfixturevalue("server")).address))
        return clients[-1]

    yield new
    for each in clients:
        each.socket.close()


@pytest.fixture
def raw(connect):
    opened = connect()
    opened.open()
    return opened
