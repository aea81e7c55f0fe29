"""Holds segments against their checksums: before their first read, when changed, and in rounds."""

import errno
import math
import re
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from layerwatch_server._store.disk import digest
from layerwatch_server._store.embedded.manifest import Manifest, Segment
from layerwatch_server._store.records import Damage, DamageError, Table
from layerwatch_server._store.row_range import NO_SPANS, SCHEMAS, joined, spans_by_run

_PATH = re.compile(r"segments/(0|[1-9]\d*)/([1-9]\d*)\.(parts|sketches)\.parquet", re.ASCII)
# A disk can change a file and not its times, so each is read again after so long.
_TRUSTED_SECONDS = 7 * 86_400.0
# In one turn of a round. For most, that is only a look at their size and times.
_MOST_AT_ONCE = 500
_MISSING, _UNREADABLE = "is missing", "cannot be read from the disk"
_CHANGED = "does not match its checksum"


class _Verdict(NamedTuple):
    """What was found of a segment, when, and how its file then looked."""

    fault: str | None
    time: float
    appearance: tuple[int, ...] | None


class SegmentVerifier:
    """Remembers which segments are sound and which are damaged. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._verdicts: dict[Segment, _Verdict] = {}
        self._damaged: dict[Segment, Damage] = {}
        # Of the segments that had none, and the numbers of those that have yet to be saved.
        self._first_checksums: dict[int, str] = {}
        self._unsaved: list[int] = []
        self._round: list[Segment] = []

    def damaged(self) -> dict[Segment, Damage]:
        return self._damaged.copy()

    def trust(self, segment: Segment) -> None:
        self._verdicts[segment] = _Verdict(None, time.monotonic(), self._appearance(segment))

    def forget(self, segment: Segment) -> None:
        self._verdicts.pop(segment, None)
        self._damaged.pop(segment, None)

    def require_sound(self, segment: Segment, most_seconds: float = math.inf) -> None:
        """A verdict holds for so long, or until the file looks different."""
        verdict, appearance = self._verdicts.get(segment), self._appearance(segment)
        now = time.monotonic()
        if (
            verdict is None
            or verdict.appearance != appearance
            or now >= verdict.time + most_seconds
        ):
            verdict = self._verdicts[segment] = _Verdict(self._fault(segment), now, appearance)
        if verdict.fault is None:
            self._damaged.pop(segment, None)
            return
        damage = Damage(segment.run, segment.table, segment.path, verdict.fault, segment.spans)
        self._damaged[segment] = damage
        raise DamageError(str(damage))

    def scrub(self, manifest: Manifest, seconds: float) -> None:
        """One turn of a round through all segments, the newest first. Nothing may remove any."""
        if not self._round:
            self._round = sorted(manifest.all_segments(), key=lambda each: each.number)
        deadline, looked_at = time.monotonic() + seconds, 0
        while self._round and looked_at < _MOST_AT_ONCE and time.monotonic() < deadline:
            segment = self._round.pop()
            looked_at += segment in self._verdicts
            try:
                self.require_sound(segment, _TRUSTED_SECONDS)
            except DamageError:
                if segment not in manifest.segments.get((segment.table, segment.run), ()):
                    self.forget(segment)

    def take_first_checksums(self) -> dict[int, str]:
        """By number, those of version 1's segments that were verified since the last call."""
        numbers = [self._unsaved.pop() for _ in range(len(self._unsaved))]
        return {number: self._first_checksums[number] for number in numbers}

    def _appearance(self, segment: Segment) -> tuple[int, ...] | None:
        try:
            facts = (self._folder / segment.path).stat()
        except OSError:
            return None
        return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns

    def _fault(self, segment: Segment) -> str | None:
        path = self._folder / segment.path
        try:
            if (size := path.stat().st_size) != segment.bytes:
                return f"has {size:,} bytes in place of {segment.bytes:,}"
            if checksum := segment.checksum or self._first_checksums.get(segment.number):
                return None if digest(path) == checksum else _CHANGED
            found = described(self._folder, segment)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return _MISSING
        except OSError as error:
            # Any other error, such as too many open files, says nothing about this one.
            if error.errno not in (errno.EIO, errno.EACCES, errno.EBADMSG):
                raise
            return _UNREADABLE
        if found is None or found.checksum is None or not hold_the_same([found], [segment]):
            return _CHANGED
        self._first_checksums[segment.number] = found.checksum
        self._unsaved.append(segment.number)
        return None


def unlisted_files(folder: Path, listed: Iterable[Segment]) -> list[Segment]:
    """With only what their names say."""
    known = {segment.path for segment in listed}
    names = {path.relative_to(folder).as_posix() for path in folder.glob("segments/*/*.parquet")}
    tables: dict[str, Table] = {table: table for table in SCHEMAS}
    return [
        Segment(int(match[2]), tables[match[3]], int(match[1]), 0, 0, NO_SPANS)
        for match in map(_PATH.fullmatch, sorted(names - known))
        if match
    ]


def described(folder: Path, named: Segment) -> Segment | None:
    """As its file has it. None if that fails its pages' checksums, or is not this run's."""
    path, schema = folder / named.path, SCHEMAS[named.table]
    content = path.read_bytes()
    try:
        with pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True) as file:
            rows = file.read(use_threads=False).select(schema.names).cast(schema)
    except (OSError, pa.ArrowException, KeyError, ValueError):
        return None
    if (spans := spans_by_run(rows)).keys() != {named.run}:
        return None
    facts = {"bytes": len(content), "unpacked_bytes": rows.nbytes, "checksum": digest(path)}
    return replace(named, spans=spans[named.run], **facts)


def hold_the_same(some: Iterable[Segment], others: Iterable[Segment]) -> bool:
    """Whether each stream has as many rows in both, over the same batches and steps."""
    first, second = (joined(np.concatenate([s.spans for s in each])) for each in (some, others))
    return bool(first.tolist() == second.tolist())
