"""The protocol, spoken by a client that shares no code with layerwatch."""

import math
import struct
from concurrent.futures import ThreadPoolExecutor

import msgpack
import pytest

from tests.support.wire import columns, part


def values(client, run, **filters):
    return [(record["step"], record["mean"]) for record in client.records(run, **filters)]


def test_an_acknowledged_batch_can_be_read_at_once(raw, client):
    raw.store(part(0, 2.5), part(1, -1.0))
    assert values(client, raw.run) == [(0, 2.5), (1, -1.0)]


def test_a_resent_batch_is_stored_once(raw, client):
    gap = {"reason": "queue full", "first_step": 1, "last_step": 2, "records": 9}
    for _ in range(3):
        assert raw.ask("batch", seq=1, parts=columns(part(0)), gaps=[gap])["seq"] == 1
    assert [record["numel"] for record in client.records(raw.run)] == [1]
    assert client.run(raw.run)["dropped"] == {"queue full": 9}


def test_a_batch_out_of_order_is_refused_and_a_greeting_says_where_to_go_on(raw):
    raw.store(part(0))
    assert raw.ask("batch", seq=3)["code"] == "out_of_order"
    assert raw.ask("declare", first=5, series=[])["code"] == "out_of_order"
    welcome = raw.ask("hello", run=raw.run, name="raw")
    assert (welcome["seq"], welcome["series"], welcome["attempt"]) == (1, 1, 0)


def test_a_stream_goes_on_over_a_new_connection(raw, connect, client):
    raw.store(part(0))
    again = connect()
    again.stream, again.seq = raw.stream, 1
    again.store(part(1))
    assert len(client.records(raw.run)) == 2


def test_unknown_fields_are_ignored(raw):
    assert raw.ask("heartbeat", added_later=1)["type"] == "ack"


def batch_of(**fields):
    return {"type": "batch", "seq": 1, "parts": columns(part(0) | fields)}


def hello(**fields):
    return {"type": "hello", "stream": "another-stream", "run": "never-made", "name": "x"} | fields


ONE_PART = columns(part(0))
REFUSED = {
    "not msgpack": (b"\xc1", "malformed", "not valid msgpack"),
    "empty": (b"", "malformed", "not valid msgpack"),
    "not a map": (msgpack.packb([1]), "malformed", "not a msgpack map"),
    "trailing bytes": (msgpack.packb({"v": 1}) + b"x", "malformed", "extra data"),
    "deep nesting": (b"\x91" * 5000, "malformed", "not valid msgpack"),
    "a huge array's header": (b"\xdd\x7f\xff\xff\xff", "malformed", "exceeds max_array_len"),
    "a map as a key": (b"\x81\x80\x01", "malformed", "not valid msgpack"),
    "bad UTF-8": (b"\x81\xa1\xff\x01", "malformed", "utf-8"),
    "oversized": (bytes(9 << 20), "too_large", "the limit is 8388608"),
    "no version": (msgpack.packb({"type": "heartbeat"}), "malformed", "version"),
    "a later version": ({"v": 2, "type": "anything"}, "unknown_version", "version 2"),
    "an unknown type": ({"type": "ack"}, "malformed", "$.type"),
    "a stranger": ({"type": "heartbeat", "stream": "never-greeted"}, "unknown_stream", "hello"),
    "a wrong type": ({"type": "batch", "seq": "1"}, "malformed", "$.seq"),
    "a number past 64 bits": ({"type": "batch", "seq": 2**64 - 1}, "malformed", "$.seq"),
    "a short column": (batch_of() | {"parts": ONE_PART | {"mean": b"1"}}, "malformed", "`mean`"),
    "a missing column": (batch_of() | {"parts": {"series": bytes(4)}}, "malformed", "`step`"),
    "missing buckets": (
        batch_of() | {"parts": ONE_PART | {"buckets": b"\1\0"}},
        "malformed",
        "bucket_data",
    ),
    "a wild bucket": (
        batch_of()
        | {"parts": ONE_PART | {"buckets": b"\1\0", "bucket_data": struct.pack("<hH", -32768, 1)}},
        "malformed",
        "key",
    ),
    "an undeclared series": (batch_of(series=7), "out_of_order", "series 7"),
    "a NaN": (batch_of(mean=math.nan), "malformed", "`mean` is not finite"),
    "a negative step": (batch_of(step=-1), "malformed", "`step`"),
    "impossible counts": (batch_of(nans=2), "malformed", "exceed `numel`"),
    "an unknown kind": (
        {"type": "declare", "first": 1, "series": [["train", "", "weights", ""]]},
        "malformed",
        "weights",
    ),
    "a long name": (hello(name="x" * 513), "malformed", "$.name"),
    "a slash in an id": (hello(run="a/b"), "malformed", "$.run"),
    "a config with NaN": (hello(config='{"a": NaN}'), "malformed", "config"),
    "a config that is a list": (hello(config="[]"), "malformed", "config"),
    "a deep config": (hello(config='{"a":' * 40 + "1" + "}" * 40), "over_limit", "nests"),
    "a bottomless config": (hello(config='{"a":' + "[" * 10**5), "malformed", "config"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_message_is_refused_and_counted_and_disturbs_nothing(raw, connect, client, name):
    message, code, cause = REFUSED[name]
    bystander = connect()
    bystander.open()
    before = client.health()["refused"].get(code, 0)
    if isinstance(message, dict):
        message = msgpack.packb({"v": 1, "stream": raw.stream} | message)
    raw.socket.send(message)
    bystander.store(part(0, 3.0))
    refusal = raw.receive()
    assert (refusal["v"], refusal["type"], refusal["code"]) == (1, "refusal", code)
    assert cause in refusal["detail"]
    assert client.health()["refused"][code] == before + 1
    raw.store(part(0, 2.0))
    assert values(client, raw.run) + values(client, bystander.run) == [(0, 2.0), (0, 3.0)]


def test_a_refusal_names_its_batch(raw):
    refusal = raw.ask("batch", seq=1, parts=columns(part(0, series=9)))
    assert (refusal["stream"], refusal["seq"]) == (raw.stream, 1)


def test_a_message_of_several_frames_is_refused(raw):
    raw.socket.send_multipart([b"", b"x"])
    assert "one frame" in raw.receive()["detail"]


def test_a_run_cannot_be_joined_from_another_project(raw, connect):
    assert raw.ask("hello", run=raw.run, name="x", project="other")["code"] == "run_conflict"
    assert raw.ask("hello", run="another run", name="x")["code"] == "run_conflict"


def test_many_runs_write_at_once(connect, client):
    def write(numbered):
        number, raw = numbered
        raw.open()
        for seq in range(1, 41):
            raw.send("batch", seq=seq, parts=columns(part(seq, number)))
        while raw.receive()["seq"] < 40:
            pass

    writers = [connect() for _ in range(24)]
    with ThreadPoolExecutor(len(writers)) as pool:
        list(pool.map(write, enumerate(writers)))
    for number, raw in enumerate(writers):
        assert values(client, raw.run) == [(seq, number) for seq in range(1, 41)]


@pytest.mark.parametrize("launches", [("launch-1", "launch-2"), (None, None)])
def test_ranks_share_an_attempt_and_a_relaunch_opens_another(connect, launches):
    run = connect().run
    attempts = [
        connect().open(run=run, rank=rank, world_size=2, launch=launch)["attempt"]
        for launch in launches
        for rank in (1, 0)
    ]
    assert attempts == [0, 0, 1, 1]
