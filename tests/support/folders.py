"""A data folder with a known past, copies of it from several moments, and ways to harm them."""

import shutil
import signal
from collections import Counter
from contextlib import closing, contextmanager

import psutil

import layerwatch
from layerwatch_server._store.access import AccessStore
from tests.support.servers import Server, wait_for
from tests.support.wire import RawClient, part

BATCH_STEPS = 10


class Job:
    """A run whose every value says which run, series and step it belongs to."""

    def __init__(self, number, name, project):
        self.number, self.name, self.project = number, name, project
        self.stream, self.seq, self.step, self.sent = f"stream-{name}", 0, 0, set()

    def send(self, server, batches, series=2, is_last=False):
        with closing((raw := RawClient(server.address)).socket):
            raw.stream, raw.seq = self.stream, self.seq
            names = [("train", "", "metric", f"{self.name}{n}") for n in range(series)]
            raw.open(names, run=self.name, name=self.name, project=self.project)
            for _ in range(batches):
                steps = range(self.step, self.step + BATCH_STEPS)
                values = [
                    (s, self.number * 1e6 + 10 * s + n, n) for s in steps for n in range(series)
                ]
                raw.store(*(part(*each) for each in values))
                self.sent |= {(f"{self.name}{n}", step, value) for step, value, n in values}
                self.step += BATCH_STEPS
            if is_last:
                raw.finish()
            self.seq = raw.seq
        return self

    def read(self, client, **filters):
        found = client.records(self.name, **filters)
        assert {record["numel"] for record in found} <= {1}
        return {(record["tensor"], record["step"], record["mean"]) for record in found}


@contextmanager
def serving(data, flags=()):
    server = Server(data, flags=flags)
    try:
        yield server.start()
    finally:
        server.stop()


class Past:
    """Copies of one folder under `root`: `killed` and `stopped` at the end, and `older` ones."""

    def __init__(self, root, flags=lambda data: []):
        self.root, self.flags = root, flags
        self.older = ["first stop", "first kill", "sealed", "before the last batches"]
        live = root / "live"
        live.mkdir()
        self.jobs = a, b, c = [Job(1, "a", "one"), Job(2, "b", "two"), Job(3, "c", "one")]
        with serving(live / "data", flags(live)) as server:
            with closing(AccessStore(server.data)) as access:
                self.token = access.create(["one"], "read", None, 0.0)[1]
            a.send(server, 3)
            Job(4, "deleted", "two").send(server, 2, is_last=True)
            server.client.compact()
            b.send(server, 2)
            self._keep(server, "first kill")
        shutil.copytree(live, root / "first stop", symlinks=True)
        with serving(live / "data", flags(live)) as server:
            a.send(server, 2, is_last=True)
            server.client.delete("deleted")
            wait_for(lambda: not (server.data / "segments/2").exists())
            server.client.compact()
            self._keep(server, "sealed")
            c.send(server, 2)
            self._keep(server, "before the last batches")
            b.send(server, 3, series=3, is_last=True)
            c.send(server, 3, is_last=True)
            server.client.rename("a", "renamed")
            with closing(AccessStore(server.data)) as access:
                access.revoke(self.token.id, 1.0)
            self._keep(server, "killed")
        shutil.copytree(live, root / "stopped", symlinks=True)

    def copy(self, moment, target):
        return shutil.copytree(self.root / moment, target, symlinks=True) / "data"

    def _keep(self, server, moment):
        """As a kill would leave it."""
        server.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)
        shutil.copytree(server.data.parent, self.root / moment, symlinks=True)
        (self.root / moment / "data/server.json").unlink()
        server.process.send_signal(signal.SIGCONT)


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x10
    path.write_bytes(content)


def assert_right_or_named(client, job, file=""):
    """Its records are all there, or its gaps say exactly which are not. Says how many those are."""
    gaps = client.run(job.name)["gaps"]
    try:
        found = job.read(client)
    except layerwatch.QueryError as error:
        found, refusal, gaps = None, str(error), client.run(job.name)["gaps"]
    if found is None:
        assert file in refusal
        assert any(file in gap["reason"] for gap in gaps)
        query = "SELECT name, step, value FROM metrics"
        found = set(map(tuple, client.sql(query, runs=job.name)["rows"]))
    assert found <= job.sent
    missing = Counter(step for _, step, _ in job.sent - found)
    assert sum(gap["records"] for gap in gaps) == missing.total()
    steps = {step for gap in gaps for step in range(gap["first_step"], gap["last_step"] + 1)}
    assert steps == missing.keys()
    return missing.total()
