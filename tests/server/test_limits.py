"""Past a limit the refusal is quick, memory stays bounded, and the others are still served."""

import math
import signal
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import psutil
import pytest

import layerwatch
from layerwatch_proto import limits
from layerwatch_server._ingest import fair_queue
from tests.support.servers import Server, wait_for
from tests.support.wire import columns, part


def test_turns_go_to_whoever_has_cost_least(monkeypatch):
    clock, queue, served = [0.0], fair_queue.FairQueue(), []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for peer, count in ((b"heavy", 3), (b"light", 12)):
        for _ in range(count):
            assert queue.add(fair_queue.QueuedMessage(peer, b"", memoryview(b"")))
    while queue:
        with queue.next() as queued:
            clock[0] += 1.0 if queued.peer == b"heavy" else 0.125
            served.append(queued.peer[:1])
    assert (b"".join(served), queue.bytes) == (b"h" + b"l" * 8 + b"h" + b"l" * 4 + b"h", 0)


def test_a_token_gains_nothing_by_more_connections(monkeypatch):
    clock, queue, served = [0.0], fair_queue.FairQueue(), []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for peer in list(range(10)) * 50:
        queue.add(
            fair_queue.QueuedMessage(bytes([peer]), b"many" if peer else b"one", memoryview(b""))
        )
    for _ in range(90):
        with queue.next() as queued:
            clock[0] += 1.0
            served.append(queued.key)
    assert served.count(b"one") == 45


def test_a_flood_does_not_starve_another_client(own_server, connect):
    flooder, other = (connect(own_server.start()), connect(own_server))
    flooder.open()
    parts = columns(*map(part, range(3000)))
    for seq, steps in enumerate(np.arange(300_000, dtype="<i8").reshape(100, -1), 1):
        flooder.send("batch", seq=seq, parts=parts | {"step": steps.tobytes()})
    flooder.send("hello", stream=f"{flooder.stream}2", run="behind", name="")
    # Two frames are refused as they are read, so this answer shows that all before it is in line.
    flooder.socket.send_multipart([b"", b""])
    while (reply := flooder.receive())["type"] == "ack":
        pass
    assert "one frame" in reply["detail"]
    other.open()
    created = {run["id"]: run["created"] for run in own_server.client.runs()}
    assert created[other.run] < created.get("behind", math.inf)
    own_server.process.kill()


def test_too_many_waiting_messages_are_refused(own_server, connect):
    raw = connect(own_server.start())
    raw.socket.rcvhwm = raw.socket.sndhwm = 0
    raw.open()
    starts = range(10_000, 10_000 + 9 * 6 * limits.WAITING_MESSAGES, 9)
    small = [columns(*map(part, range(start, start + 9))) for start in starts]
    # Otherwise the server might keep up with their sending.
    own_server.process.send_signal(signal.SIGSTOP)
    for seq, parts in enumerate([columns(*map(part, range(10_000))), *small], 1):
        raw.send("batch", seq=seq, parts=parts)
    own_server.process.send_signal(signal.SIGCONT)
    while (reply := raw.receive())["type"] == "ack":
        pass
    assert (reply["code"], "2048 messages" in reply["detail"]) == ("too_fast", True)
    own_server.process.kill()


def test_a_connection_carries_only_so_many_streams(connect):
    raw = connect()
    for number in range(limits.STREAMS_PER_CONNECTION + 1):
        reply = raw.ask(
            "hello",
            stream=f"{raw.stream}{number}",
            run=raw.run,
            name="",
            world_size=99,
            rank=number,
        )
    assert (reply["code"], connect().open()["type"]) == ("too_fast", "welcome")


def test_a_message_of_many_empty_containers_is_refused(raw):
    raw.send("heartbeat", padding=[[{}] * 4000] * 2000)
    assert raw.receive().items() >= {"code": "too_large", "type": "refusal"}.items()


@pytest.mark.parametrize("frame_bytes", [1 << 20, 200])
def test_a_message_without_end_is_cut_before_it_fills_the_memory(own_server, connect, frame_bytes):
    raw, server = connect(own_server.start()), psutil.Process(own_server.process.pid)
    raw.open()
    before, sent = server.memory_info().rss, 0
    ready = b"\x05READY\x0bSocket-Type" + struct.pack(">I", 6) + b"DEALER"
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00" + b"NULL".ljust(52, b"\0")
    frames = (b"\x03" + struct.pack(">Q", frame_bytes) + bytes(frame_bytes)) * (
        (1 << 20) // frame_bytes
    )
    with socket.create_connection(("127.0.0.1", own_server.ingest_port), timeout=30) as endless:
        endless.sendall(greeting + bytes([4, len(ready)]) + ready)
        answer = b""
        while b"READY" not in answer:
            answer += endless.recv(1000)
        with suppress(ConnectionError):
            while sent < 1000:
                endless.sendall(frames)
                sent += 1
                assert server.memory_info().rss - before < 500 << 20
    assert 30 < sent < 1000
    assert wait_for(lambda: own_server.client.health()["refused"]) == {"hoarding": 1}
    # One that sends as much in whole messages stays connected.
    for _ in range(30):
        assert raw.ask("heartbeat", padding=bytes(7 << 20))["type"] == "ack"
    assert own_server.client.health()["refused"] == {"hoarding": 1}


def test_each_token_has_its_own_rate(tmp_path):
    server = Server(tmp_path / "data", flags=["--auth"]).configure(
        "[limits]\nrequests_per_second = 2"
    )
    flooder, other = (server.token("read", "*") for _ in range(2))
    try:
        headers = {"Authorization": f"Bearer {flooder}"}
        with httpx.Client(base_url=f"{server.start().url}/api/v1", headers=headers) as http:
            assert {http.get("/runs").status_code for _ in range(20)} == {200}
            answers = (http.get("/runs") for _ in range(1000))
            refusal = next(each for each in answers if each.status_code == 429)
            assert (refusal.headers["retry-after"], "2 requests a" in refusal.text) == ("1", True)
            assert http.get("/health").status_code == 200
            assert (
                http.get("/runs", headers={"Authorization": f"Bearer {other}"}).status_code == 200
            )
        # The client waits and tries again.
        assert [layerwatch.Client(server.url, flooder).runs() for _ in range(3)] == [[]] * 3
    finally:
        server.stop()


def test_one_callers_slow_queries_leave_room_for_anothers(tmp_path):
    server = Server(tmp_path / "data", flags=["--auth"]).configure("[limits]\nsql_seconds = 3600")
    greedy, other = (layerwatch.Client(server.url, server.token("read", "*")) for _ in range(2))
    server.start()
    with ThreadPoolExecutor(4) as pool:
        try:
            endless = "SELECT sum(hash(range)) FROM range(1000000000000000)"
            jobs = [pool.submit(greedy.sql, endless) for _ in range(4)]
            (child,) = wait_for(server.sql_processes)
            assert other.sql("SELECT 1")["rows"] == [[1]]
            assert not any(job.done() for job in jobs)
        finally:
            # A query does not hold up a stop, and does not outlive the server.
            assert server.stop() == 0
    assert not child.is_running()
