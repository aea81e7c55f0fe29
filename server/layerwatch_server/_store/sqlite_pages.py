"""A checksum over a SQLite database's pages, which SQLite itself does not keep.

The layouts are those of SQLite's documented file format, its log (`-wal`) and its index (`-shm`).
"""

import os
import struct
import zlib
from array import array
from pathlib import Path

_LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
# A frame's page number, and in the last frame of a commit, the number of pages.
_FRAME = struct.Struct(">II")
# The number of committed frames, and the salt, which changes when the log starts over.
_INDEX = struct.Struct("=16xI12x8s")
# Counters in the file's header that a faithful copy does not preserve.
_UNSTEADY = ((24, 28), (40, 44), (92, 100))
# The page here is set aside for locks, and never written.
_LOCK_OFFSET = 1 << 30
_PAGES_AT_ONCE = 256


def checksum_of(content: bytes, page_bytes: int) -> int:
    return sum(_sums(content, 1, page_bytes))


class PageSums:
    """The checksum of each page of a database, which follows its commits through the log.

    Closing a descriptor releases all of a process's locks on that file. So close this only after
    the database's connections, and keep one of those open for as long as this is used.
    """

    def __init__(self, path: Path, page_bytes: int) -> None:
        self._path, self._page_bytes = path, page_bytes
        self._file = os.open(path, os.O_RDONLY)
        self._index: int | None = None
        self._salt, self._frames = b"", 0
        self._sums = array("I")
        while content := os.read(self._file, _PAGES_AT_ONCE * page_bytes):
            self._sums.extend(_sums(content, len(self._sums) + 1, page_bytes))
        self._total = sum(self._sums)

    def checksum(self) -> int:
        """As of the last commit. Call it after each, since the next may overwrite the log."""
        frames, salt = self._committed()
        if salt != self._salt:
            self._salt, self._frames = salt, 0
        if frames > self._frames:
            size = _FRAME_HEADER_BYTES + self._page_bytes
            with Path(f"{self._path}-wal").open("rb") as log:
                log.seek(_LOG_HEADER_BYTES + self._frames * size)
                for _ in range(self._frames, frames):
                    self._apply(log.read(size))
            self._frames = frames
        return self._total

    def close(self) -> None:
        for descriptor in (self._file, self._index):
            if descriptor is not None:
                os.close(descriptor)

    def _committed(self) -> tuple[int, bytes]:
        if self._index is None:
            try:
                self._index = os.open(f"{self._path}-shm", os.O_RDONLY)
            except FileNotFoundError:
                return 0, b""
        frames, salt = _INDEX.unpack(os.pread(self._index, _INDEX.size, 0))
        return frames, salt

    def _apply(self, frame: bytes) -> None:
        number, pages = _FRAME.unpack_from(frame)
        sums = self._sums
        sums.extend([0] * (number - len(sums)))
        new = _page_sum(frame[_FRAME_HEADER_BYTES:], number)
        self._total += new - sums[number - 1]
        sums[number - 1] = new
        if pages:
            self._total -= sum(sums[pages:])
            del sums[pages:]


def _sums(content: bytes, first_number: int, page_bytes: int) -> list[int]:
    starts = enumerate(range(0, len(content), page_bytes), first_number)
    return [_page_sum(content[start : start + page_bytes], number) for number, start in starts]


def _page_sum(page: bytes, number: int) -> int:
    if (number - 1) * len(page) == _LOCK_OFFSET:
        return 0
    for start, end in _UNSTEADY if number == 1 else ():
        page = page[:start] + bytes(end - start) + page[end:]
    return zlib.crc32(page, number)
