"""The file `sum.NAME` beside a SQLite database: its last commit, and its checksum at that commit.

It is written after each commit and not synced, so it may lag behind the database, but never leads.
"""

import os
import sqlite3
import struct
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from layerwatch_server._errors import StartupError
from layerwatch_server._store.position import Position, Starts, latest

# The start, the commits and the checksum. Their own CRC-32 follows.
_FIELDS = struct.Struct("<16sQQ")


class Summary(NamedTuple):
    """A database's position, and the checksum of its pages there."""

    position: Position
    checksum: int


class SumFile:
    """Reads and writes one database's sum, and holds the database against it."""

    def __init__(self, database: Path) -> None:
        # Under another prefix, so that a copy of `access.sqlite*` brings no older sum along.
        self.path = database.with_name(f"sum.{database.stem}")
        self._database = database
        self._log = Path(f"{database}-wal")

    def read(self) -> Summary | None:
        """None if it is missing or damaged."""
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return None
        if content != _with_crc(content[: _FIELDS.size]) or len(content) < _FIELDS.size:
            return None
        start, commits, checksum = _FIELDS.unpack_from(content)
        return Summary(Position(start.decode(), commits), checksum)

    def write(self, summary: Summary) -> None:
        """In place, which needs no room. One that stays behind does no harm."""
        (start, commits), checksum = summary
        content = _with_crc(_FIELDS.pack(start.encode(), commits, checksum))
        with suppress(OSError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, content)
                os.ftruncate(descriptor, len(content))
            finally:
                os.close(descriptor)

    def require_database(self) -> None:
        """SQLite would make a new one in its place, and delete its log."""
        if is_empty(self._database):
            if not is_empty(self._log):
                raise StartupError(
                    f"{self._database} is missing or empty beside {self._log.name}: "
                    "put it back, or restore a backup"
                )
            if self.read() is not None:
                raise self._refusal("is missing or empty")

    def verify(
        self,
        noted: Summary | None,
        starts: Starts,
        connection: sqlite3.Connection,
        checksum: Callable[[], int],
    ) -> None:
        """Read `noted` first, since another process may be writing."""
        if noted is not None and not noted.position.is_in(starts):
            raise self._refusal(
                "lacks its latest changes, so it is an older copy, is another folder's, or has "
                f"lost some of {self._log.name}"
            )
        if noted is not None and noted.position == latest(starts):
            if checksum() != noted.checksum:
                log = "" if is_empty(self._log) else f"or {self._log.name} "
                raise self._refusal(f"{log}is damaged, or was changed by another program")
            return
        ((verdict,),) = connection.execute("PRAGMA integrity_check(1)").fetchall()
        if verdict != "ok":
            cause = " ".join(verdict.split())
            raise StartupError(f"{self._database} is damaged ({cause}): restore a backup")

    def _refusal(self, fault: str) -> StartupError:
        return StartupError(
            f"{self._database} {fault}: put the right file back, or restore a backup. "
            f"To take it as it is, delete {self.path.name}"
        )


def is_empty(path: Path) -> bool:
    return not (path.exists() and path.stat().st_size)


def _with_crc(fields: bytes) -> bytes:
    return fields + zlib.crc32(fields).to_bytes(4, "little")
