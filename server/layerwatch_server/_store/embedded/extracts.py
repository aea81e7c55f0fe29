"""Copies many runs' recent rows into a few Parquet files, without waiting for them to be sealed."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from layerwatch_server._store import arrow
from layerwatch_server._store.disk import shortage
from layerwatch_server._store.embedded.database import RecordDatabase
from layerwatch_server._store.embedded.manifest import Generation, Manifest
from layerwatch_server._store.record_reader import NO_END
from layerwatch_server._store.records import MOST_ROWS_AT_ONCE, Extract, StoreError
from layerwatch_server._store.row_range import RowRange, spans_by_run


def write_recent(
    database: RecordDatabase,
    manifest: Manifest,
    runs: Mapping[int, Sequence[int]],
    folder: Path,
    check_time: Callable[[], None],
) -> Iterator[Extract]:
    """`runs` has the series that are wanted of each."""
    for generation in manifest.generations:
        for own, steps in _portions(generation, runs):
            check_time()
            if cause := shortage(folder):
                raise StoreError(cause)
            series = np.unique(np.concatenate([runs[each] for each in own]))
            if len(rows := database.parts_of(generation, own, series, steps)):
                rows = arrow.with_split(rows.take(arrow.order(rows, "stream", "series", "step")))
                path = folder / f"{secrets.token_hex(8)}.parquet"
                pq.write_table(rows, path, use_dictionary=False)
                yield Extract(path, np.concatenate(list(spans_by_run(rows).values())))


def _portions(
    generation: Generation, runs: Mapping[int, Sequence[int]]
) -> Iterator[tuple[list[int], range]]:
    """Small runs together, and a large one in stretches of steps."""
    small, rows = list[int](), 0
    for run in filter(runs.get, runs):
        if (spans := generation.spans.get(("parts", run))) is None:
            continue
        if (count := int(spans["rows"].sum())) > MOST_ROWS_AT_ONCE:
            whole = RowRange(("parts", run), spans["stream"].tolist(), "step", 0, NO_END, ())
            yield from (([run], range(*each)) for each in whole.stretches(spans, MOST_ROWS_AT_ONCE))
            continue
        small, rows = [*small, run], rows + count
        if rows > MOST_ROWS_AT_ONCE:
            yield small, range(NO_END)
            small, rows = [], 0
    if small:
        yield small, range(NO_END)
