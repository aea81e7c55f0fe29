"""One kernel's work on one stream, and its way to the host."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwatch._kernels.base import Kernel, Values
from layerwatch._kernels.transfer import Download
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import Array

# A row's id is its queue's number, then its own number there. Rows that the host wrote itself
# are those of queue 0.
ROW_BITS = 32


class QueueResults(NamedTuple):
    """All that one queue has produced, which may still be on its way from a device."""

    base: int
    # The kernel's results, then the samples, then the picks.
    arrays: Sequence[Array] | Download
    to_rows: Callable[..., Array]
    first_sample: int
    first_pick: int
    sampled_rows: list[int]
    sample_sizes: list[int]

    def unpacked(self) -> tuple[Array, Sequence[Array], Sequence[Array]]:
        """The rows, the samples and the picks. A download must be ready."""
        arrays = self.arrays.arrays() if isinstance(self.arrays, Download) else self.arrays
        rows = self.to_rows(*arrays[: self.first_sample])
        return rows, arrays[self.first_sample : self.first_pick], arrays[self.first_pick :]


class KernelQueue:
    """A kernel on one stream, with the elements that it has read for histograms and signals."""

    def __init__(self, number: int, kernel: Kernel) -> None:
        self.base = number << ROW_BITS
        self.kernel = kernel
        self.samples: list[Values] = []
        self.sampled_rows: list[int] = []
        self.sample_sizes: list[int] = []
        self.picks: list[Values] = []
        is_cuda = kernel.device.type == "cuda"
        self._stream = torch.cuda.current_stream(kernel.device) if is_cuda else None

    def seal(self) -> QueueResults:
        samples, rows, sizes, picks = self.samples, self.sampled_rows, self.sample_sizes, self.picks
        self.samples, self.sampled_rows, self.sample_sizes, self.picks = [], [], [], []
        with ExitStack() as stack:
            if self._stream is not None:
                # Switching streams from another device would make a context on that one.
                stack.enter_context(torch.cuda.device(self.kernel.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            results, to_rows = self.kernel.collect()
            arrays = self._to_host([*results, *samples, *picks])
        first_pick = len(results) + len(samples)
        return QueueResults(self.base, arrays, to_rows, len(results), first_pick, rows, sizes)

    def _to_host(self, values: list[Any]) -> list[Array] | Download:
        if values and self.kernel.is_deferred:
            return Download(values, self.kernel.device)
        with isolated():
            return [each.numpy() if type(each) is Tensor else each for each in values]
