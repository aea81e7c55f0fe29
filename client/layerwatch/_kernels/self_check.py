"""Holds a fused kernel against plain torch operations, without waiting for the device."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels.base import FIELDS, Kernel, KernelError
from layerwatch._kernels.portable import TorchKernel
from layerwatch._kernels.transfer import Download, to_device
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import COUNTS, Array

# Several programs, and a ragged end.
_SIZE = 40_003
_TOLERANCE = 2e-4

passed: set[torch.device] = set()


class SelfCheck:
    """One kernel's trial. It comes first in the stream, so has a verdict before any record."""

    def __init__(self, kernel: Kernel, device: torch.device) -> None:
        probes = _probes(device)
        self._answers = [_Answers(each, probes, device) for each in (kernel, TorchKernel(device))]
        self._device = device
        self._has_passed = False

    def verify(self) -> None:
        """Raises `KernelError` if the results are in, and differ."""
        found, expected = self._answers
        if self._has_passed or not expected.download.ready():
            return
        rows, wanted = found.rows(), expected.rows()
        for column, name in enumerate(FIELDS):
            tolerance = 0 if name in COUNTS else _TOLERANCE
            if not np.allclose(rows[:, column], wanted[:, column], rtol=tolerance, atol=0):
                raise KernelError(f"in its self-check, the fused kernel's `{name}` was wrong")
        if not np.array_equal(found.sample(), expected.sample(), equal_nan=True):
            raise KernelError("in its self-check, the fused kernel's samples were wrong")
        self._has_passed = True
        passed.add(self._device)


class _Answers:
    """What one kernel makes of the probes."""

    def __init__(self, kernel: Kernel, probes: Sequence[Tensor], device: torch.device) -> None:
        self._order = [*map(kernel.scan, probes), *kernel.scan_many(probes)]
        sample = kernel.gather(probes)
        results, self._to_rows = kernel.collect()
        self.download = Download([*results, cast(Tensor, sample)], device)

    def rows(self) -> Array:
        return self._to_rows(*self.download.arrays()[:-1])[self._order]

    def sample(self) -> Array:
        return self.download.arrays()[-1]


def _probes(device: torch.device) -> list[Tensor]:
    """One for each path: the quick pass, its second try about the mean, and the careful passes."""
    noise = np.random.RandomState(0).standard_normal(_SIZE).astype(np.float32)
    rectified, faulty = np.maximum(noise, 0), noise + 1
    faulty[[5, -5]] = np.nan, -np.inf
    with isolated():
        probes = [to_device(values, device) for values in (rectified, noise + 1000, faulty)]
        return [*probes, probes[0].bfloat16()[1:]]
