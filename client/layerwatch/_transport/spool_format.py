"""A spool file is a row of entries, each with checksums, so damage costs only what it touches."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

VERSION = 1
_MAGIC = b"\xf7LWS"
# After the magic: version, kind, the payload's length and checksum, and the batch's four numbers.
_HEADER = struct.Struct("<4sHHII4Q")
_CHECKSUM = struct.Struct("<I")


class EntryKind(IntEnum):
    """What an entry holds."""

    SERVER, HELLO, DECLARE, BATCH, LAST_BATCH = range(5)


class LaterVersionError(Exception):
    """A later layerwatch wrote the spool, in a form that this one cannot read."""


@dataclass(frozen=True, slots=True)
class SpoolEntry:
    """One message, in memory or in a spool file."""

    kind: int
    # A message of the wire protocol or, for SERVER, an address. Empty if it is damaged.
    frame: bytes
    seq: int = 0
    # The gap that a batch would leave.
    first_step: int = 0
    last_step: int = 0
    records: int = 0

    @property
    def is_batch(self) -> bool:
        return self.kind in (EntryKind.BATCH, EntryKind.LAST_BATCH)


def pack(entry: SpoolEntry) -> bytes:
    numbers = (entry.seq, entry.first_step, entry.last_step, entry.records)
    payload = (len(entry.frame), zlib.crc32(entry.frame))
    header = _HEADER.pack(_MAGIC, VERSION, entry.kind, *payload, *numbers)
    return b"".join((header, _CHECKSUM.pack(zlib.crc32(header)), entry.frame))


def unpack(data: bytes) -> Iterator[SpoolEntry]:
    """After damage, it goes on at the next header that is whole."""
    start = data.find(_MAGIC)
    while 0 <= start <= len(data) - _HEADER.size - _CHECKSUM.size:
        header = data[start : start + _HEADER.size]
        following = start + 1
        if _CHECKSUM.unpack_from(data, start + _HEADER.size) == (zlib.crc32(header),):
            _, version, kind, length, checksum, *numbers = _HEADER.unpack(header)
            if version > VERSION:
                raise LaterVersionError(f"it has spool version {version}: upgrade layerwatch")
            following = start + _HEADER.size + _CHECKSUM.size
            frame = data[following : following + length]
            is_whole = len(frame) == length and zlib.crc32(frame) == checksum
            following += length if is_whole else 0
            yield SpoolEntry(kind, frame if is_whole else b"", *numbers)
        start = data.find(_MAGIC, following)
