"""Seals recent rows into segments, joins small segments, and thins them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from layerwatch_proto.parts import Array
from layerwatch_server._store.embedded.database import RecordDatabase
from layerwatch_server._store.embedded.manifest import Generation, Segment
from layerwatch_server._store.embedded.segments import SegmentFiles
from layerwatch_server._store.records import DamageError, Effort, StoreError, Thinning
from layerwatch_server._store.row_range import SCHEMAS, RunTable, joined

SEAL_BYTES = 600 << 20
# Recent rows are slower to read, so a server that has the time seals them sooner.
_SEAL_SECONDS, _EARLY_SECONDS, _EARLY_BYTES = 600.0, 30.0, 100 << 20
# A lull is a good time to seal, if there is enough to be worth it.
_LULL_SECONDS, _LULL_BYTES = 3.0, 8 << 20
# A segment is sorted in memory.
_SEGMENT_BYTES = 80 << 20
# Segments under half that size are joined when there are this many, or no more are coming.
_MANY = 6


class Interrupted(Exception):
    """Sealing was given up because the server is stopping."""


class Compaction:
    """Rewrites the embedded store's rows: it seals, joins, thins and deletes them.

    One thread at a time may use it.
    """

    def __init__(self, database: RecordDatabase, files: SegmentFiles) -> None:
        self.appended_at = self._sealed_at = time.monotonic()
        self._database = database
        self._files = files
        self._deleted: set[int] = set()
        self._unreadable: set[RunTable] = set()

    def advance(self, is_stopping: Callable[[], bool], effort: Effort) -> bool:
        if is_due := self._is_sealing_due(effort):
            self.seal(is_stopping)
        if effort == "due":
            return is_due or self._join_any(is_thorough=False)
        while effort == "all" and not is_stopping() and self._join_any(is_thorough=True):
            pass
        return is_due

    def seal(self, is_stopping: Callable[[], bool] = lambda: False) -> None:
        """All rows that have arrived so far."""
        if self._database.manifest.generations[-1].rows:
            self._database.begin_generation()
        for generation in self._database.manifest.generations[:-1]:
            self._exchange(self._segments_of(generation, is_stopping), (), generation)
        self._database.file.shrink()
        self._sealed_at = time.monotonic()

    def thin(self, run: int, thinning: Thinning) -> None:
        self._seal_if_recent(run)
        for table in SCHEMAS:
            whole = joined(self._database.manifest.spans((table, run)))
            self._filter((table, run), partial(thinning.stays, table, whole=whole))
        # Without the log, the list would name files that are gone, and none that can replace them.
        self._database.file.shrink()

    def drop(self, segment: Segment) -> None:
        self._exchange((), [segment])

    def delete(self, run: int) -> None:
        """Its segments go first, since sealing the other runs' rows needs room."""
        self._deleted.add(run)
        sealed = self._database.manifest.segments
        self._exchange((), [each for table in SCHEMAS for each in sealed.get((table, run), ())])
        self._seal_if_recent(run)
        self._deleted.remove(run)

    def _seal_if_recent(self, run: int) -> None:
        if any(self._database.manifest.recent_rows((table, run)) for table in SCHEMAS):
            self.seal()

    def _is_sealing_due(self, effort: Effort) -> bool:
        *waiting, current = self._database.manifest.generations
        now = time.monotonic()
        is_lull = effort == "parting" or now - self.appended_at > _LULL_SECONDS
        age = now - self._sealed_at
        enough = _LULL_BYTES if is_lull else _EARLY_BYTES if age > _EARLY_SECONDS else SEAL_BYTES
        is_due = effort == "all" or age > _SEAL_SECONDS or current.bytes >= enough
        return bool(waiting) or (current.rows > 0 and is_due)

    def _segments_of(
        self, generation: Generation, is_stopping: Callable[[], bool]
    ) -> Iterator[Segment]:
        for run_table in [each for each in generation.spans if each[1] not in self._deleted]:
            rows = 0
            for segment in self._written(run_table, self._database.rows_of(generation, run_table)):
                yield segment
                rows += segment.rows
                if is_stopping():
                    raise Interrupted
            # The generation is about to be dropped, and the file may have been reopened meanwhile.
            if rows != generation.spans[run_table]["rows"].sum():
                raise StoreError(f"sealing read only {rows} of run {run_table[1]}'s rows")

    def _join_any(self, is_thorough: bool) -> bool:
        manifest, damaged = self._database.manifest, self._files.verifier.damaged()
        is_quiet = time.monotonic() - self._sealed_at > _LULL_SECONDS
        for run_table, segments in manifest.segments.items():
            small = [each for each in segments if each.unpacked_bytes < _SEGMENT_BYTES // 2]
            small = [each for each in small if each not in damaged]
            has_stopped = is_quiet and run_table not in manifest.generations[-1].spans
            is_due = len(small) >= (2 if is_thorough or has_stopped else _MANY)
            if is_due and run_table not in self._unreadable:
                self._join(run_table, small)
                return True
        return False

    def _join(self, run_table: RunTable, small: Sequence[Segment]) -> None:
        """As many neighbours as fit in one segment."""
        small = sorted(small, key=lambda each: each.spans["first_step"].min())
        sizes = np.cumsum([segment.unpacked_bytes for segment in small])
        chosen = small[: sizes.searchsorted(_SEGMENT_BYTES)]
        try:
            rows = pa.concat_tables(map(self._files.read, chosen))
        except DamageError:
            # It is known now, so the next choice leaves it out.
            return
        except (OSError, pa.ArrowException):
            # A file that cannot be opened must not hold up all other upkeep.
            self._unreadable.add(run_table)
            raise
        self._exchange([self._files.write(run_table, rows)], chosen)

    def _filter(self, run_table: RunTable, kept: Callable[[pa.Table], Array]) -> None:
        old = self._database.manifest.segments.get(run_table, ())
        tables = (rows.filter(kept(rows)) for rows in map(self._files.read, old))
        batches = (batch for table in tables for batch in table.to_batches())
        self._exchange(self._written(run_table, batches), old)

    def _written(self, run_table: RunTable, batches: Iterable[pa.RecordBatch]) -> Iterator[Segment]:
        held, size = [], 0
        for batch in filter(len, batches):
            held.append(batch)
            size += batch.nbytes
            if size >= _SEGMENT_BYTES:
                yield self._files.write(run_table, pa.Table.from_batches(held))
                held, size = [], 0
        if held:
            yield self._files.write(run_table, pa.Table.from_batches(held))

    def _exchange(
        self, new: Iterable[Segment], old: Sequence[Segment], sealed: Generation | None = None
    ) -> None:
        written: list[Segment] = []
        try:
            written.extend(new)
        except BaseException:
            self._files.remove(written)
            raise
        try:
            self._database.exchange(written, old, sealed)
        finally:
            # A commit that fails may have gone through all the same. Only the file knows.
            self._database.file.mend()
            listed = set(self._database.manifest.all_segments())
            self._files.remove({*written, *old} - listed)
