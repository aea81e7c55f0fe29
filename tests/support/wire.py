"""A client written from proto/README.md alone, with none of layerwatch's code."""

import base64
import hashlib
import math
import random
import secrets
import struct

import msgpack
import zmq
from zmq.utils import z85

COLUMNS = {"series": "I", "step": "q", "time": "d"}
COLUMNS |= dict.fromkeys(("numel", "zeros", "nans", "infs"), "q")
COLUMNS |= dict.fromkeys(("mean", "spread", "min", "max", "abs_mean"), "d")


def part(step, value=1.0, series=0, **fields):
    moments = {"mean": value, "spread": 0, "min": value, "max": value, "abs_mean": abs(value)}
    counts = {"numel": 1, "zeros": 0, "nans": 0, "infs": 0}
    return {"series": series, "step": step, "time": 1e9} | counts | moments | fields


def columns(*parts):
    """A part may have `weight_l2`, and a `histogram` of weights by key."""
    found = {
        name: struct.pack(f"<{len(parts)}{code}", *(each.get(name, 0) for each in parts))
        for name, code in (COLUMNS | {"weight_l2": "d"}).items()
    }
    if any(histograms := [each.get("histogram", {}) for each in parts]):
        found["buckets"] = struct.pack(f"<{len(parts)}H", *map(len, histograms))
        found["bucket_data"] = b"".join(
            struct.pack("<hH", *b) for h in histograms for b in h.items()
        )
    return found


class RawClient:
    def __init__(self, address, token=None):
        self.stream = secrets.token_hex(16)
        self.run = secrets.token_hex(8)
        self.seq = 0
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 20_000
        if token is not None:
            secret = z85.encode(hashlib.sha256(f"layerwatch curve {token}".encode()).digest())
            self.socket.curve_secretkey = secret
            self.socket.curve_publickey = zmq.curve_public(secret)
            self.socket.curve_serverkey = z85.encode(
                base64.urlsafe_b64decode(token[3:] + "==")[32:]
            )
        self.socket.connect(address)

    def send(self, message_type, **fields):
        message = {"v": 1, "type": message_type, "stream": self.stream} | fields
        self.socket.send(msgpack.packb(message))

    def receive(self):
        return msgpack.unpackb(self.socket.recv())

    def ask(self, message_type, **fields):
        self.send(message_type, **fields)
        return self.receive()

    def open(self, series=(("train", "", "metric", "loss"),), **hello):
        self.run = hello.pop("run", self.run)
        welcome = self.ask("hello", run=self.run, **{"name": "raw"} | hello)
        assert welcome["type"] == "welcome", welcome
        assert self.ask("declare", first=0, series=series)["type"] == "ack"
        return welcome

    def store(self, *parts, **fields):
        self.seq += 1
        reply = self.ask("batch", seq=self.seq, parts=columns(*parts), **fields)
        assert (reply["type"], reply["seq"]) == ("ack", self.seq), reply

    def finish(self):
        self.store(end={"outcome": "finished"})
        return self.run


def falling_loss(steps, spike_at=None):
    noise = random.Random(steps[0])
    values = {step: 0.3 + 2 * math.exp(-step / 20) + noise.gauss(0, 0.02) for step in steps}
    return [part(step, 9.0 if step == spike_at else value) for step, value in values.items()]
