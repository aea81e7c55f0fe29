"""The way of signals into a run's records. Their arithmetic is left to the sender's thread."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import numpy as np

from layerwatch._kernels.base import FIELDS
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.buffer import NO_REQUEST, RowTable
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Converted, Signal
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment
from layerwatch_proto.parts import PART, Array, Parts

_MEAN, _NANS, _INFS = map(FIELDS.index, ("mean", "nans", "infs"))


class Value(NamedTuple):
    """The elements of one record. Without any, there is none."""

    name: str
    elements: float | Array
    layer: str = ""
    kind: Literal["signal", "state"] = "signal"


def fact(name: str, value: float = 1.0) -> Value:
    return Value(name, value, "", "state")


# Works values out from the rows and picks of the buffer in which it was noted.
Later = Callable[[RowTable], Iterable[Value]]


class SignalLog(Signal):
    """Takes values on the program's thread, and makes parts of them on the sender's."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.reducer = recorder.buffers.reducer
        self._buffers = recorder.buffers
        self._series: dict[tuple[str, str, str], int | None] = {}
        self._ready: list[tuple[int, int, float, float]] = []

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Hold it from measuring a tensor until the `add` that uses the result's id."""
        return self._buffers.lock

    def add(self, moment: Moment, *values: Value | Later) -> None:
        with self._buffers.lock:
            self._buffers.begin(moment).notes[self].append((moment, values))

    def scale_row(self, scale: Scale | None) -> int | None:
        """Hold the lock."""
        return None if scale is None else self.recorder.scale_row(scale)

    def derive(self, notes: list[Any], table: RowTable) -> None:
        for moment, given in notes:
            for each in given:
                for name, elements, layer, kind in [each] if type(each) is Value else each(table):
                    own = elements.tolist() if isinstance(elements, np.ndarray) else [elements]
                    if own and (series := self._number(layer, kind, name)) is not None:
                        self._ready += [(series, moment.step, moment.time, x) for x in own]

    def finish(self, converted: Converted) -> None:
        """Each element is a part, and the batch's builder merges them."""
        if not self._ready:
            return
        rows, (*keys, elements) = np.zeros(len(self._ready), PART), zip(*self._ready, strict=True)
        self._ready, values = [], np.array(elements, np.float64)
        rows["series"], rows["step"], rows["time"] = keys
        rows["numel"], rows["zeros"] = 1, values == 0
        rows["nans"], rows["infs"] = np.isnan(values), np.isinf(values)
        rows["mean"] = rows["min"] = rows["max"] = np.where(np.isfinite(values), values, 0)
        rows["abs_mean"] = np.abs(rows["mean"])
        converted.parts = Parts.concatenate([converted.parts, Parts(rows)])
        converted.requests = np.append(converted.requests, np.full(len(rows), NO_REQUEST))

    def _number(self, layer: str, kind: Literal["signal", "state"], name: str) -> int | None:
        if (key := (layer, kind, name)) not in self._series:
            try:
                with self.lock:
                    self._series[key] = self.recorder.registry.number(*key, "train", 0.0)
            except UnmeasurableError:
                self._series[key] = None
        return self._series[key]


def number_in(table: RowTable, row_id: int) -> float:
    """The value of a tensor of one element, from its row."""
    row = table.rows[table.index(row_id)]
    return np.nan if row[_NANS] else np.inf if row[_INFS] else float(row[_MEAN])
