"""Turns what the flight recorder has read into parts and odd rows, on the sender's thread."""

from typing import Any, NamedTuple

import numpy as np

from layerwatch._flight.odd_rows import Place, RowComparison
from layerwatch._kernels.base import FIELDS
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.signal import Converted, Signal
from layerwatch._steps.moment import MicroBatch
from layerwatch_proto.parts import Array

UNSCALED = -1
_MEAN = FIELDS.index("mean")
# Three digits show any fault, and take a quarter of the disk.
_KEPT_BITS = 10
# Its square stays finite.
_LARGEST = 1e150

# A place; its micro-batch, if the tensor has that one's rows; and the ids of the part to fill in,
# of the sizes, and of the loss scale. It is a bare tuple, since a hook makes it.
Reading = tuple[Place, MicroBatch | None, int, int, int]


class DeviceLabels(NamedTuple):
    """A micro-batch's labels, on their way from a device."""

    batch: MicroBatch
    pick: int


class Readings(Signal):
    """Sums each tensor's rows up in a part, and finds the rows that stand out in each step."""

    def __init__(self) -> None:
        self._comparison = RowComparison()
        self._has_fault = False

    def derive(self, notes: list[Any], table: RowTable) -> None:
        readings = [note for note in notes if type(note) is tuple]
        for note in notes if len(readings) < len(notes) else ():
            if isinstance(note, DeviceLabels):
                note.batch.labels = table.picked(note.pick).tolist()
        if not readings:
            return
        places, batches, parts, picks, scale_ids = zip(*readings, strict=True)
        sizes, ids = list(map(table.picked, picks)), np.array(scale_ids)
        is_scaled = ids != UNSCALED
        scales = np.ones(len(readings))
        scales[is_scaled] = table.rows[table.index(ids[is_scaled]), _MEAN]
        summaries = _summarised(sizes, np.where(scales > 0, scales, 1))
        is_broken = summaries[:, FIELDS.index("nans")] + summaries[:, FIELDS.index("infs")] > 0
        # Scaled gradients overflow by design, unless the scale has fallen below 1 in vain.
        is_routine = is_broken & is_scaled & (scales >= 1)
        summaries[is_routine] = 0
        table.rows[table.index(parts)] = summaries
        self._has_fault |= bool((is_broken & ~is_routine).any())
        add = self._comparison.add
        for place, batch, own, is_void in zip(
            places, batches, sizes, is_routine.tolist(), strict=True
        ):
            # Where the loss itself is NaN, the first gradient shows its rows.
            if batch is not None and not (is_void and self._comparison.has_gradient(batch)):
                add(batch, place, own)

    def restart(self) -> None:
        self._comparison.forget()

    def finish(self, converted: Converted) -> None:
        """A step's odd rows leave no later than the next step's parts, or with its own NaN."""
        steps = converted.parts.rows["step"]
        latest = max(converted.current_step, int(steps.max(initial=0)))
        is_urgent, self._has_fault = converted.is_flush or self._has_fault, False
        converted.details += self._comparison.release(None if is_urgent else latest)


def _summarised(sizes: list[Array], scales: Array) -> Array:
    """A row of `FIELDS` for each array of sizes."""
    lengths = np.fromiter(map(len, sizes), np.int64, len(sizes))
    starts = lengths.cumsum() - lengths
    with np.errstate(all="ignore"):
        values = np.concatenate(sizes, dtype=np.float64) / scales.repeat(lengths)
        is_finite = np.isfinite(values)
        counts = [values == 0, np.isnan(values), is_finite]
        zeros, nans, finite = (np.add.reduceat(each, starts, dtype=np.int64) for each in counts)
        kept, divisor = np.where(is_finite, values.clip(max=_LARGEST), 0), finite.clip(min=1)
        mean = np.add.reduceat(kept, starts) / divisor
        squares = np.where(is_finite, kept - mean.repeat(lengths), 0) ** 2
        spread = np.sqrt(np.add.reduceat(squares, starts) / divisor)
        high = np.maximum.reduceat(kept, starts)
        low = np.minimum(np.minimum.reduceat(np.where(is_finite, kept, np.inf), starts), high)
    mantissas, exponents = np.frexp([mean, spread, low, high, mean])
    moments = np.ldexp(np.round(mantissas * 2**_KEPT_BITS), exponents - _KEPT_BITS)
    return np.vstack([lengths, zeros, nans, lengths - nans - finite, moments]).T
