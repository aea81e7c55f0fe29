"""Reads a page of a run's records, or of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from layerwatch_proto.fields import public_fields
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import LEARNING_RATE_PREFIX, LOSS_SCALE, SKIPPED
from layerwatch_server._reading import history
from layerwatch_server._reading.ranks import merge_ranks
from layerwatch_server._store.folder import Stores
from layerwatch_server._store.records import Scan
from layerwatch_server._store.rows import SeriesName

Key = tuple[int, int]
Items = list[dict[str, Any]]


@dataclass(frozen=True)
class Span:
    """Which of a run's streams and steps to read."""

    rank: int | None = None
    attempt: int | None = None
    min_step: int = 0
    max_step: int | None = None


class RunReader:
    def __init__(self, stores: Stores, run: int) -> None:
        self._stores = stores
        self._run = run
        self.streams = stores.control.runs.streams(run)
        self.series = stores.control.structure.series(run)

    def select(
        self, layer: str | None, kind: str | None, tensor: str | None, phase: str | None
    ) -> list[int]:
        layers = {name.layer for name in self.series}
        if layer is not None:
            layers = {layer} if layer in layers else {n for n in layers if fnmatchcase(n, layer)}
        return [
            number
            for number, name in enumerate(self.series)
            if name.kind != "state"
            and name.layer in layers
            and kind in (None, name.kind)
            and tensor in (None, name.tensor)
            and phase in (None, name.phase)
        ]

    def records(
        self, series: Sequence[int], span: Span, first_key: Key, limit: int, histograms: bool
    ) -> tuple[Items, Key | None]:
        """The records, and the key at which the next page begins."""
        by_number = {stream.number: stream for stream in self.streams}
        last_end = history.NO_END if span.max_step is None else span.max_step + 1
        ends = {
            number: min(end, last_end)
            for number, end in history.visible_ends(self.streams, span.attempt).items()
            if span.rank in (None, by_number[number].rank)
        }
        if not series or not ends:
            return [], None
        first_key = max(first_key, (span.min_step, 0))
        scan = Scan(self._run, series, ends, first_key, limit + 1, histograms)
        stored = self._stores.records.read(scan)
        rows, next_key = stored.parts.rows, None
        starts = run_starts(rows["step"], rows["series"])
        if len(starts) > limit:
            next_key = (int(rows["step"][starts[limit]]), int(rows["series"][starts[limit]]))
            stored = stored.take(np.arange(starts[limit]))
        merged = merge_ranks(stored, {number: s.rank for number, s in by_number.items()})
        items = public_fields(merged.parts, self.series)
        for item, number, complete in zip(items, merged.streams, merged.complete, strict=True):
            item["attempt"], item["rank"] = by_number[number].attempt, span.rank
            item["complete"] = span.rank is not None or bool(complete)
        return items, next_key

    def steps(self, span: Span, first_step: int, limit: int) -> tuple[Items, int | None]:
        series = [number for number, name in enumerate(self.series) if _is_step_fact(name)]
        # Enough records for `limit` whole steps, and for the start of one more.
        count = limit * len(series) + 1
        facts, _ = self.records(series, span, (first_step, 0), count, histograms=False)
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


def _is_step_fact(name: SeriesName) -> bool:
    is_known = name.tensor in (SKIPPED, LOSS_SCALE) or _group(name.tensor) >= 0
    return name.kind == "state" and not name.layer and is_known


def _group(tensor: str) -> int:
    number = tensor.removeprefix(LEARNING_RATE_PREFIX)
    return int(number) if number != tensor and number.isdecimal() else -1
