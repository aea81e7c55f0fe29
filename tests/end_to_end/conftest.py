"""Here servers run on their defaults, and so are private."""

import pytest

from tests.support.servers import shared_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    yield from shared_server(tmp_path_factory.mktemp("private") / "data", is_private=True)


@pytest.fixture
def own_server(own_server):
    own_server.is_private = True
    return own_server
