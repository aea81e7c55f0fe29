"""What each release stored or sent still opens, whole. Its files never change."""

import json
import lzma
import os
import tarfile
from pathlib import Path

import msgpack
import pytest

import layerwatch
from layerwatch_proto import codec
from layerwatch_server._store.disk import digest
from tests.support import histories
from tests.support.folders import flip
from tests.support.servers import Server, command, refusal_to_start

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))

# What only the first release left behind: a log beside its catalogue, and no checksums.
first_release = pytest.mark.parametrize("release", RELEASES[:1], ids=lambda path: path.name)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    return json.loads(lzma.decompress((release / "expected.json.xz").read_bytes()))


@pytest.fixture
def folders(release, tmp_path):
    with tarfile.open(release / "folders.tar.xz") as archive:
        archive.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


def as_then(found, then):
    """Without the fields that were added since."""
    if isinstance(found, dict) and isinstance(then, dict):
        return {key: as_then(found[key], then[key]) for key in then if key in found}
    if isinstance(found, list) and isinstance(then, list) and len(found) == len(then):
        return list(map(as_then, found, then))
    return found


def with_ended_alerts(then):
    """The one change that is meant: the alerts of a finished run no longer fire."""
    if isinstance(then, list):
        return list(map(with_ended_alerts, then))
    if isinstance(then, dict) and then.get("state") == "firing":
        effects = {"effects": with_ended_alerts(then["effects"])} if "effects" in then else {}
        return then | {"state": "resolved"} | effects
    if isinstance(then, dict) and "firing" in then and "firing_at_end" not in then:
        return then | {"firing": {}, "firing_at_end": then["firing"]}
    return then


def assert_answers(client, scratch, expected, prefix=""):
    found = histories.answers(client, scratch)
    asked = [question for question in expected["answers"] if question.startswith(prefix)]
    assert len(expected["answers"]["real: records"]) > 100
    for question in asked:
        then = with_ended_alerts(expected["answers"][question])
        assert as_then(found[question], then) == then, question


def test_there_is_one():
    assert RELEASES


@pytest.mark.parametrize("store", ["duckdb", "clickhouse"])
def test_its_data_folder_opens(folders, expected, tmp_path, store):
    is_duckdb = store == "duckdb"
    flags = ["--auth"] if is_duckdb else ["--store", f"chdb://{folders}/chdb"]
    server = Server(folders / store, flags=flags)
    try:
        client = layerwatch.Client(server.start().url, expected["token"] if is_duckdb else None)
        assert_answers(client, tmp_path, expected)
    finally:
        assert server.stop() == 0


def test_a_private_server_gives_its_runs_to_the_owner(folders, expected, connect):
    server = Server(folders / "duckdb", is_private=True)
    try:
        client = server.start().client
        runs = client.runs()
        assert len(runs) > 1
        raw = connect(server)
        assert raw.open(run="real")["attempt"] == 1
        raw.finish()
        for run in runs:
            client.delete(run["id"])
        assert client.runs() == []
        with pytest.raises(layerwatch.QueryError, match="private"):
            layerwatch.Client(server.url, expected["token"]).runs()
    finally:
        assert server.stop() == 0


def test_its_spool_uploads(folders, expected, own_server, tmp_path):
    own_server.is_private = True
    histories.sync(folders / "job", own_server.start().address, tmp_path / "copy")
    assert_answers(own_server.client, tmp_path, expected, "real: ")


@pytest.mark.parametrize("access", ["--no-auth", "--auth"])
def test_its_client_is_answered_as_it_was(release, expected, own_server, connect, tmp_path, access):
    own_server.flags.append(access)
    token = own_server.token("write", "*") if access == "--auth" else None
    raw = connect(own_server.start(), token)
    for frame, answer in msgpack.unpackb((release / "wire.msgpack").read_bytes()):
        raw.socket.send(frame)
        then = msgpack.unpackb(answer)
        then.pop("http_port", None)
        assert as_then(raw.receive(), then) == then
        assert codec.decode_from_server(answer).stream == then["stream"]
    assert_answers(layerwatch.Client(own_server.url, token), tmp_path, expected, "real: ")


@first_release
def test_its_catalogue_is_refused_without_its_log(folders):
    log = folders / "duckdb/control.sqlite-wal"
    log.rename(folders / "log")
    assert log.name in refusal_to_start(folders / "duckdb")
    (folders / "log").replace(log)
    assert "is sound: 4 runs" in check(folders / "duckdb")


@first_release
def test_its_segments_are_verified_and_then_get_checksums(folders):
    path = folders / "duckdb/segments/1/1.parts.parquet"
    sound = path.read_bytes()
    flip(path, len(sound) // 4)
    assert f"run 'real': segments/1/{path.name}" in check(folders / "duckdb", code=1)
    path.write_bytes(sound)
    check(folders / "duckdb")
    # The writer's name, which nothing but a checksum of the whole file covers.
    flip(path, sound.rindex(b"parquet-cpp"))
    assert "does not match its checksum" in check(folders / "duckdb", code=1)


@first_release
def test_a_damaged_backup_that_it_certified_is_not_restored(folders, tmp_path):
    backup = folders / "duckdb"
    os.truncate(backup / "segments/1/1.parts.parquet", 5000)
    paths = [path for path in backup.rglob("*") if path.is_file()]
    files = {path.relative_to(backup).as_posix(): digest(path) for path in paths}
    (backup / "backup.json").write_text(json.dumps({"layerwatch": "", "time": 0, "files": files}))
    result = command("layerwatch_server", "restore", backup, "--data", tmp_path / "new", code=1)
    assert "run 'real': segments/1/1.parts.parquet has 5,000 bytes" in result.stderr
    assert list((tmp_path / "new").iterdir()) == []


def check(data, code=0):
    return command("layerwatch_server", "check", "--data", data, code=code).stdout
