"""Coverage-guided fuzzing: python -m tests.fuzz.targets codec|spool CORPUS [libFuzzer's flags]"""

import struct
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["layerwatch", "layerwatch_proto"]):
    from layerwatch._transport import leftovers, spool_format
    from layerwatch._transport.backlog import Backlog
    from layerwatch_proto import codec, sketches
    from layerwatch_proto.columns import from_columns, to_columns
    from layerwatch_proto.errors import ProtocolError
    from layerwatch_proto.messages import Batch, Hello

_folder = tempfile.TemporaryDirectory()


def fuzz_codec(data):
    """Any bytes give a refusal, or a message that survives another trip."""
    with suppress(ProtocolError):
        codec.decode_from_server(data)
    try:
        message = codec.decode_from_client(data)
        if isinstance(message, Hello):
            codec.check_config(message.config)
        if isinstance(message, Batch):
            list(map(sketches.check, message.sketches))
            for columns in (message.parts, *(call.parts for call in message.calls)):
                canonical = to_columns(from_columns(columns))
                assert to_columns(from_columns(canonical)) == canonical
    except ProtocolError:
        return
    assert codec.decode_from_client(codec.encode(message)) == message


def with_right_checksums(data):
    """Otherwise the fuzzer would never get past them."""
    data, start = bytearray(data), -1
    while 0 <= (start := data.find(b"\xf7LWS", start + 1)) <= len(data) - 52:
        (length,) = struct.unpack_from("<I", data, start + 8)
        struct.pack_into("<I", data, start + 12, zlib.crc32(data[start + 52 :][:length]))
        struct.pack_into("<I", data, start + 48, zlib.crc32(data[start : start + 48]))
    return bytes(data)


def fuzz_spool(data):
    """Any file gives a fault, or batches whose numbers rise to the last without a hole."""
    for content in (data, with_right_checksums(data)):
        Path(_folder.name, "a-stream.1.spool").write_bytes(content)
        (left,) = leftovers.find(Path(_folder.name))
        backlog, seq = Backlog(left.stream, left.spool, left.last_seq), 0
        while left.fault is None and (batch := backlog.after(seq)):
            assert seq < batch.seq <= left.last_seq
            assert batch.frame
            seq = batch.seq
        assert left.fault is not None or seq == left.last_seq
        with suppress(spool_format.LaterVersionError):
            assert sum(len(entry.frame) for entry in spool_format.unpack(content)) <= len(content)


if __name__ == "__main__":
    atheris.Setup(
        [sys.argv[0], *sys.argv[2:]], {"codec": fuzz_codec, "spool": fuzz_spool}[sys.argv[1]]
    )
    atheris.Fuzz()
