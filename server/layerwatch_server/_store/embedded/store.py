"""Records in a data folder."""

import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import duckdb
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._store import arrow
from layerwatch_server._store.embedded.compaction import SEAL_BYTES, Compaction, Interrupted
from layerwatch_server._store.embedded.database import RecordDatabase
from layerwatch_server._store.embedded.duckdb_file import FILE_NAME, RecordsFileError, first_line
from layerwatch_server._store.embedded.extracts import write_recent
from layerwatch_server._store.embedded.manifest import Manifest, Segment
from layerwatch_server._store.embedded.segment_cursor import SegmentCursor
from layerwatch_server._store.embedded.segments import SegmentFiles
from layerwatch_server._store.embedded.unlisted import settle
from layerwatch_server._store.position import Position
from layerwatch_server._store.record_reader import STORED_BYTES, RecordReader
from layerwatch_server._store.records import (
    Damage,
    DamageError,
    Effort,
    Extract,
    GivenUp,
    StoreError,
    Table,
    Thinning,
    Usage,
    Watermark,
)
from layerwatch_server._store.row_range import NO_SPANS, SCHEMAS, RowRange, RunTable

_Read = TypeVar("_Read")
_FAULTS = (OSError, duckdb.Error, pa.ArrowException)
_NO_ROWS = {table: schema.empty_table() for table, schema in SCHEMAS.items()}


class EmbeddedRecords(RecordReader):
    """The record store in DuckDB and Parquet files. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        if any(folder.glob("segments/*/*")) and not (folder / FILE_NAME).exists():
            raise RecordsFileError(f"{folder / FILE_NAME} is missing beside its segments")
        self._database = RecordDatabase(folder)
        self._files = SegmentFiles(folder, self._database.last_segment)
        self._compaction = Compaction(self._database, self._files)
        self._upkeep = threading.Lock()

    def settle_unlisted(self, deleted_among: Callable[[set[int]], set[int]]) -> None:
        """Adopt or remove the files that the database does not list, or refuse to go on."""
        settle(self._files.folder, self._database, deleted_among)

    def append(
        self,
        tables: Mapping[Table, pa.Table],
        watermarks: Mapping[int, Watermark],
        position: Position | None = None,
        given_up: GivenUp = (),
    ) -> None:
        # Ingest yields to sealing that has fallen behind, or reads would get ever slower.
        if self._database.manifest.generations[-1].bytes > 2 * SEAL_BYTES:
            time.sleep(0.5)
        self._database.append(tables, watermarks, position)
        self._compaction.appended_at = time.monotonic()

    def watermark(self, stream: int) -> Watermark:
        self._database.file.mend()
        return self._database.watermarks.get(stream, Watermark())

    def positions(self) -> dict[int, Position | None]:
        return dict(self._database.positions)

    def runs(self) -> set[int]:
        manifest = self._database.manifest
        listings = (manifest.segments, *(each.spans for each in manifest.generations))
        return {run for listing in listings for _, run in list(listing)}

    def ping(self) -> None:
        """It is in this process."""

    def spans(self, run_table: RunTable) -> Array:
        return self._database.manifest.spans(run_table)

    def select(self, row_range: RowRange) -> pa.Table:
        return self._retried(partial(self._unsorted, row_range))

    def sorted_stretches(self, whole: RowRange, rows: int) -> Iterator[tuple[int, pa.Table]]:
        cursor, manifest = SegmentCursor(self._files, whole), self._database.manifest
        for start, end in cursor.cut(
            manifest, whole.stretches(manifest.spans(whole.run_table), rows)
        ):
            stretch = replace(whole, start=start, end=end)
            yield end, self._retried(partial(self._sorted, cursor, stretch))

    def usage(self, run: int) -> Usage:
        manifest, size = self._database.manifest, 0
        for table in SCHEMAS:
            size += sum(segment.bytes for segment in manifest.segments.get((table, run), ()))
            size += manifest.recent_rows((table, run)) * STORED_BYTES[table]
        return Usage(int(manifest.spans(("parts", run))["rows"].sum()), size)

    def compact(self, is_stopping: Callable[[], bool], effort: Effort = "due") -> bool:
        with self._upkeep, suppress(Interrupted):
            return self._compaction.advance(is_stopping, effort)
        return False

    def thin(self, run: int, thinning: Thinning) -> None:
        with self._upkeep:
            self._compaction.thin(run, thinning)

    def delete(self, run: int) -> None:
        with self._upkeep:
            self._compaction.delete(run)

    def forget(self, streams: Collection[int]) -> None:
        self._database.forget(streams)

    def damage(self) -> list[Damage]:
        manifest, damaged = self._database.manifest, self._files.verifier.damaged()
        return [
            damage
            for segment, damage in damaged.items()
            if segment in manifest.segments.get((segment.table, segment.run), ())
        ]

    def scrub(self, seconds: float) -> None:
        with self._upkeep:
            self._files.verifier.scrub(self._database.manifest, seconds)
            self._save_checksums()

    def verify(self) -> None:
        segments = self._database.manifest.all_segments()
        with self._files.pinned(segments):
            for segment in segments:
                with suppress(DamageError):
                    self._files.verifier.require_sound(segment, most_seconds=0)
        with self._upkeep:
            self._save_checksums()

    def give_up(self, damage: Damage) -> None:
        with self._upkeep:
            for segment in self._database.manifest.segments[damage.table, damage.run]:
                if segment.path == damage.place:
                    self._compaction.drop(segment)

    @contextmanager
    def extract(
        self, runs: Mapping[int, Sequence[int]], scratch: Path, check_time: Callable[[], None]
    ) -> Iterator[list[Extract]]:
        with ExitStack() as stack:
            try:
                found = self._extract(runs, scratch, check_time, stack) if runs else []
            except _FAULTS as error:
                raise StoreError(first_line(error)) from error
            yield found

    @contextmanager
    def snapshot(self) -> Iterator[Callable[[Path], None]]:
        def write(folder: Path) -> None:
            try:
                write_database(folder)
            except duckdb.Error as error:
                raise StoreError(f"{FILE_NAME} cannot be copied: {first_line(error)}") from error
            for segment in segments:
                self._files.verifier.require_sound(segment, most_seconds=0)
                (folder / segment.path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._files.folder / segment.path, folder / segment.path)

        with ExitStack() as stack:
            with self._database.file.lock:
                segments = self._database.manifest.all_segments()
                stack.enter_context(self._files.pinned(segments))
                write_database = stack.enter_context(self._database.file.snapshot())
            yield write

    def close(self) -> None:
        self._database.file.close()

    def _save_checksums(self) -> None:
        if checksums := self._files.verifier.take_first_checksums():
            self._database.save_checksums(checksums)

    def _extract(
        self,
        runs: Mapping[int, Sequence[int]],
        scratch: Path,
        check_time: Callable[[], None],
        stack: ExitStack,
    ) -> list[Extract]:
        def attempt(manifest: Manifest) -> tuple[list[Segment], list[Extract]] | None:
            sealed = [each for run in runs for each in manifest.segments.get(("parts", run), ())]
            stack.enter_context(self._files.pinned(sealed))
            # Otherwise a segment may have gone before it was pinned.
            if manifest.segments is not self._database.manifest.segments:
                return None
            return sealed, list(write_recent(self._database, manifest, runs, scratch, check_time))

        while (taken := self._retried(attempt)) is None:
            check_time()
        segments, found = taken
        for segment in segments:
            check_time()
            with suppress(DamageError):
                self._files.verifier.require_sound(segment)
                found.append(Extract(self._files.folder / segment.path, segment.spans))
        return found

    def _retried(self, read: Callable[[Manifest], _Read]) -> _Read:
        """Compaction may remove what a manifest names. Then the next manifest has the same rows."""
        while True:
            manifest = self._database.manifest
            try:
                return read(manifest)
            except DamageError:
                if manifest is self._database.manifest:
                    raise
            except _FAULTS as error:
                with self._database.file.lock, suppress(duckdb.Error):
                    self._database.file.mend()
                if manifest is self._database.manifest:
                    raise StoreError(first_line(error)) from error

    def _unsorted(self, row_range: RowRange, manifest: Manifest) -> pa.Table:
        sealed = [
            self._files.select(segment, row_range)
            for segment in manifest.segments.get(row_range.run_table, ())
            if len(row_range.touching(segment.spans))
        ]
        return pa.concat_tables([*sealed, self._recent(row_range, manifest)])

    def _sorted(self, cursor: SegmentCursor, row_range: RowRange, manifest: Manifest) -> pa.Table:
        sealed = cursor.select(manifest, row_range.start, row_range.end)
        recent = self._recent(row_range, manifest)
        if len(sealed) == 1 and not len(recent):
            return sealed[0]
        rows = pa.concat_tables([*sealed, recent])
        return rows.take(arrow.order(rows, "series", "step", "stream"))

    def _recent(self, row_range: RowRange, manifest: Manifest) -> pa.Table:
        found = [_NO_ROWS[row_range.run_table[0]].select(row_range.columns)]
        for generation in manifest.generations:
            if len(row_range.touching(generation.spans.get(row_range.run_table, NO_SPANS))):
                found.append(self._database.select(generation, row_range))
        return pa.concat_tables(found)
