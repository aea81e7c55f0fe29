"""Reads a run's records: in stretches for the other readers, or as a page."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pyarrow as pa

from layerwatch_proto.fields import public_fields
from layerwatch_proto.messages import LEARNING_RATE_PREFIX, LOSS_SCALE, SKIPPED, LayerInfo
from layerwatch_proto.parts import Array
from layerwatch_server._alerting.layout import WEIGHT_KINDS, orders
from layerwatch_server._reading import history
from layerwatch_server._reading.ranks import MergedRecords, Preference, merge_ranks
from layerwatch_server._reading.values import Values, columns_for, of_one_rank, of_rows
from layerwatch_server._store import arrow
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import MOST_ROWS_AT_ONCE, Scan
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

    def __init__(self, stores: Stores, run: int) -> None:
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

    def stretches(
        self,
        series: Sequence[int],
        run_slice: RunSlice,
        histograms: bool = False,
        rows: int = MOST_ROWS_AT_ONCE,
        preference: Preference | None = None,
    ) -> Iterator[MergedRecords]:
        """Consecutive stretches of steps, each sorted by series and step."""
        columns = arrow.PARTS.names if histograms else arrow.WITHOUT_HISTOGRAMS
        for table in self._read(series, run_slice, columns, rows):
            records = merge_ranks(arrow.from_table(table), self._ranks, preference)
            yield records if run_slice.rank is None else _whole(records)

    def values(
        self,
        series: Sequence[int],
        run_slice: RunSlice,
        field: str,
        preference: Preference | None = None,
    ) -> Iterator[Values]:
        """The same stretches, as one field. One rank's need only a few columns, and no copy."""
        if run_slice.rank is None and len(set(self._ranks.values())) > 1:
            for each in self.stretches(series, run_slice, preference=preference):
                yield of_rows(each.parts.rows, field, ~each.complete)
        else:
            may_lack_shards = run_slice.rank is None and any(s.world_size > 1 for s in self.streams)
            columns = columns_for(field, may_lack_shards)
            for table in _ahead(self._read(series, run_slice, columns, MOST_ROWS_AT_ONCE)):
                yield of_one_rank(table, field)

    def _read(
        self, series: Sequence[int], run_slice: RunSlice, columns: Sequence[str], rows: int
    ) -> Iterator[pa.Table]:
        last_end = history.NO_END if run_slice.max_step is None else run_slice.max_step + 1
        ends = {
            number: min(end, last_end)
            for number, end in history.visible_ends(self.streams, run_slice.attempt).items()
            if run_slice.rank in (None, self._ranks[number])
        }
        if series and ends:
            scan = Scan(self._run, series, ends, run_slice.min_step, columns, rows)
            yield from self._stores.records.read(scan)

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
