"""The layers' statistics at one step of training, as arrays over sites or weights."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from layerwatch_proto.parts import Array, finite_count, is_nonfinite
from layerwatch_server._alerting.layout import Layout, Slot


class Table(NamedTuple):
    """NaN where there is no record, or one with non-finite values."""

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


class Sample:
    def __init__(self, layout: Layout, step: int, rows: Array, previous_step: int | None) -> None:
        self.step = step
        self.gap = 0 if previous_step is None else step - previous_step
        self.is_first = previous_step is None
        self._layout = layout
        slots, columns = layout.slot[rows["series"]], layout.column[rows["series"]]
        is_bad = is_nonfinite(rows)
        # Then one cause explains everything, and every other number is noise.
        self.is_ruined = bool((rows["nans"][np.isin(slots, (Slot.OUTPUT, Slot.PARAM))] > 0).any())
        self.has_overflowed = bool(is_bad[np.isin(slots, (Slot.GRADIENT, Slot.PARAM_GRAD))].any())
        rms = np.hypot(rows["mean"], rows["spread"])
        l2 = rms * np.sqrt(finite_count(rows))
        moments = [rows[name] for name in ("mean", "spread", "abs_mean", "min", "max")]
        counts = (rows["zeros"] / rows["numel"], rows["numel"])
        values = np.array([rms, l2, *moments, *counts, l2 / rows["weight_l2"]])
        values[:, is_bad | (rows["infs"] > 0) | (rows["numel"] == 0)] = np.nan
        sites, weights = len(layout.sites), len(layout.weights)
        tables = np.full((len(Table._fields), Slot.METRIC, max(sites, weights)), np.nan)
        tables[:, slots, columns] = values
        self.output = Table(*tables[:, Slot.OUTPUT, :sites])
        self.gradient = Table(*tables[:, Slot.GRADIENT, :sites])
        self.dead_share = Table(*tables[:, Slot.DEAD_UNITS, :sites]).mean
        self.is_detached = Table(*tables[:, Slot.DETACHED, :sites]).exists
        self.param = Table(*tables[:, Slot.PARAM, :weights])
        self.param_grad = Table(*tables[:, Slot.PARAM_GRAD, :weights])
        self.update = Table(*tables[:, Slot.UPDATE, :weights])
        self.lacks_gradient = Table(*tables[:, Slot.NO_GRADIENT, :weights]).exists
        self.is_unoptimized = Table(*tables[:, Slot.UNOPTIMIZED, :weights]).exists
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
