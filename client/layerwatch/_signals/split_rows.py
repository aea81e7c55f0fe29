"""Keeps a row from leaving that comes as one tensor for each column. Runs on the sender's thread.

The record of a tensor with one element is its value, so a few requests' records are their rows.
"""

from collections.abc import Sequence

import numpy as np

from layerwatch._recording.buffer_queue import BufferQueue
from layerwatch._recording.signal import Converted
from layerwatch_proto.merge import merge_by
from layerwatch_proto.messages import Series
from layerwatch_proto.parts import Parts, is_nonfinite

_FEWEST_VALUES = 8
_TOO_FEW = f"fewer than {_FEWEST_VALUES} rows in a window, whose values its record would show"


class SplitRows:
    """Holds such columns' parts back until their window ends."""

    def __init__(self, buffers: BufferQueue, series: Sequence[Series]) -> None:
        self._buffers = buffers
        self._series = series
        self._held = Parts()

    def take_out(self, converted: Converted) -> None:
        if not converted.single_cells:
            return
        parts, rows = converted.parts, converted.parts.rows
        is_cell = np.isin(rows["series"], list(converted.single_cells)) & (rows["numel"] == 1)
        is_cell &= ~is_nonfinite(rows)
        held = Parts.concatenate([self._held, parts.take(np.flatnonzero(is_cell))])
        self._held = merge_by(held, held.rows["step"], held.rows["series"])
        converted.parts = parts.take(np.flatnonzero(~is_cell))
        converted.requests = converted.requests[~is_cell]

    def release(self, converted: Converted) -> None:
        held, rows = self._held, self._held.rows
        if not (is_due := (rows["step"] < converted.current_step) | converted.is_flush).any():
            return
        is_enough = rows["numel"] >= _FEWEST_VALUES
        for number in rows["series"][is_due & ~is_enough].tolist():
            own = self._series[number]
            self._buffers.skip(_TOO_FEW, own.layer, "input", own.tensor)
        self._held = held.take(np.flatnonzero(~is_due))
        ready = held.take(np.flatnonzero(is_due & is_enough))
        converted.parts = Parts.concatenate([converted.parts, ready])
