"""One stream's unacknowledged batches on disk.

Each file begins with the stream's greeting and series, so it can be uploaded without the others.
The lock tells `layerwatch sync`, on the same machine, that the last file may grow.
"""

import errno
import os
import shutil
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import filelock

from layerwatch._transport import spool_format
from layerwatch._transport.sizes import in_messages
from layerwatch._transport.spool_format import EntryKind, SpoolEntry
from layerwatch_proto import codec
from layerwatch_proto.messages import Declare, Hello, Series

SUFFIX = ".spool"
_FILE_BYTES = 2 << 20
# A run's checkpoints may go to the same disk.
_RESERVE_BYTES = 1 << 30


@dataclass
class SpoolFile:
    """One file of a stream's spool, and what it holds."""

    path: Path
    last_seq: int = 0
    bytes: int = 0
    records: int = 0


class Spool:
    """One stream's spool files, which it reads, and removes once the server has stored them."""

    def __init__(self, files: Sequence[SpoolFile] = ()) -> None:
        self.files = list(files)
        self._loaded: list[SpoolEntry] = []

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def find(self, seq: int) -> SpoolEntry | None:
        """This batch, or else the first after it that still exists."""
        if not (self._loaded and self._loaded[0].seq <= seq <= self._loaded[-1].seq):
            self._loaded = []
            for file in self.files[bisect_left(self.files, seq, key=attrgetter("last_seq")) :]:
                self._loaded = _batches(file)
                if self._loaded and self._loaded[-1].seq >= seq:
                    break
        position = bisect_left(self._loaded, seq, key=attrgetter("seq"))
        return self._loaded[position] if position < len(self._loaded) else None

    def release(self, seq: int) -> None:
        while self.files and self.files[0].last_seq <= seq:
            with suppress(OSError):
                self._remove(self.files.pop(0))
        if not self.files:
            self._loaded = []

    def _remove(self, file: SpoolFile) -> None:
        file.path.unlink()


class OwnSpool(Spool):
    """The spool that a running process writes."""

    def __init__(self, folder: Path, server: str, hello: Hello, series: Sequence[Series]) -> None:
        super().__init__()
        self.folder = folder
        self._hello = hello
        self._series = series
        self._lock = lock_of(folder, hello.stream)
        self._head = [
            SpoolEntry(EntryKind.SERVER, server.encode()),
            SpoolEntry(EntryKind.HELLO, codec.encode(hello)),
        ]
        # How many of the head's entries the last file has.
        self._written = self._file_limit = 0

    def append(self, batch: SpoolEntry) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        disk = shutil.disk_usage(self.folder)
        if disk.free - len(batch.frame) < min(_RESERVE_BYTES, disk.total // 20):
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        if not self._lock.is_locked:
            with suppress(OSError, NotImplementedError):
                self._lock.acquire(timeout=1)
        self._head += self._declarations(self._head[-1].seq)
        last = self.files[-1] if self.files else None
        if last and last.bytes < self._file_limit and last.path.exists():
            self._write(last, self._head[self._written :], batch)
        else:
            self._begin_file(batch)

    def forget_uploaded(self) -> None:
        """`layerwatch sync` removes files, oldest first, which makes room."""
        while self.files and not os.path.lexists(self.files[0].path):
            self.files.pop(0)

    def close(self) -> None:
        with suppress(OSError):
            for file in self.files[-2:]:
                with file.path.open("r+b") as opened:
                    os.fsync(opened.fileno())
        self._unlock()

    def release(self, seq: int) -> None:
        super().release(seq)
        # A lock takes a descriptor, and a sweep may have hundreds of open runs.
        if not self.files:
            self._unlock()

    def _unlock(self) -> None:
        if self._lock.is_locked:
            with suppress(OSError):
                self._lock.release()
                Path(self._lock.lock_file).unlink()

    def _begin_file(self, batch: SpoolEntry) -> None:
        file = SpoolFile(self.folder / f"{self._hello.stream}.{batch.seq:012}{SUFFIX}")
        try:
            file.path.touch(0o600)
            self._write(file, self._head, batch)
        except OSError:
            file.path.unlink(missing_ok=True)
            raise
        self.files.append(file)
        self._file_limit = max(_FILE_BYTES, 16 * sum(len(entry.frame) for entry in self._head))

    def _declarations(self, first: int) -> list[SpoolEntry]:
        entries = []
        for series in in_messages(self._series[first:]):
            frame = codec.encode(Declare(self._hello.stream, first, series))
            first += len(series)
            entries.append(SpoolEntry(EntryKind.DECLARE, frame, seq=first))
        return entries

    def _write(self, file: SpoolFile, head: list[SpoolEntry], batch: SpoolEntry) -> None:
        # All batches depend on the head, so it is written twice.
        data = b"".join(map(spool_format.pack, (*head, *head, batch)))
        with file.path.open("r+b") as opened:
            # Over whatever a failed write has left.
            opened.seek(file.bytes)
            opened.write(data)
        file.bytes += len(data)
        file.last_seq, file.records = batch.seq, file.records + batch.records
        self._written = len(self._head)


def lock_of(folder: Path, stream: str) -> filelock.BaseFileLock:
    return filelock.FileLock(folder / f"{stream}.lock")


def _batches(file: SpoolFile) -> list[SpoolEntry]:
    try:
        data = file.path.read_bytes()
    except FileNotFoundError:
        return []
    batches = {e.seq: e for e in spool_format.unpack(data) if e.is_batch and e.seq <= file.last_seq}
    return sorted(batches.values(), key=attrgetter("seq"))
