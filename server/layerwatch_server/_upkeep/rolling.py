"""Extends a run's rollups: its merged records, and then buckets of ever more steps."""

import math
import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from layerwatch_proto.parts import Array
from layerwatch_server._reading import history, rollup_rows
from layerwatch_server._reading.records import RunReader, RunSlice
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.rollup_files import Index, TileCursor
from layerwatch_server._store.rollups import MERGED, Draft
from layerwatch_server._store.row_range import RowRange, joined

# A smaller run is read quickly as it is. With fewer ranks, a merged form costs too much disk.
_FEWEST_ROWS, _FEWEST_RANKS = 200_000, 8
# A level is made once the run fills so many of its buckets. The finest holds so many records of a
# series in each, and the next ones are `2**_LEVEL_BITS` times as wide.
_FEWEST_BUCKETS, _BUCKET_RECORDS, _LEVEL_BITS = 128, 16, 4
# A live run's level waits for so many whole buckets.
_LIVE_BUCKETS = 4
# A turn reads about so many rows, and of each step only so many at once.
_TURN_ROWS, _STEP_ROWS = 2_000_000, 1 << 17


def advance(stores: Stores, run: int) -> bool:
    """Add one tile. False if none was due."""
    spans = stores.records.spans(("parts", run))
    if spans["rows"].sum() < _FEWEST_ROWS:
        return False
    with stores.rollups.extending(run) as draft:
        reader, streams = RunReader(stores, run), joined(spans)
        ends = history.visible_ends(reader.streams, None)
        draft.index = replace(draft.index.as_seen(ends), ends=ends)
        whole, is_live = _whole_steps(reader, streams)
        finer, rows = MERGED, _TURN_ROWS
        for level in _levels(reader, streams, draft.index):
            start, width = draft.index.end(level), 1 << level
            end = min(whole if is_live else whole + width - 1, draft.changed_from) // width * width
            if finer != MERGED and is_live:
                end = min(end, draft.index.end(finer) // width * width)
            if end - start >= (_LIVE_BUCKETS * width if is_live and level != MERGED else 1):
                end = _turn_end(run, spans, range(start, end), rows, width)
                _extend(stores, reader, draft, level, finer, range(start, end))
                return True
            # The next level reads this one, which stands for so many times more rows.
            finer, rows = level, rows * (len(streams) if level == MERGED else _BUCKET_RECORDS)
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


def _turn_end(run: int, spans: Array, steps: range, rows: int, width: int) -> int:
    """So that the steps up to there hold about so many rows, in whole buckets."""
    streams = np.unique(spans["stream"]).tolist()
    whole = RowRange(("parts", run), streams, "step", steps.start, steps.stop, ())
    ends = [end for _, end in islice(whole.stretches(spans, rows, rows), 2)]
    return min(-(-ends[0] // width) * width, steps.stop) if len(ends) > 1 else steps.stop


def _from_records(reader: RunReader, level: int, steps: range) -> Iterator[pa.Table]:
    """A few series at a time, since one step of a thousand ranks would fill the memory."""
    # No plot shows buckets of the state.
    series = [n for n, x in enumerate(reader.series) if level == MERGED or x.kind != "state"]
    run_slice = RunSlice(None, None, steps.start, steps.stop - 1)
    has_ranks, count = reader.merges_ranks(run_slice), max(_STEP_ROWS // len(reader.streams), 1)
    for start in range(0, len(series), count):
        own = series[start : start + count]
        for each in reader.stretches(own, run_slice, level == MERGED, _STEP_ROWS, has_ranks):
            yield (
                rollup_rows.of_merged(each)
                if level == MERGED
                else rollup_rows.buckets_of(each, level)
            )


def _extend(
    stores: Stores, reader: RunReader, draft: Draft, level: int, finer: int, steps: range
) -> None:
    found: Iterable[pa.Table] = _from_records(reader, level, steps)
    if finer != MERGED:
        index = partial(stores.rollups.index, draft.run)
        tiles = TileCursor(index, finer, steps, partial(stores.rollups.read, draft.run))
        found = (rollup_rows.coarser([each], level) for each in tiles)
    if level == MERGED:
        rows = pa.concat_tables([rollup_rows.NO_MERGED, *found])
    else:
        rows = rollup_rows.coarser([rollup_rows.NO_BUCKETS, *found], level)
    stores.rollups.add(draft, level, rows, steps.stop)
