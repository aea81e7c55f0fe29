"""A page notes what was measured, on the host's thread. The sender later turns it into parts."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from layerwatch._hooks.observer import Moment, Request
from layerwatch._kernels.base import FIELDS
from layerwatch._recording.dead_units import DeadUnits, UnitProbe
from layerwatch._recording.features import Probe, Sketched, sketched
from layerwatch._recording.lane import ROW_BITS, LaneReadings
from layerwatch_proto import histogram
from layerwatch_proto.merge import merge
from layerwatch_proto.parts import COUNTS, LARGEST_FLOAT, PART, Array, Parts, l2

ENTRY_WIDTH = 5
NO_REQUEST = -1
_MEAN = FIELDS.index("mean")


@dataclass
class Page:
    # Series, step, time, ticket and request number of each entry, flat, since that converts fast.
    entries: list[float] = field(default_factory=list)
    # Pairs of tickets: a gradient, and the loss scale that it still carries.
    scaled: list[tuple[int, int]] = field(default_factory=list)
    # An update, and the sample of the weight that it changed.
    weights: list[tuple[int, int]] = field(default_factory=list)
    # Something that did not happen if a flag turns out to be set, and that flag.
    unless_set: list[tuple[int, int]] = field(default_factory=list)
    # Flags that are worth a record only if they are set.
    if_set: list[int] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    unit_probes: list[UnitProbe] = field(default_factory=list)
    finished_requests: list[Request] = field(default_factory=list)
    readings: list[LaneReadings] = field(default_factory=list)
    # The activation or gradient that was measured last, its version, when, and its tickets.
    # A block's output is often its last layer's, and need not be read twice.
    latest: tuple[weakref.ref[Tensor], int, Moment, Sequence[int]] | None = None

    def __len__(self) -> int:
        return len(self.entries) // ENTRY_WIDTH

    def steps(self) -> tuple[int, int]:
        steps = self.entries[1::ENTRY_WIDTH]
        return int(min(steps)), int(max(steps))

    def latest_step(self) -> int | None:
        return int(self.entries[1 - ENTRY_WIDTH]) if self.entries else None

    def is_ready(self) -> bool:
        return all(lane.download.ready() for lane in self.readings if lane.download)

    def used_device(self) -> bool:
        return any(lane.download for lane in self.readings)

    def convert(self, dead_units: DeadUnits) -> tuple[Parts, Array, list[Sketched]]:
        """One part for each entry, in the order of measuring, their requests, and the sketches."""
        table = _Table(self.readings)
        for probe in self.unit_probes:
            share = dead_units.share(probe, table.picked(probe.pick))
            table.rows[table.index(probe.ticket)] = (1, not share, 0, 0, share, 0, *[share] * 3)
        measured = self._measured(table)
        series, steps, times, tickets, requests = np.reshape(self.entries, (-1, ENTRY_WIDTH)).T
        is_void = np.zeros(len(measured), bool)
        if self.unless_set:
            subjects, flags = table.index(self.unless_set).T
            is_void[subjects] = table.rows[flags, _MEAN] != 0
        if self.if_set:
            flags = table.index(self.if_set)
            is_void[flags] = table.rows[flags, _MEAN] == 0
        index = table.index(tickets)
        kept = ~is_void[index]
        parts = measured.take(index[kept])
        parts.rows["series"], parts.rows["step"] = series[kept], steps[kept]
        parts.rows["time"] = times[kept]
        return parts, requests[kept].astype(np.int64), self._sketches(table, measured)

    def _sketches(self, table: "_Table", measured: Parts) -> list[Sketched]:
        if not self.probes:
            return []
        pieces = np.array([len(probe.tickets) for probe in self.probes])
        tickets = [ticket for probe in self.probes for ticket in probe.tickets]
        whole = merge(Parts(measured.rows.take(table.index(tickets))), pieces.cumsum() - pieces)
        return sketched(self.probes, whole.rows, [table.picked(p.pick) for p in self.probes])

    def _measured(self, table: "_Table") -> Parts:
        divisors = np.ones(len(table.rows))
        if self.scaled:
            gradients, scales = table.index(self.scaled).T
            scale = table.rows[scales, _MEAN]
            divisors[gradients] = np.where(scale > 0, scale, 1)
        rows = np.zeros(len(table.rows), PART)
        with np.errstate(over="ignore"):
            moments = table.rows[:, len(COUNTS) :] / divisors[:, None]
        table_rows = np.hstack(
            [table.rows[:, : len(COUNTS)], moments.clip(-LARGEST_FLOAT, LARGEST_FLOAT)]
        )
        for name, column in zip(FIELDS, table_rows.T, strict=True):
            rows[name] = column
        if self.weights:
            updates, weights = table.index(self.weights).T
            rows["weight_l2"][updates] = np.minimum(l2(rows[weights]), LARGEST_FLOAT)
        values, owners = table.samples()
        if not len(values):
            return Parts(rows)
        if self.scaled:
            with np.errstate(over="ignore", invalid="ignore"):
                values /= divisors[owners]
        rows["buckets"], buckets = histogram.from_samples(values, owners, len(rows))
        return Parts(rows, buckets)


class _Table:
    """The rows of all lanes, end to end."""

    def __init__(self, readings: list[LaneReadings]) -> None:
        self._readings = readings
        self._picks = {lane.base >> ROW_BITS: lane.picks for lane in readings}
        rows = [lane.to_rows(*lane.results) for lane in readings]
        self.rows = np.concatenate(rows)
        self._first_rows = np.cumsum([0, *map(len, rows[:-1])])
        self._by_lane = np.zeros((readings[-1].base >> ROW_BITS) + 1, np.int64)
        self._by_lane[[lane.base >> ROW_BITS for lane in readings]] = self._first_rows

    def index(self, tickets: object) -> Array:
        lanes, rows = np.divmod(np.asarray(tickets, np.int64), 1 << ROW_BITS)
        positions: Array = self._by_lane[lanes] + rows
        return positions

    def picked(self, ticket: int) -> Array:
        lane, number = divmod(ticket, 1 << ROW_BITS)
        return self._picks[lane][number]

    def samples(self) -> tuple[Array, Array]:
        """All sampled values, and the row to which each belongs."""
        values: list[Array] = [np.empty(0)]
        owners: list[Array] = [np.empty(0, np.int64)]
        for lane, first in zip(self._readings, self._first_rows, strict=True):
            if lane.sampled_rows:
                values += lane.samples
                owners.append(np.repeat(np.add(lane.sampled_rows, first), lane.sample_sizes))
        with np.errstate(invalid="ignore"):
            return np.concatenate(values), np.concatenate(owners)
