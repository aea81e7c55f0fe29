"""A tensor's statistics here and now, for code that has to act on them. It waits for a device."""

import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import layouts
from layerwatch._kernels.base import FIELDS, as_parts
from layerwatch._kernels.reducer import Reducer
from layerwatch._torch.modes import isolated
from layerwatch_proto.merge import merge
from layerwatch_proto.parts import Parts


class Measurement(NamedTuple):
    """One tensor's statistics. The moments are over the finite elements, and 0 without any."""

    numel: float
    zeros: float
    nans: float
    infs: float
    mean: float
    spread: float
    min: float
    max: float
    abs_mean: float

    @property
    def finite(self) -> float:
        return self.numel - self.nans - self.infs

    @property
    def is_finite(self) -> bool:
        return not (self.nans or self.infs)

    @property
    def is_finite_or_mask(self) -> bool:
        is_mask = 0 < self.zeros == self.numel - self.infs
        return not self.nans and (not self.infs or is_mask)

    @property
    def rms(self) -> float:
        return math.hypot(self.mean, self.spread)

    @property
    def l2(self) -> float:
        return self.rms * math.sqrt(self.finite)

    @property
    def std(self) -> float:
        count = self.finite
        return self.spread * math.sqrt(count / (count - 1)) if count > 1 else math.nan


class _Reducers(threading.local):
    """Each thread's own reducer, which needs no lock."""

    def __init__(self) -> None:
        self.own = Reducer()


_reducers = _Reducers()


def measure(tensor: Tensor) -> Measurement:
    """A complex tensor counts as its real and imaginary parts. Raises `UnmeasurableError`."""
    if tensor.is_complex():
        with isolated():
            plain, zeros = layouts.plain_elements(tensor)
            halves = [torch.view_as_real(each.detach().resolve_conj()) for each in plain]
        rows = np.vstack([(zeros, zeros, *[0.0] * 7), *map(_reducers.own.measure_now, halves)])
    else:
        rows = _reducers.own.measure_now(tensor)
    if len(rows) == 1:
        return Measurement(*rows[0].tolist())
    whole = merge(Parts(as_parts(rows)), np.zeros(1, int))
    return Measurement(*whole.rows[list(FIELDS)][0].tolist())
