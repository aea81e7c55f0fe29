"""Extends a run's rollups: its merged records, and then buckets of ever more steps."""

import math
import time
from collections.abc import Iterable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from layerwatch_proto.parts import Array
from layerwatch_server._reading import history, rollup_rows
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rollup_files import Index, TileCursor
from layerwatch_server._store.rollups import MERGED, TILE_ROWS, Draft
from layerwatch_server._store.row_range import joined

# A smaller run is read quickly as it is. With fewer ranks, a merged form costs too much disk.
_FEWEST_ROWS, _FEWEST_RANKS = 200_000, 8
# A level is made once the run fills so many of its buckets. The finest holds so many records of a
# series in each, and the next ones are `2**_LEVEL_BITS` times as wide.
_FEWEST_BUCKETS, _BUCKET_RECORDS, _LEVEL_BITS = 128, 16, 4
# A live run's level waits for so many whole buckets.
_LIVE_BUCKETS = 4
# Other runs get their turn after this long.
TURN_SECONDS = 1.0


def advance(stores: Stores, run: int) -> bool:
    """Add one tile. False if none was due."""
    spans = stores.records.spans(("parts", run))
    if spans["rows"].sum() < _FEWEST_ROWS:
        return False
    with stores.rollups.extending(run) as draft:
        reader, spans = RunReader(stores, run), joined(spans)
        ends = history.visible_ends(reader.streams, None)
        draft.index = replace(draft.index.as_seen(ends), ends=ends)
        whole, is_live = _whole_steps(reader, spans)
        finer = MERGED
        for level in _levels(reader, spans, draft.index):
            start, width = draft.index.end(level), 1 << level
            end = min(whole if is_live else whole + width - 1, draft.changed_from) // width * width
            if finer != MERGED and is_live:
                end = min(end, draft.index.end(finer) // width * width)
            if end - start >= (_LIVE_BUCKETS * width if is_live and level != MERGED else 1):
                _extend(stores, reader, draft, level, finer, range(start, end))
                return True
            finer = level
    return False


def _whole_steps(reader: RunReader, spans: Array) -> tuple[int, bool]:
    """The step before which no more records are expected, and whether the run is live."""
    now, latest = time.time(), history.latest_attempt(reader.streams)
    live = {each.number for each in latest if history.stream_state(each, now) == "running"}
    lasts = dict(spans[["stream", "last_step"]].tolist())
    return min((lasts[n] for n in live & lasts.keys()), default=max(lasts.values()) + 1), bool(live)


def _levels(reader: RunReader, spans: Array, index: Index) -> list[int]:
    ranks = len({each.rank for each in reader.streams})
    steps = int(spans["last_step"].max() - spans["first_step"].min()) + 1
    between = steps * len(reader.series) / spans["rows"].max()
    usual = max(math.ceil(math.log2(_BUCKET_RECORDS * max(between, 1))), 1)
    finest = min(index.tiles.keys() - {MERGED}, default=usual)
    coarse = range(finest, (steps // _FEWEST_BUCKETS).bit_length(), _LEVEL_BITS)
    return [*[MERGED] * (ranks >= _FEWEST_RANKS), *coarse]


def _extend(
    stores: Stores, reader: RunReader, draft: Draft, level: int, finer: int, steps: range
) -> None:
    if finer != MERGED:
        index = partial(stores.rollups.index, draft.run)
        tiles = TileCursor(index, finer, steps, partial(stores.rollups.read, draft.run))
        found = (rollup_rows.coarser([each], level) for each in tiles)
    else:
        # No plot shows buckets of the state.
        series = [n for n, x in enumerate(reader.series) if level == MERGED or x.kind != "state"]
        run_slice = RunSlice(None, None, steps.start, steps.stop - 1)
        has_ranks = reader.merges_ranks(run_slice)
        stretches = reader.stretches(series, run_slice, level == MERGED, with_extremes=has_ranks)
        found = (
            rollup_rows.of_merged(each) if level == MERGED else rollup_rows.buckets_of(each, level)
            for each in stretches
        )
    pieces, end = _one_turn(found, level, steps)
    if level == MERGED:
        rows = pa.concat_tables([rollup_rows.NO_MERGED, *pieces])
    else:
        rows = rollup_rows.coarser([rollup_rows.NO_BUCKETS, *pieces], level)
    stores.rollups.add(draft, level, rows.filter(pc.field("step") < end), end)


def _one_turn(found: Iterable[pa.Table], level: int, steps: range) -> tuple[list[pa.Table], int]:
    """With the step up to which they hold whole buckets."""
    pieces, deadline = [], time.monotonic() + TURN_SECONDS
    for rows in found:
        pieces.append(rows)
        end = (int(rows["step"].to_numpy().max()) + 1) >> level << level
        is_enough = sum(map(len, pieces)) >= TILE_ROWS or time.monotonic() > deadline
        if is_enough and end > steps.start:
            return pieces, end
    return pieces, steps.stop
