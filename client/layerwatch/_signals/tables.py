"""The columns of the model's inputs, or their channels, each with a distribution of its own."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from layerwatch._base.notices import Notices
from layerwatch._base.text import as_name
from layerwatch._hooks.layers import Site
from layerwatch._kernels import layouts
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.buffer_queue import BufferQueue
from layerwatch._recording.signal import Converted, Reader, Signal
from layerwatch._signals.column_ranges import ColumnRanges, OddRow
from layerwatch._signals.profiler import Profiler
from layerwatch._signals.table_forms import Kind, RowGrid, TableForms
from layerwatch._steps.moment import Moment
from layerwatch_proto import limits
from layerwatch_proto.messages import Detail, Feature, OddFeatures, Profile, Welcome
from layerwatch_proto.parts import Array
from layerwatch_proto.profiles import Distribution

# The rest of a stream's tables are for what a served model returns.
_MOST_TABLES = limits.TABLES - 2
# Of odd requests that follow each other, this many are named, and then one in so many calls.
_NAMED_AT_FIRST, _NAMED_EVERY, _QUIET_CALLS = 8, 64, 320


class _Probe(NamedTuple):
    """What was read of one tensor."""

    moment: Moment
    name: str
    series: int
    grid: RowGrid
    pick: int


# The kind, and each tensor's name and width.
_Form = tuple[Kind, frozenset[tuple[str, int]]]


class _Table:
    """The inputs that come together with as many rows, side by side in their first order."""

    def __init__(self, probes: Sequence[_Probe], forms: TableForms) -> None:
        self.series, self.kind = probes[0].series, probes[0].grid.kind
        self.order = {probe.name: at for at, probe in enumerate(probes)}
        self.width = sum(probe.grid.width for probe in probes)
        self.names = forms.names([(probe.name, probe.grid.width) for probe in probes])
        self.profiler = Profiler(self.series, self.kind, self.width, self.names)
        self.ranges = ColumnRanges(self.width)
        self.has_reference = False
        self.picks: list[Array] = []
        self.moments: list[Moment] = []
        self._named, self._named_at = 0, -_QUIET_CALLS

    def odd_features(self, odd: OddRow, moment: Moment) -> Iterator[OddFeatures]:
        if moment.request is None:
            return
        number, label = moment.request
        gap = number - self._named_at
        self._named *= gap < _QUIET_CALLS
        if gap < (1 if self._named < _NAMED_AT_FIRST else _NAMED_EVERY):
            return
        self._named, self._named_at = self._named + 1, number
        features = []
        for column, ranges in zip(
            odd.columns[: limits.FEATURES_NAMED].tolist(), odd.ranges, strict=False
        ):
            # Two digits, since more would give the value away.
            evidence = ("ranges outside its range", float(f"{ranges:.2g}"), 0.0)
            if odd.way == "missing":
                evidence = ("share missing", 1.0, 0.0)
            features.append(Feature(column, self.names[column] if self.names else None, *evidence))
        place = (self.series, moment.step, number, None if label is None else as_name(label))
        yield OddFeatures(*place, odd.way, len(odd.columns), features)


class Tables(Signal):
    """Reads some rows of each call, and makes profiles of them. In serving it judges each row."""

    def __init__(
        self, buffers: BufferQueue, forms: TableForms, is_serving: bool, notices: Notices
    ) -> None:
        self._buffers = buffers
        self._forms = forms
        self._is_serving = is_serving
        self._notices = notices
        self._tables: dict[_Form, _Table] = {}
        self._references: list[Profile] = []
        self._idle_until = 0.0
        self._single_cells: set[int] = set()
        self._has_used_names = not forms.given

    def reader(self, site: Site) -> Reader | None:
        return self._read if site.layer.is_root and site.kind == "input" else None

    def use_baselines(self, welcome: Welcome) -> None:
        self._references = welcome.table_baselines

    def accept(self) -> None:
        self._tables, self._references = {}, []

    def derive(self, notes: list[Any], table: RowTable) -> None:
        for moment, call in groupby(notes, attrgetter("moment")):
            alike: dict[tuple[object, ...], list[_Probe]] = {}
            for probe in call:
                grid = probe.grid
                alike.setdefault((grid.kind, grid.items, grid.rows), []).append(probe)
            for probes in alike.values():
                self._take(_within_limit(probes), moment, table)

    def finish(self, converted: Converted) -> None:
        converted.single_cells = self._single_cells
        for table in self._tables.values():
            if table.picks:
                rows, moments = np.concatenate(table.picks), table.moments
                table.picks, table.moments = [], []
                if self._is_serving and table.kind == "columns":
                    converted.details += self._judge(table, rows, moments, converted.oddness)
                converted.details += table.profiler.add(rows, moments)
        if not self._is_serving and self._tables:
            self._idle_until = min(each.profiler.idle_until for each in self._tables.values())
        if self._tables and not self._has_used_names:
            self._check_names()

    def _read(
        self, name: str, tensor: Tensor, series: int, rows: list[int], moment: Moment
    ) -> None:
        # In training, the inputs that another model computes change as it learns.
        if moment.request is None and (
            moment.is_validation
            or tensor.grad_fn is not None
            or time.monotonic() < self._idle_until
        ):
            return
        grid = self._forms.grid(name, tensor, moment.index) if layouts.is_plain(tensor) else None
        if grid is not None and (pick := self._buffers.reducer.pick(tensor, grid)) is not None:
            self._buffers.open.notes[self].append(_Probe(moment, name, series, grid, pick))

    def _take(self, probes: list[_Probe], moment: Moment, results: RowTable) -> None:
        form = probes[0].grid.kind, frozenset((each.name, each.grid.width) for each in probes)
        table = self._tables.pop(form, None) or _Table(probes, self._forms)
        self._tables[form] = table
        if len(self._tables) > _MOST_TABLES:
            del self._tables[next(iter(self._tables))]
        count = probes[0].grid.rows
        if len(probes) > 1:
            self._single_cells.update(x.series for x in probes if x.grid.width == count == 1)
            probes = sorted(probes, key=lambda probe: table.order[probe.name])
        pieces = [results.picked(probe.pick).reshape(count, -1) for probe in probes]
        table.picks.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1))
        table.moments += [moment] * count

    def _judge(
        self, table: _Table, rows: Array, moments: list[Moment], oddness: dict[int, float]
    ) -> list[Detail]:
        for each in () if table.has_reference else self._references:
            if (each.kind, each.width) == (table.kind, table.width):
                table.ranges, table.has_reference = ColumnRanges(table.width), True
                table.ranges.start_from(Distribution.of(each).points)
        scores, odd = table.ranges.add(rows)
        for row in np.flatnonzero(scores).tolist():
            if (request := moments[row].request) is not None:
                oddness[request.number] = max(float(scores[row]), oddness.get(request.number, 0))
        return [found for each in odd for found in table.odd_features(each, moments[each.row])]

    def _check_names(self) -> None:
        self._has_used_names, tables = True, self._tables.values()
        used = {name for table in tables for name in table.names or ()}
        if unused := [names for names in self._forms.given.values() if names[0] not in used]:
            widths = ", ".join(
                str(width) for _, own in self._tables for _, width in sorted(own)[:8]
            )
            said = (
                f"`feature_names` has {len(unused[0])} names, and the inputs have {widths} columns"
            )
            self._notices.warn("feature_names", f"{said}; alerts give the columns' numbers")


def _within_limit(probes: list[_Probe]) -> list[_Probe]:
    if len(probes) == 1:
        return probes
    ends = np.cumsum([probe.grid.width for probe in probes])
    return probes[: ends.searchsorted(limits.COLUMNS, "right")]
