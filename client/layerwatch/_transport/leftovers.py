"""Finds the streams in a spool folder, whether their processes have ended or not."""

import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from layerwatch._transport import spool_format
from layerwatch._transport.spool import SUFFIX, Spool, SpoolFile, lock_of
from layerwatch._transport.spool_format import EntryKind, SpoolEntry
from layerwatch_proto import codec, limits
from layerwatch_proto.errors import ProtocolError
from layerwatch_proto.messages import Declare, Hello, Series

_ABANDONED_SECONDS = 86_400.0


class LeftSpool(Spool):
    """A spool that another process wrote, and may still be writing."""

    def __init__(self) -> None:
        super().__init__()
        # A file that its process may still add to.
        self.growing: SpoolFile | None = None

    def _remove(self, file: SpoolFile) -> None:
        if file is not self.growing and file.path.stat().st_size == file.bytes:
            file.path.unlink()


@dataclass
class Leftover:
    """What a spool folder holds of one stream."""

    stream: str
    is_locked: bool
    changed: float = 0.0
    spool: LeftSpool = field(default_factory=LeftSpool)
    server: str | None = None
    hello: Hello | None = None
    series: list[Series] = field(default_factory=list)
    has_ended: bool = False
    # Why it cannot be uploaded.
    fault: str | None = None

    @property
    def is_running(self) -> bool:
        """A cluster's file system may keep its locks to one node, so another's proves nothing."""
        host = self.hello and self.hello.environment.get("host")
        is_recent = time.time() - self.changed < _ABANDONED_SECONDS
        return self.is_locked or (is_recent and host not in (None, socket.gethostname()))

    @property
    def last_seq(self) -> int:
        return max((file.last_seq for file in self.spool.files), default=0)

    def add(self, path: Path, data: bytes) -> None:
        file = SpoolFile(path, self.last_seq, len(data))
        for entry in spool_format.unpack(data):
            if not entry.is_batch:
                self._note(entry)
            # A running process may be in the middle of writing it.
            elif (entry.frame or not self.is_running) and _is_sane(entry):
                file.last_seq = max(file.last_seq, entry.seq)
                file.records += entry.records
                self.has_ended |= entry.kind == EntryKind.LAST_BATCH
        self.spool.files.append(file)
        self.spool.growing = file if self.is_running and not self.has_ended else None

    def _note(self, entry: SpoolEntry) -> None:
        if entry.kind == EntryKind.SERVER and entry.frame:
            self.server = entry.frame.decode(errors="replace")
        is_wanted = entry.kind == EntryKind.HELLO and self.hello is None
        if is_wanted or (entry.kind == EntryKind.DECLARE and entry.seq > len(self.series)):
            with suppress(ProtocolError):
                message = codec.decode_from_client(entry.frame)
                if isinstance(message, Hello):
                    self.hello = message
                elif isinstance(message, Declare) and message.first <= len(self.series):
                    self.series += message.series[len(self.series) - message.first :]


def find(folder: Path) -> list[Leftover]:
    """In the order in which they began."""
    paths: dict[str, list[Path]] = {}
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        paths.setdefault(path.name.partition(".")[0], []).append(path)
    found = [_read(folder, stream, own) for stream, own in paths.items()]
    found = [each for each in found if each.spool.files or each.fault]
    return sorted(found, key=lambda each: (each.hello and each.hello.started) or 0.0)


def _read(folder: Path, stream: str, paths: list[Path]) -> Leftover:
    leftover = Leftover(stream, _is_locked(folder, stream))
    try:
        for path in paths:
            with suppress(FileNotFoundError):
                leftover.changed = path.stat().st_mtime
                leftover.add(path, path.read_bytes())
    except (OSError, spool_format.LaterVersionError) as error:
        leftover.fault = f"{path} cannot be read: {getattr(error, 'strerror', error)}"
    if leftover.hello is None and leftover.last_seq:
        leftover.fault = leftover.fault or f"{paths[0]} has lost the name of its run"
    return leftover


def _is_locked(folder: Path, stream: str) -> bool:
    lock = lock_of(folder, stream)
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(timeout=0):
            Path(lock.lock_file).unlink()
    except (OSError, NotImplementedError):
        return True
    return False


def _is_sane(entry: SpoolEntry) -> bool:
    return max(entry.seq, entry.first_step, entry.last_step, entry.records) <= limits.LARGEST_COUNT
