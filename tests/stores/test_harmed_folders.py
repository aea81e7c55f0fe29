"""Each kind of file is removed, truncated, changed in one byte, or replaced by an older copy.

Every read is then right or says what is missing, or the server refuses to start and names the file.
"""

import itertools
import random
import shutil
from contextlib import closing

import pytest

from layerwatch_server._store.access import AccessStore
from tests.support.folders import Job, Past, assert_right_or_named, flip, serving
from tests.support.servers import Server

HARMS = ["remove", "truncate", "flip", "older"]
SQLITE = ["control.sqlite", "sum.control", "access.sqlite", "sum.access"]
LOGS = [f"{name}.sqlite{end}" for name in ("control", "access") for end in ("-wal", "-shm")]
FILES = {
    "duckdb": [*SQLITE, *LOGS, "records.duckdb", "records.duckdb.wal", "segments/*/*", "reserve"],
    "chdb": [*SQLITE[:2], LOGS[0], "clickhouse.json"],
}
QUICK = {
    ("duckdb", "killed", "control.sqlite-wal", "remove"),
    ("duckdb", "stopped", "control.sqlite", "flip"),
    ("duckdb", "stopped", "access.sqlite", "older"),
    ("duckdb", "killed", "records.duckdb.wal", "truncate"),
    ("duckdb", "stopped", "records.duckdb", "older"),
    ("duckdb", "stopped", "segments/*/*", "flip"),
}


def cases():
    for store, files in FILES.items():
        for case in itertools.product([store], ["killed", "stopped"], files, HARMS):
            # A clean stop leaves no log.
            is_log = case[2].endswith(("wal", "shm"))
            if case[1] == "killed" or not is_log or case[3] == "older":
                for seed in range(1 if case[3] == "remove" else 3):
                    marks = [] if case in QUICK and not seed else [pytest.mark.full]
                    yield pytest.param(*case, seed, marks=marks)


@pytest.fixture(scope="module")
def pasts(tmp_path_factory):
    flags = {"duckdb": lambda root: [], "chdb": lambda root: ["--store", f"chdb://{root}/chdb"]}
    made = {}

    def past(store):
        if store not in made:
            made[store] = Past(tmp_path_factory.mktemp(store), flags[store])
        return made[store]

    return past


def do_harm(past, data, pattern, harm, chance):
    """Says to which file."""
    if harm == "older":
        sources = [past.root / moment / "data" for moment in past.older]
        copies = [(root, path) for root in sources for path in sorted(root.glob(pattern))]
        root, older = chance.choice(copies)
        (path := data / older.relative_to(root)).parent.mkdir(exist_ok=True)
        return shutil.copyfile(older, path)
    path = chance.choice(sorted(data.glob(pattern)))
    content = path.read_bytes()
    if harm == "remove":
        path.unlink()
    elif harm == "truncate" or not content:
        path.write_bytes(content[: chance.randrange(len(content) or 1)])
    else:
        # Most of a database's bytes are unused, and 0.
        used = [offset for offset, byte in enumerate(content) if byte]
        flip(path, chance.choice(used or [0]))
    return path


def assert_served_truly(past, server, file=""):
    """Says how many records are missing."""
    client = server.client
    assert {run["id"]: run["name"] for run in client.runs()} == {"a": "renamed", "b": "b", "c": "c"}
    with closing(AccessStore(server.data)) as access:
        assert access.find(past.token.key).revoked
    new = Job(5, "new", "three").send(server, 2, series=4)
    assert new.read(client) == new.sent
    return sum(assert_right_or_named(client, job, file) for job in past.jobs)


@pytest.mark.parametrize(("store", "state", "pattern", "harm", "seed"), list(cases()))
def test_reads_are_right_or_say_what_is_missing(pasts, tmp_path, store, state, pattern, harm, seed):
    past, chance = pasts(store), random.Random(f"{state} {pattern} {harm} {seed}")
    data = past.copy(state, tmp_path / "copy")
    path, flags = do_harm(past, data, pattern, harm, chance), past.flags(data.parent)
    server = Server(data, flags=flags)
    server.log = tmp_path / "log"
    try:
        try:
            server.start()
        except AssertionError:
            assert server.process.poll() == 1
        else:
            missing = assert_served_truly(past, server, path.name)
            assert not missing or pattern.startswith(("records", "segments"))
            assert "Traceback" not in server.log.read_text()
            return
    finally:
        server.stop()
    (line,) = server.log.read_text().splitlines()
    assert path.name in line
    assert not pattern.startswith(("segments", "reserve"))
    # The refusal has made nothing worse.
    path.unlink(missing_ok=True)
    if (sound := past.root / state / "data" / path.relative_to(data)).exists():
        shutil.copyfile(sound, path)
    with serving(data, flags) as server:
        assert assert_served_truly(past, server) == 0


@pytest.mark.full
@pytest.mark.parametrize("moment", ["first stop", "before the last batches"])
def test_an_older_clickhouse_database_gives_true_gaps(pasts, tmp_path, moment):
    past = pasts("chdb")
    data = past.copy("stopped", tmp_path / "copy")
    older = past.copy(moment, tmp_path / "older").parent
    with serving(data, past.flags(older)) as server:
        assert assert_served_truly(past, server) > 0
