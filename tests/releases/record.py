"""Keeps what this version stores and sends, in a folder that all later versions must open.

python -m tests.releases.record tests/releases/VERSION
"""

import getpass
import json
import lzma
import socket
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path
from unittest import mock

import msgpack

from layerwatch._transport import spool_format
from tests.support import histories
from tests.support.servers import Server
from tests.support.wire import RawClient


def exchange(spool, address):
    """Each message of a real client, with the server's answer."""
    (path,) = spool.glob("spool/*.spool")
    entries = spool_format.unpack(path.read_bytes())
    frames = [each.frame for each in entries if each.kind != spool_format.EntryKind.SERVER]
    with closing(RawClient(address).socket) as connection:
        return [(frame, connection.send(frame) or connection.recv()) for frame in frames]


def fill(server, spool):
    try:
        said = exchange(spool, server.start().address)
        # So that some rows lie in segments, and some do not.
        server.client.compact()
        histories.send_made_up_runs(server.address, steps=100)
        return said, histories.answers(server.client, server.data.parent)
    finally:
        assert server.stop() == 0


def pack(folder, names, target):
    def anonymous(member):
        return None if member.issym() else member.replace(uname="", gname="", mtime=0, deep=False)

    with tarfile.open(target, "w:xz") as archive:
        for name in names:
            archive.add(folder / name, name, filter=anonymous)


def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        with (
            mock.patch.object(socket, "gethostname", return_value="node"),
            mock.patch.object(getpass, "getuser", return_value="trainer"),
        ):
            histories.spool_real_run(work / "job", steps=30)
        server = Server(work / "duckdb")
        token = server.token("read", "default")
        said, answers = fill(server, work / "job")
        other = Server(work / "clickhouse", flags=["--store", f"chdb://{work}/chdb"])
        assert fill(other, work / "job")[1] == answers
        pack(work, ["duckdb", "clickhouse", "chdb", "job"], target / "folders.tar.xz")
    (target / "wire.msgpack").write_bytes(msgpack.packb(said))
    expected = json.dumps({"token": token, "answers": answers})
    (target / "expected.json.xz").write_bytes(lzma.compress(expected.encode()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
