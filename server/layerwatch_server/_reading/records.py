"""Reads a run's records: in stretches for the other readers, or as a page."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from layerwatch_proto.fields import public_fields
from layerwatch_proto.messages import LEARNING_RATE_PREFIX, LOSS_SCALE, SKIPPED, LayerInfo
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.layout import WEIGHT_KINDS, orders
from layerwatch_server._reading import history, rollup_rows
from layerwatch_server._reading.ranks import MergedRecords, merge_ranks
from layerwatch_server._reading.values import Values, columns_for, of_one_rank, of_rows
from layerwatch_server._store import arrow
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import MOST_ROWS_AT_ONCE, Scan
from layerwatch_server._store.rollup_files import Index, Tile, TileCursor
from layerwatch_server._store.rollups import MERGED
from layerwatch_server._store.rows import SeriesName

Key = tuple[int, int]
Items = list[dict[str, Any]]


@dataclass(frozen=True)
class RunSlice:
    """Which of a run's streams and steps to read."""

    rank: int | None = None
    attempt: int | None = None
    min_step: int = 0
    max_step: int | None = None

    @property
    def end(self) -> int:
        return history.NO_END if self.max_step is None else self.max_step + 1


@dataclass(frozen=True)
class SeriesFilter:
    """Which of a run's series to read. `layer` is a name or a glob, and an exact name wins."""

    layer: str | None = None
    kind: str | None = None
    tensor: str | None = None
    phase: str | None = None


class RunReader:
    """Reads one run's merged records, with the streams and series that it had at first.

    Each request or job makes its own.
    """

    def __init__(
        self, stores: Stores, run: int, check_time: Callable[[], None] = lambda: None
    ) -> None:
        """`check_time` may raise, between two stretches."""
        self._check_time = check_time
        self._stores = stores
        self._run = run
        self.streams = stores.control.runs.streams(run)
        self.series = stores.control.structure.series(run)
        self._ranks = {stream.number: stream.rank for stream in self.streams}

    def select(self, wanted: SeriesFilter) -> list[int]:
        layer, layers = wanted.layer, {name.layer for name in self.series}
        if layer is not None:
            layers = {layer} if layer in layers else {n for n in layers if fnmatchcase(n, layer)}
        chosen = [
            number
            for number, name in enumerate(self.series)
            if name.kind != "state"
            and name.layer in layers
            and wanted.kind in (None, name.kind)
            and wanted.tensor in (None, name.tensor)
            and wanted.phase in (None, name.phase)
        ]
        # Asked for by its name alone, the user's own `loss` comes without the signal of that name.
        logged = [number for number in chosen if self.series[number].kind == "metric"]
        if wanted.tensor is not None and logged:
            return [number for number in chosen if self.series[number].kind != "signal"]
        return chosen

    def select_one_phase(self, wanted: SeriesFilter) -> list[int]:
        """By default, those of training if there are any."""
        return self.select(replace(wanted, phase=wanted.phase or "train")) or self.select(wanted)

    def layers(self) -> dict[str, LayerInfo]:
        """Those of all attempts, each as its latest described it."""
        return {
            layer.name: layer
            for attempt in sorted({stream.attempt for stream in self.streams})
            for layer in self._stores.control.structure.layers(self._run, attempt)
        }

    def execution_order(self) -> Callable[[int], float]:
        """For a series, its layer's place in the forward pass. Infinite if that is unknown."""
        layers = self.layers()
        ends, starts = orders(layers)

        def place(series: int) -> float:
            _, layer, kind, _ = self.series[series]
            # A layer has its place by when it returns, but the model's input comes first.
            if kind == "input" and (layers[layer].root if layer in layers else not layer):
                return -1
            return (starts if kind in WEIGHT_KINDS else ends).get(layer, np.inf)

        return place

    def merges_ranks(self, run_slice: RunSlice) -> bool:
        return run_slice.rank is None and len(set(self._ranks.values())) > 1

    def stretches(
        self,
        series: Sequence[int],
        run_slice: RunSlice,
        histograms: bool = False,
        rows: int = MOST_ROWS_AT_ONCE,
        with_extremes: bool = False,
    ) -> Iterator[MergedRecords]:
        """Consecutive stretches of steps, each sorted by series and step."""
        tiles = self._tiles(MERGED, series, run_slice, rollup_rows.merged_columns(histograms))
        yield from map(rollup_rows.to_merged, tiles)
        columns = arrow.PARTS.names if histograms else arrow.WITHOUT_HISTOGRAMS
        for table in self._read(series, replace(run_slice, min_step=tiles.end), columns, rows):
            records = merge_ranks(arrow.from_table(table), self._ranks, with_extremes)
            yield records if run_slice.rank is None else _whole(records)

    def values(self, series: Sequence[int], run_slice: RunSlice, field: str) -> Iterator[Values]:
        """The same stretches, as one field. One rank's need only a few columns, and no copy."""
        if self.merges_ranks(run_slice):
            for each in self.stretches(series, run_slice):
                yield of_rows(each.parts.rows, field, ~each.complete)
        else:
            may_lack_shards = run_slice.rank is None and any(s.world_size > 1 for s in self.streams)
            columns = columns_for(field, may_lack_shards)
            for table in _ahead(self._read(series, run_slice, columns, MOST_ROWS_AT_ONCE)):
                yield of_one_rank(table, field)

    def levels(self, run_slice: RunSlice, columns: int) -> list[int]:
        """Of the rollups whose buckets may be no wider than so many columns, the coarsest first."""
        if (index := self._index(run_slice)) is None:
            return []
        first = max(run_slice.min_step, min(each.first_step or 0 for each in self.streams))
        last = min(run_slice.end - 1, history.last_step(self.streams) or 0)
        coarse = sorted(index.tiles.keys() - {MERGED}, reverse=True)
        return [x for x in coarse if (last >> x - 1) - (first >> x - 1) >= columns]

    def extremes(
        self, series: Sequence[int], run_slice: RunSlice, field: str, level: int = MERGED
    ) -> Iterator[Values]:
        """The values, with those of replicas that differ. At a level, only its buckets' ends."""
        has_ranks = self.merges_ranks(run_slice)
        if level != MERGED:
            known = index.tiles if (index := self._index(run_slice)) else {}
            finer = max((each for each in known if each < level), default=MERGED)
            start = min(-(-run_slice.min_step >> level) << level, run_slice.end)
            end = max(run_slice.end >> level << level, start)
            yield from self.extremes(series, replace(run_slice, max_step=start - 1), field, finer)
            inner = replace(run_slice, min_step=start, max_step=end - 1)
            tiles = self._tiles(level, series, inner, rollup_rows.bucket_columns(field))
            yield from (rollup_rows.ends_of(each, field, has_ranks) for each in tiles)
            yield from self.extremes(series, replace(run_slice, min_step=tiles.end), field, finer)
        elif has_ranks:
            for each in self.stretches(series, run_slice, with_extremes=True):
                rows, incomplete, peaks = rollup_rows.with_variants(each)
                yield of_rows(rows, field, incomplete)._replace(peak=peaks)
        else:
            yield from self.values(series, run_slice, field)

    def _index(self, run_slice: RunSlice) -> Index | None:
        """Rollups are of all ranks, and of the history as it is seen."""
        is_history = run_slice.attempt is None or all(
            each.attempt == run_slice.attempt for each in self.streams
        )
        index = self._stores.rollups.index(self._run)
        if index is None or run_slice.rank is not None or not is_history:
            return None
        return index.as_seen(history.visible_ends(self.streams, None))

    def _tiles(
        self, level: int, series: Sequence[int], run_slice: RunSlice, columns: Sequence[str]
    ) -> TileCursor:
        def read(tile: Tile, steps: range) -> pa.Table | None:
            self._check_time()
            return self._stores.rollups.read(self._run, tile, steps, np.unique(series), columns)

        steps = range(run_slice.min_step, run_slice.end if series else 0)
        return TileCursor(partial(self._index, run_slice), level, steps, read)

    def _read(
        self, series: Sequence[int], run_slice: RunSlice, columns: Sequence[str], rows: int
    ) -> Iterator[pa.Table]:
        ends = {
            number: min(end, run_slice.end)
            for number, end in history.visible_ends(self.streams, run_slice.attempt).items()
            if run_slice.rank in (None, self._ranks[number])
        }
        if series and ends and run_slice.min_step < run_slice.end:
            scan = Scan(self._run, series, ends, run_slice.min_step, columns, rows)
            for table in self._stores.records.read(scan):
                self._check_time()
                yield table

    def attempts(self, records: MergedRecords) -> Array:
        numbers, attempts = np.array(sorted((s.number, s.attempt) for s in self.streams)).T
        found: Array = attempts[numbers.searchsorted(records.streams)]
        return found

    def items(self, records: MergedRecords, rank: int | None) -> Items:
        items = public_fields(records.parts, self.series)
        facts = (self.attempts(records).tolist(), records.complete.tolist())
        for item, attempt, complete in zip(items, *facts, strict=True):
            item["attempt"], item["rank"], item["complete"] = attempt, rank, complete
        return items

    def records(
        self,
        series: Sequence[int],
        run_slice: RunSlice,
        first_key: Key,
        limit: int,
        histograms: bool,
    ) -> tuple[Items, Key | None]:
        """The records, and the key at which the next page begins."""
        step, number = max(first_key, (run_slice.min_step, 0))
        expected = 2 * (limit + len(series)) * max([1, *(s.world_size for s in self.streams)])
        items: Items = []
        for stretch in self.stretches(
            series, replace(run_slice, min_step=step), histograms, expected
        ):
            rows, room = stretch.parts.rows, limit - len(items)
            order = np.argsort(rows["step"], kind="stable")
            order = order[(rows["step"][order] > step) | (rows["series"][order] >= number)]
            items += self.items(stretch.take(order[:room]), run_slice.rank)
            if len(order) > room:
                return items, (int(rows["step"][order[room]]), int(rows["series"][order[room]]))
        return items, None

    def steps(self, run_slice: RunSlice, first_step: int, limit: int) -> tuple[Items, int | None]:
        series = [number for number, name in enumerate(self.series) if _is_step_fact(name)]
        # Enough records for `limit` whole steps, and for the start of one more.
        count = limit * len(series) + 1
        facts, _ = self.records(series, run_slice, (first_step, 0), count, histograms=False)
        steps: dict[int, dict[str, Any]] = {}
        for fact in facts:
            step = steps.setdefault(
                fact["step"],
                {name: fact[name] for name in ("step", "time", "attempt")}
                | {"learning_rates": {}, "loss_scale": None, "skipped": False},
            )
            if fact["tensor"] == SKIPPED:
                step["skipped"] = True
            elif fact["tensor"] == LOSS_SCALE:
                step["loss_scale"] = fact["mean"]
            else:
                step["learning_rates"][_group(fact["tensor"])] = fact["mean"]
        items = list(steps.values())
        for item in items:
            item["learning_rates"] = [rate for _, rate in sorted(item["learning_rates"].items())]
        return items[:limit], items[limit]["step"] if len(items) > limit else None


def _ahead(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Reads the next while the caller works on this one."""
    with ThreadPoolExecutor(1, "reader") as reader:
        pending = reader.submit(next, tables, None)
        while (table := pending.result()) is not None:
            pending = reader.submit(next, tables, None)
            yield table


def _whole(records: MergedRecords) -> MergedRecords:
    """One rank's records lack nothing."""
    return replace(records, complete=np.ones(len(records.parts), bool))


def _is_step_fact(name: SeriesName) -> bool:
    is_known = name.tensor in (SKIPPED, LOSS_SCALE) or _group(name.tensor) >= 0
    return name.kind == "state" and not name.layer and is_known


def _group(tensor: str) -> int:
    number = tensor.removeprefix(LEARNING_RATE_PREFIX)
    return int(number) if number != tensor and number.isdecimal() else -1
