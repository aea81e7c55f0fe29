import gc
import json
import logging
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from torch._dynamo.utils import counters

import layerwatch
from layerwatch._cli.demo.show import fill
from tests.support.folders import serving
from tests.support.servers import Server, require, shared_server
from tests.support.training import without_signals
from tests.support.wire import RawClient

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# With torch and the trainers imported, each full collection takes half a second.
gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """Private servers keep their owner's token there, whatever LAYERWATCH_DIR says."""
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    for variable in [name for name in os.environ if name.startswith("LAYERWATCH_")]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("LAYERWATCH_DIR", str(tmp_path / "layerwatch"))
    torch.manual_seed(0)
    # Once a process has compiled anything, idle hooks stay on, and parking would go untested.
    counters.clear()


class _Notices(logging.Handler):
    def __init__(self):
        super().__init__()
        self.warnings, self.errors, self.alerts = [], [], []

    def emit(self, record):
        text = self.format(record)
        if record.levelno >= logging.ERROR:
            self.errors.append(text)
        else:
            (self.alerts if re.match(r"layerwatch: \w+ alert ", text) else self.warnings).append(
                text
            )


@pytest.fixture(autouse=True)
def notices():
    """What layerwatch told the user. An internal error fails the test unless it is taken out."""
    handler = _Notices()
    logging.getLogger("layerwatch").addHandler(handler)
    yield handler
    logging.getLogger("layerwatch").removeHandler(handler)
    assert not handler.errors, handler.errors[0]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    yield from shared_server(tmp_path_factory.mktemp("shared") / "data")


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A server with the demo's runs, and their `ids` by name."""
    base = tmp_path_factory.getbasetemp()
    # One worker trains, and each gets a copy.
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    with FileLock(shared.with_suffix(".lock")):
        if not (ids := shared.with_suffix(".json")).exists():
            with serving(shared) as first, mock.patch.dict(os.environ, LAYERWATCH_DIR=str(base)):
                ids.write_text(json.dumps(fill(first.address)))
            assert "Traceback" not in first.log.read_text()
    filled = Server(shutil.copytree(shared, tmp_path_factory.mktemp("demo") / "data")).start()
    filled.ids = json.loads(ids.read_text())
    yield filled
    assert filled.stop() == 0
    assert "Traceback" not in filled.log.read_text()


@pytest.fixture
def connect(request):
    """Makes raw clients, of the shared server unless another is named."""
    clients = []

    def new(server=None, token=None):
        server = server or request.getfixturevalue("server")
        clients.append(RawClient(server.address, token or server.owner_token))
        return clients[-1]

    yield new
    for each in clients:
        each.socket.close()


@pytest.fixture
def own_server(tmp_path):
    """Not yet started, for a test that stops or restarts it."""
    own = Server(tmp_path / "data")
    yield own
    own.stop()


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 64 MiB."""
    (folder := tmp_path / "disk").mkdir()
    mounting = ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]
    require(not subprocess.run(mounting, capture_output=True).returncode, "the right to mount")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def spool(tmp_path):
    return tmp_path / "layerwatch" / "spool"


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture
def watch(server, notices):
    """`layerwatch.watch` on the shared server, closed after the test."""
    runs = []

    def start(*args, **options):
        runs.append(layerwatch.watch(*args, **{"server": server.address} | options))
        return runs[-1]

    yield start
    for run in runs:
        run.close(timeout=2)


@pytest.fixture
def offline(notices):
    """`layerwatch.watch` without a server, closed after the test."""
    with ExitStack() as runs:
        yield lambda *args, **options: runs.enter_context(
            layerwatch.watch(*args, server=False, **options)
        )


@pytest.fixture
def read(client):
    """The records of a run so far. Signals, which differ from run to run, come only on request."""

    def records(run, **filters):
        assert run.flush(30)
        found = client.records(run.id, **filters)
        return found if filters.get("kind") == "signal" else without_signals(found)

    return records
