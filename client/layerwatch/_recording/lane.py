"""One kernel's work on one stream, and its way to the host."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwatch._kernels.base import Kernel, Values
from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.transfer import Download
from layerwatch_proto.parts import Array

# A ticket names a row that may not be computed yet: its lane's number, then its number there.
# Lane 0 holds the rows that the host wrote itself.
ROW_BITS = 32


class LaneReadings(NamedTuple):
    """With a download, its arrays are filled only once that is ready."""

    base: int
    download: Download | None
    results: Sequence[Array]
    to_rows: Callable[..., Array]
    samples: Sequence[Array]
    sampled_rows: list[int]
    sample_sizes: list[int]
    picks: Sequence[Array]


class Lane:
    def __init__(self, number: int, kernel: Kernel, device: torch.device) -> None:
        self.base = number << ROW_BITS
        self.kernel = kernel
        self.device = device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.samples: list[Values] = []
        self.sampled_rows: list[int] = []
        self.sample_sizes: list[int] = []
        self.picks: list[Values] = []

    def seal(self) -> LaneReadings:
        samples, rows, sizes, picks = self.samples, self.sampled_rows, self.sample_sizes, self.picks
        self.samples, self.sampled_rows, self.sample_sizes, self.picks = [], [], [], []
        with ExitStack() as stack:
            if self.stream is not None:
                # Switching streams from another device would make a context on that one.
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self.stream))
            results, to_rows = self.kernel.collect()
            download, arrays = self._to_host([*results, *samples, *picks])
        first_sample, first_pick = len(results), len(results) + len(samples)
        sampled = (arrays[first_sample:first_pick], rows, sizes)
        return LaneReadings(
            self.base, download, arrays[:first_sample], to_rows, *sampled, arrays[first_pick:]
        )

    def _to_host(self, values: list[Any]) -> tuple[Download | None, list[Array]]:
        if values and self.device.type != "cpu":
            download = Download(values, self.device)
            return download, download.arrays
        with isolated():
            return None, [each.numpy() if type(each) is Tensor else each for each in values]
