"""Cuts a stream's rows into whole steps. A step is whole once a later one has begun."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from layerwatch_proto.merge import merge, run_starts
from layerwatch_proto.parts import PART, Array, Parts, joined
from layerwatch_server._alerting.layer_sample import LayerSample
from layerwatch_server._alerting.layout import Layout, Slot

# Histories take a sample only this often, so that they span as many steps however dense they are.
REMEMBERED_EVERY = 10
# NumPy would widen a whole array to compare it with an enum.
_PARAM, _METRIC, _NONE = int(Slot.PARAM), int(Slot.METRIC), int(Slot.NONE)
_BOUNDARY = int(Slot.BOUNDARY)
_SCALARS = ["series", "numel", "mean", "spread", "min", "max"]


class Reading(NamedTuple):
    """One step's record of a signal."""

    numel: int
    mean: float
    spread: float
    min: float
    max: float


@dataclass
class Step:
    """All of a stream's records of one whole step, as the detectors receive them."""

    number: int
    # One merged row for each series.
    rows: Array
    # The flight recorder's points, as columns of the layout, and the largest row at each. That is
    # NaN where any row is not finite.
    points: Array
    largest_rows: Array
    # The finite ones of the logged values, and the `state` series of the whole model.
    metrics: dict[str, float] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)
    # The finite signals, by name and layer.
    signals: dict[str, dict[str, Reading]] = field(default_factory=dict)
    # Of the first input of training calls.
    input_numel: int = 0
    input_rms: float = 0.0
    input_series: int = -1
    trains_in_eval_mode: bool = False
    sample: LayerSample | None = None

    def signal(self, name: str) -> Reading | None:
        """That of the model itself."""
        return self.signals[name].get("") if name in self.signals else None


class StepCutter(Struct):
    """Cuts a stream's rows into whole steps, and holds those of the step that is still open."""

    open: bytes = b""
    last_closed: int = -1
    last_sampled: int | None = None
    last_remembered: int | None = None
    is_eval: bool = False

    @property
    def open_rows(self) -> Array:
        return np.frombuffer(self.open, PART)

    def add(self, rows: Array, layout: Layout, is_last: bool) -> Iterator[Step]:
        """Rows of steps that have been closed come too late, and are passed over."""
        if not (is_timely := rows["step"] > self.last_closed).all():
            rows = rows.compress(is_timely)
        rows = joined([self.open_rows, rows], PART)
        if not len(rows):
            return
        steps, series = rows["step"].copy(), rows["series"].copy()
        order = np.lexsort((series, steps))
        rows, steps = rows.take(order), steps.take(order)
        rows = merge(Parts(rows), run_starts(steps, series.take(order))).rows
        starts = run_starts(rows["step"])
        end = len(rows) if is_last else starts[-1]
        self.open = rows[end:].tobytes()
        if end:
            self.last_closed = int(rows["step"][end - 1])
            yield from self._steps(rows[:end], starts[starts < end], layout)

    def _steps(self, rows: Array, starts: Array, layout: Layout) -> Iterator[Step]:
        slots = layout.slot.take(rows["series"])
        of_step = np.flatnonzero((slots >= _METRIC) & (slots < _NONE))
        few = rows.take(of_step)
        is_finite = few["nans"] + few["infs"] == 0
        of_step, scalars = of_step[is_finite], few[_SCALARS].compress(is_finite).tolist()
        edges = np.searchsorted(of_step, [*starts, len(rows)]).tolist()
        has_layers = np.logical_or.reduceat(slots < _METRIC, starts).tolist()
        bounds = [*starts.tolist(), len(rows)]
        recorded = np.flatnonzero((slots == _BOUNDARY) & (rows["numel"] > 0))
        at_points, cuts = rows.take(recorded), recorded.searchsorted(bounds).tolist()
        points = layout.column.take(at_points["series"])
        largest = np.where(at_points["nans"] + at_points["infs"] > 0, np.nan, at_points["max"])
        for index, number in enumerate(rows["step"][starts].tolist()):
            own = slice(cuts[index], cuts[index + 1])
            step = Step(number, rows[bounds[index] : bounds[index + 1]], points[own], largest[own])
            if has_layers[index]:
                step.sample = self._sample(step, layout)
            step.trains_in_eval_mode = self.is_eval
            for series, numel, mean, spread, least, most in scalars[
                edges[index] : edges[index + 1]
            ]:
                name = layout.series[series]
                if name.kind == "metric":
                    step.metrics[name.tensor] = mean
                elif name.kind == "signal":
                    reading = Reading(numel, mean, spread, least, most)
                    step.signals.setdefault(name.tensor, {})[name.layer] = reading
                elif name.kind == "state":
                    step.facts[name.tensor] = least
                elif not step.input_numel and (name.phase == "eval") == self.is_eval:
                    step.input_numel, step.input_series = numel, series
                    step.input_rms = abs(complex(mean, spread))
            yield step

    def _sample(self, step: Step, layout: Layout) -> LayerSample | None:
        """Without validation passes. The parameters' rows show in which mode the model trains."""
        series = step.rows["series"].astype(np.intp)
        slots, is_eval = layout.slot.take(series), layout.is_eval.take(series)
        of_weights = (slots >= _PARAM) & (slots < _METRIC)
        if of_weights.any():
            self.is_eval = bool(is_eval[of_weights].all())
        # A replica's weights are a probe, and the first of the replicas is judged by all of them.
        is_replica = layout.replica_series and np.isin(layout.replica_series, series).any()
        is_judged = slots < (_PARAM if is_replica else _METRIC)
        rows = step.rows.compress(is_judged & (is_eval == self.is_eval))
        if not len(rows) or (self.is_eval and not of_weights.any()):
            return None
        sample = LayerSample(layout, step.number, rows, self.last_sampled)
        last = self.last_remembered
        sample.is_remembered = last is None or step.number - last >= REMEMBERED_EVERY
        self.last_sampled = step.number
        self.last_remembered = step.number if sample.is_remembered else last
        return sample
