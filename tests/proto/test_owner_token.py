"""The owner's token file, and the kernel's word on whose a socket is."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from layerwatch_proto import loopback, owner_token, tokens
from tests.support.servers import require


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "layerwatch" / owner_token.FILE_NAME


def test_servers_that_start_at_once_agree(file):
    with ThreadPoolExecutor(8) as pool:
        (token,) = {
            job.result() for job in [pool.submit(owner_token.find_or_create) for _ in range(8)]
        }
    assert owner_token.find_all() == [token] == file.read_text().split()


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.chmod(0o640),
        lambda file: file.write_text(file.read_text()[:30]),
        lambda file: file.write_bytes(b"\xff"),
        lambda file: file.write_text(tokens.create(b"0" * 40)),
    ],
    ids=["readable", "cut short", "not text", "a shared server's"],
)
def test_a_harmed_file_is_not_used_and_is_replaced(file, harm):
    before = owner_token.find_or_create()
    harm(file)
    assert owner_token.find_all() == []
    assert [owner_token.find_or_create()] == owner_token.find_all() != [before]


def test_another_users_file_is_neither_used_nor_replaced(file):
    require(os.geteuid() == 0, "the right to give a file away")
    theirs = owner_token.find_or_create()
    os.chown(file, 65534, -1)
    assert [owner_token.find_or_create()] == owner_token.find_all() != [theirs]
    assert file.read_text().split() == [theirs]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST", "127.0.0.2", "[::1]", "0.0.0.0"])
def test_names_of_loopback(host):
    assert loopback.is_loopback(host)
    assert not loopback.is_loopback(f"{host}.example.org")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_closed_connection_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = listening.getsockname()
        assert loopback.is_own_listener("localhost", address[1])
        with socket.create_connection(address):
            accepted, caller = listening.accept()
            assert loopback.is_own_caller(caller, address)
        with accepted:
            assert loopback.is_own_caller(caller, address) is False
    assert not loopback.is_own_listener(*address)
