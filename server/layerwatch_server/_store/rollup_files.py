"""One run's rollups on disk: Parquet files for ranges of steps, and an index that lists them."""

import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from layerwatch_proto.parts import Array
from layerwatch_server._store import parquet

# Rollups of any other version are made anew.
_VERSION = 1
_INDEX = "index.json"
FAULTS = (OSError, pa.ArrowException)


class Tile(Struct, frozen=True):
    """One file, sorted by series and step. Only its steps from `start` up to `end` count."""

    name: str
    start: int
    end: int
    rows: int
    bytes: int


class Index(Struct, frozen=True):
    """A run's rollups, and the state of its records that they were made from."""

    # When the run was created and last thinned.
    origin: tuple[float, float | None]
    # By stream: its last batch, and the step from which a later attempt hides it.
    seqs: dict[int, int] = {}
    ends: dict[int, int] = {}
    # By level. Each one's tiles follow each other from step 0.
    tiles: dict[int, list[Tile]] = {}
    version: int = _VERSION

    def end(self, level: int) -> int:
        return own[-1].end if (own := self.tiles.get(level)) else 0

    def before(self, step: int) -> "Index":
        """Without this step and later ones. A level's buckets are `2**level` steps wide."""
        tiles = {
            level: [
                msgspec.structs.replace(tile, end=min(tile.end, step >> level << level))
                for tile in own
                if tile.start < step >> level << level
            ]
            for level, own in self.tiles.items()
        }
        return msgspec.structs.replace(self, tiles=tiles)

    def as_seen(self, ends: dict[int, int]) -> "Index":
        """What holds for a reader to whom the streams end at these steps."""
        seen = ((end, ends.get(stream, 0)) for stream, end in self.ends.items())
        moved = [min(pair) for pair in seen if pair[0] != pair[1]]
        return self.before(min(moved)) if moved else self


class TileCursor:
    """One read's way through a level's tiles, which may be replaced or cut while it goes."""

    def __init__(
        self,
        index: Callable[[], Index | None],
        level: int,
        steps: range,
        read: Callable[[Tile, range], pa.Table | None],
    ) -> None:
        # The first step that it has not read. In the end, that is for a finer form to give.
        self.end = steps.start
        self._index = index
        self._level = level
        self._stop = steps.stop
        self._read = read

    def __iter__(self) -> Iterator[pa.Table]:
        while self.end < self._stop and (index := self._index()):
            tiles = (each for each in index.tiles.get(self._level, ()) if self.end < each.end)
            if (tile := next(tiles, None)) is None:
                return
            if (rows := self._read(tile, range(self.end, self._stop))) is not None:
                self.end = min(tile.end, self._stop)
                if len(rows):
                    yield rows


class RollupFiles:
    """The folder of one run's rollups. Nothing is synced, since all of it can be made again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self) -> Index | None:
        try:
            index = msgspec.json.decode((self._folder / _INDEX).read_bytes(), type=Index)
        except (OSError, msgspec.DecodeError):
            return None
        return index if index.version == _VERSION else None

    def save(self, index: Index) -> None:
        """It removes the files that the index does not list."""
        (draft := self._folder / "draft").write_bytes(msgspec.json.encode(index))
        draft.replace(self._folder / _INDEX)
        listed = {tile.name for own in index.tiles.values() for tile in own}
        for path in self._folder.glob("*.parquet"):
            if path.name not in listed:
                path.unlink()

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def write(self, rows: pa.Table, start: int, end: int) -> Tile:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{secrets.token_hex(8)}.parquet"
        parquet.write(rows, path)
        return Tile(path.name, start, end, len(rows), path.stat().st_size)

    def read(
        self, tile: Tile, steps: range, series: Array | None, columns: Sequence[str] | None
    ) -> pa.Table:
        """`series` is in rising order."""
        with pq.ParquetFile(self._folder / tile.name, page_checksum_verification=True) as file:
            groups = parquet.groups_with(series, *parquet.series_ranges(file.metadata))
            rows = file.read_row_groups(groups, columns, use_threads=len(groups) > 2)
        own = rows["step"].to_numpy()
        is_wanted = (own >= steps.start) & (own < min(steps.stop, tile.end))
        if series is not None:
            is_wanted &= parquet.has_series(rows, series)
        return rows if np.all(is_wanted) else rows.filter(is_wanted)
