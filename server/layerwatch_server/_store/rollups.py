"""Keeps each large run's rollups true to its records: what a change touches is dropped."""

import logging
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from layerwatch_proto.parts import Array
from layerwatch_server._store import arrow
from layerwatch_server._store.control import ControlStore
from layerwatch_server._store.control_runs import DeletedError
from layerwatch_server._store.record_reader import NO_END
from layerwatch_server._store.records import RecordStore
from layerwatch_server._store.rollup_files import FAULTS, Index, RollupFiles, Tile

logger = logging.getLogger("layerwatch_server")

# The level of records that are merged over the ranks. Any other has buckets of `2**level` steps.
MERGED = 0
TILE_ROWS = 1 << 18


@dataclass
class Draft:
    """A run's rollups as they are being extended."""

    run: int
    index: Index
    # The lowest step whose records have changed since it began.
    changed_from: int


class Rollups:
    """All runs' rollups, for either record store. Any thread may use it."""

    def __init__(
        self, folder: Path, records: RecordStore, control: ControlStore, are_trusted: bool
    ) -> None:
        self._folder = folder
        self._records = records
        self._control = control
        self._indexes: dict[int, Index] = {}
        self._changed = records.runs()
        self._changes: list[Mapping[int, int]] = []
        self._draft: Draft | None = None
        self._lock, self._drafting = threading.Lock(), threading.Lock()
        for path in folder.glob("*"):
            if not (are_trusted and path.name.isdecimal() and self._load(int(path.name))):
                shutil.rmtree(path, ignore_errors=True)

    def index(self, run: int) -> Index | None:
        return self._indexes.get(run)

    def bytes_of(self, run: int) -> int:
        levels = index.tiles.values() if (index := self.index(run)) else ()
        return sum(tile.bytes for own in levels for tile in own)

    def read(
        self,
        run: int,
        tile: Tile,
        steps: range,
        series: Array | None = None,
        columns: Sequence[str] | None = None,
    ) -> pa.Table | None:
        """None if the tile has been replaced, or is damaged. Then the index no longer has it."""
        try:
            return self._files(run).read(tile, steps, series, columns)
        except FAULTS as error:
            levels = index.tiles.values() if (index := self.index(run)) else ()
            if any(each.name == tile.name for own in levels for each in own):
                logger.warning("a rollup is made anew", extra={"detail": str(error)})
                with self.changing({run: tile.start}):
                    pass
            return None

    @contextmanager
    def changing(self, first_steps: Mapping[int, int]) -> Iterator[None]:
        """Inside the block, each of these runs' records may change, from that step on."""
        with self._lock:
            self._changes.append(first_steps)
            for run, step in first_steps.items():
                if (index := self.index(run)) and any(step < index.end(x) for x in index.tiles):
                    self._indexes[run] = index.before(step)
            if (draft := self._draft) and draft.run in first_steps:
                draft.changed_from = min(draft.changed_from, first_steps[draft.run])
        try:
            yield
        finally:
            with self._lock:
                self._changes.remove(first_steps)
                self._changed.update(first_steps)

    @contextmanager
    def rewriting(self, run: int) -> Iterator[None]:
        """Inside the block, any of the run's records may go."""
        with self.changing({run: 0}):
            with self._drafting:
                self._indexes.pop(run, None)
                self._files(run).remove()
            yield

    def take_changed(self) -> set[int]:
        """The runs whose records have changed since the last call."""
        with self._lock:
            changed, self._changed = self._changed, set()
        return changed

    @contextmanager
    def extending(self, run: int) -> Iterator[Draft]:
        """Read the run's streams and records inside the block, and `add` what is made of them."""
        with self._drafting:
            origin = self._origin(run)
            with self._lock:
                known = self.index(run)
                index = replace(known, origin=origin) if known else Index(origin)
                changed_from = min(
                    (each.get(run, NO_END) for each in self._changes), default=NO_END
                )
                self._draft = draft = Draft(run, index, changed_from)
            streams = (each.number for each in self._control.runs.streams(run))
            draft.index = replace(index, seqs={n: self._records.watermark(n).seq for n in streams})
            try:
                yield draft
            finally:
                self._draft = None

    def add(self, draft: Draft, level: int, rows: pa.Table, end: int) -> None:
        """The rows follow the level's last tile, and are joined with the small ones before them."""
        files, tiles = self._files(draft.run), list(draft.index.tiles.get(level, ()))
        start, pieces, size = draft.index.end(level), [rows], len(rows)
        while tiles and tiles[-1].rows <= min(2 * size + 1000, TILE_ROWS - size):
            if (known := self.read(draft.run, tiles[-1], range(NO_END))) is None:
                return
            start, pieces, size = tiles.pop().start, [known, *pieces], size + len(known)
        rows = pa.concat_tables(pieces)
        tiles.append(files.write(rows.take(arrow.order(rows, "series", "step")), start, end))
        index = replace(draft.index, tiles=draft.index.tiles | {level: tiles})
        with self._lock:
            self._indexes[draft.run] = index = index.before(draft.changed_from)
        files.save(index)

    def _files(self, run: int) -> RollupFiles:
        return RollupFiles(self._folder / str(run))

    def _origin(self, run: int) -> tuple[float, float | None]:
        row = self._control.runs.numbered(run)
        return row.created, row.thinned

    def _load(self, run: int) -> bool:
        """Batches that came after the index was saved may have had any of their spans' steps."""
        index, watermark = self._files(run).load(), self._records.watermark
        with suppress(DeletedError):
            is_same = index is not None and index.origin == self._origin(run)
            if index and is_same and all(watermark(n).seq >= x for n, x in index.seqs.items()):
                spans = self._records.spans(("parts", run))[["stream", "last_seq", "first_step"]]
                later = [step for n, seq, step in spans.tolist() if seq > index.seqs.get(n, 0)]
                self._indexes[run] = index.before(min(later, default=NO_END))
        return run in self._indexes
