"""The layers' statistics at one step of training, as arrays over sites or weights."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerwatch_proto.parts import Array, is_nonfinite
from layerwatch_server._alerting.layout import Layout, Slot


class StatArrays(NamedTuple):
    """The statistics of one kind of tensor, each as an array over the sites or the weights.

    They are NaN where there is no record, or one with non-finite values.
    """

    rms: Array
    l2: Array
    mean: Array
    spread: Array
    abs_mean: Array
    min: Array
    max: Array
    zero_share: Array
    numel: Array
    ratio: Array

    @property
    def exists(self) -> Array:
        found: Array = self.numel > 0
        return found


class LayerSample:
    """All layers' statistics at one sampled step of training."""

    def __init__(self, layout: Layout, step: int, rows: Array, previous_step: int | None) -> None:
        self.step = step
        self.gap = 0 if previous_step is None else step - previous_step
        self.is_first = previous_step is None
        self._layout = layout
        series = rows["series"].astype(np.intp)
        slots, columns = layout.slot.take(series), layout.column.take(series)
        values = np.empty((len(StatArrays._fields), len(rows)))
        own = StatArrays(*values)
        for name in ("mean", "spread", "abs_mean", "min", "max", "numel"):
            getattr(own, name)[:] = rows[name]
        np.hypot(own.mean, own.spread, out=own.rms)
        np.multiply(own.rms, np.sqrt(own.numel), out=own.l2)
        np.divide(rows["zeros"], own.numel, out=own.zero_share)
        np.divide(own.l2, rows["weight_l2"], out=own.ratio)
        # A ruined sample has one cause that explains everything, and every other number is noise.
        self.is_ruined = self.has_overflowed = False
        if len(faulty := np.flatnonzero((rows["nans"] + rows["infs"] > 0) | (own.numel == 0))):
            bad, places = rows.take(faulty), slots.take(faulty)
            self.is_ruined = bool(bad["nans"][np.isin(places, (Slot.OUTPUT, Slot.PARAM))].any())
            is_gradient = np.isin(places, (Slot.GRADIENT, Slot.PARAM_GRAD))
            self.has_overflowed = bool(is_nonfinite(bad)[is_gradient].any())
            values[:, faulty] = np.nan
        sites, weights = len(layout.sites), len(layout.weights)
        width = max(sites, weights)
        cells = np.full((len(values), Slot.METRIC * width), np.nan)
        places = slots.astype(np.intp) * width + columns
        for plane, field in zip(cells, values, strict=True):
            plane[places] = field
        tables = cells.reshape(len(values), Slot.METRIC, width)
        self.output = StatArrays(*tables[:, Slot.OUTPUT, :sites])
        self.gradient = StatArrays(*tables[:, Slot.GRADIENT, :sites])
        self.dead_share = StatArrays(*tables[:, Slot.DEAD_UNITS, :sites]).mean
        self.is_detached = StatArrays(*tables[:, Slot.DETACHED, :sites]).exists
        self.param = StatArrays(*tables[:, Slot.PARAM, :weights])
        self.param_grad = StatArrays(*tables[:, Slot.PARAM_GRAD, :weights])
        self.update = StatArrays(*tables[:, Slot.UPDATE, :weights])
        self.lacks_gradient = StatArrays(*tables[:, Slot.NO_GRADIENT, :weights]).exists
        self.is_unoptimized = StatArrays(*tables[:, Slot.UNOPTIMIZED, :weights]).exists
        # Whether enough steps have passed for it to enter the detectors' short histories.
        self.is_remembered = True

    @cached_property
    def top(self) -> int | None:
        """The last site with a gradient, where the backward pass enters the model."""
        sites = np.flatnonzero(self.gradient.numel > 1)
        return self._layout.sites.last(sites) if len(sites) else None

    @property
    def top_gradient(self) -> float:
        return np.nan if self.top is None else float(self.gradient.l2[self.top])
