"""A tensor's statistics here and now, for code that has to act on them. It waits for a device."""

import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import choice, pieces
from layerwatch._kernels.base import FIELDS, Kernel, KernelError
from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts
from layerwatch_proto.merge import merge
from layerwatch_proto.parts import PART, Array, Parts

_CPU = torch.device("cpu")


class Measurement(NamedTuple):
    """The fields of a part. Its moments are over the finite elements, and 0 without any."""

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


class _Kernels(threading.local):
    def __init__(self) -> None:
        self.of: dict[torch.device, Kernel] = {}


_kernels = _Kernels()


def measure(tensor: Tensor) -> Measurement:
    """A complex tensor counts as its real and imaginary parts. Raises `UnmeasurableError`."""
    kernel = _kernels.of.get(_CPU)
    if kernel and type(tensor) in layouts.PLAIN_TYPES and kernel.scan_if_simple(tensor) is not None:
        return Measurement(*kernel.collect().wait()[-1].tolist())
    plain, zeros = layouts.plain_elements(tensor)
    rows = np.concatenate([[(zeros, zeros, *[0.0] * 7)], *map(_rows_of, plain)])
    if len(rows) == 2 and not zeros:
        return Measurement(*rows[1].tolist())
    parts = np.zeros(len(rows), PART)
    for name, column in zip(FIELDS, rows.T, strict=True):
        parts[name] = column
    return Measurement(*merge(Parts(parts), np.zeros(1, int)).rows[list(FIELDS)][0].tolist())


def _rows_of(tensor: Tensor) -> Array:
    device = tensor.device
    if device.type in ("meta", "xla", "lazy"):
        raise UnmeasurableError(f"tensor on the {device.type} device")
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise UnmeasurableError("inside a CUDA graph capture")
    if tensor.is_complex():
        with isolated():
            tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if device not in _kernels.of:
        _kernels.of[device] = choice.kernel_for(device)
    kernel = _kernels.of[device]
    try:
        count = len([kernel.scan(piece) for piece in pieces.measurable(tensor, kernel)])
        # Rows may be left over from a measurement that was interrupted.
        return kernel.collect().wait()[-count:] if count else np.empty((0, len(FIELDS)))
    except KernelError as error:
        _kernels.of[device] = choice.fall_back(device, error)
        return _rows_of(tensor)
