"""Runs each tensor through the kernel of its device and stream, and keeps the results' places."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import choice, pieces
from layerwatch._kernels.base import FIELDS, Kernel, KernelError, sample_size
from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._kernels.transfer import Download
from layerwatch_proto.parts import Array

# A ticket names a row that may not be computed yet: its lane's number, then its number there.
# Lane 0 holds the rows that the host wrote itself.
ROW_BITS = 32
_ROW_MASK = (1 << ROW_BITS) - 1
_CPU = torch.device("cpu")
_Result = TypeVar("_Result")


class _Lane:
    """One kernel's work, in stream order."""

    def __init__(self, number: int, kernel: Kernel, device: torch.device) -> None:
        self.base = number << ROW_BITS
        self.kernel = kernel
        self.device = device
        self.stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self.samples: list[Tensor] = []
        self.sampled_rows: list[int] = []
        self.sample_sizes: list[int] = []

    def sample(self, tensors: Sequence[Tensor], rows: Sequence[int]) -> None:
        self.samples.append(self.kernel.gather(tensors))
        self.sampled_rows += rows
        self.sample_sizes += map(sample_size, tensors)

    def seal(self) -> "LaneReadings":
        samples, rows, sizes = self.samples, self.sampled_rows, self.sample_sizes
        self.samples, self.sampled_rows, self.sample_sizes = [], [], []
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            tensors, to_rows = self.kernel.collect()
            if len(samples) > 1 and self.device != _CPU:
                with isolated():
                    samples = [torch.cat(samples)]
            download = Download([*tensors, *samples], self.device)
        return LaneReadings(self.base, download, len(tensors), to_rows, rows, sizes)


@dataclass(frozen=True)
class LaneReadings:
    base: int
    # The kernel's results come first, and the samples after them.
    download: Download
    results: int
    to_rows: Callable[..., Array]
    sampled_rows: list[int]
    sample_sizes: list[int]


class Snapshot(NamedTuple):
    """Fixed samples of some tensors, end to end, with each one's owner and size."""

    owners: list[int]
    sizes: list[int]
    values: Tensor


class Meter:
    def __init__(self) -> None:
        self._lanes: dict[object, _Lane] = {}
        self._lane_count = 0
        self._used: dict[int, _Lane] = {}
        self._host_rows: list[tuple[float, ...]] = []
        self._sampled_zeros: list[int] = []
        self.sampled_values = 0
        self.has_device_work = False

    def prepare(self, device: torch.device) -> str:
        """Load a device's kernel ahead of the first step, and name it."""
        try:
            return self._lane_at(device).kernel.name
        except UnmeasurableError:
            return "not yet chosen"

    def measure(self, tensor: Tensor, with_sample: bool) -> list[int]:
        """The tickets of a plain tensor's pieces."""
        lane = self._lane(tensor)
        try:
            if not with_sample and pieces.fits(tensor, lane.kernel):
                return [lane.base + lane.kernel.scan(tensor)]
            tickets = []
            for piece in pieces.measurable(tensor, lane.kernel):
                tickets += self._scan(lane, [piece], with_sample)
        except KernelError as error:
            self._replace(lane, error)
            return self.measure(tensor, with_sample)
        return tickets or [self.zeros(0)]

    def measure_many(self, tensors: Sequence[Tensor], with_sample: bool) -> list[tuple[int, int]]:
        """Pairs of a position in `tensors` and a ticket, in as few launches as can be."""
        found: list[tuple[int, int]] = []
        for owners, tickets in self._in_groups(tensors, lambda *g: self._scan(*g, with_sample)):
            found += zip(owners, tickets, strict=True)
        found += [(index, self.zeros(0)) for index, t in enumerate(tensors) if not t.numel()]
        return sorted(found)

    def snapshot(self, tensors: Sequence[Tensor]) -> list[Snapshot]:
        def gather(lane: _Lane, group: list[Tensor]) -> tuple[list[int], Tensor]:
            return [sample_size(tensor) for tensor in group], lane.kernel.gather(group)

        return [Snapshot(owners, *taken) for owners, taken in self._in_groups(tensors, gather)]

    def check(self, tensor: Tensor) -> None:
        """Raise what measuring this plain tensor would."""
        kernel = self._lane(tensor).kernel
        if not pieces.fits(tensor, kernel):
            pieces.check(tensor, kernel)

    def number(self, value: float) -> int:
        if math.isfinite(value):
            return self._host_row(1, value == 0, 0, 0, value, 0, value, value, abs(value))
        return self._host_row(1, 0, math.isnan(value), math.isinf(value), 0, 0, 0, 0, 0)

    def zeros(self, count: int, with_sample: bool = False) -> int:
        ticket = self._host_row(count, count, 0, 0, 0, 0, 0, 0, 0)
        if with_sample:
            self._sampled_zeros.append(ticket)
        return ticket

    def is_known_nonfinite(self, ticket: int) -> bool:
        lane = self._used.get(ticket & ~_ROW_MASK)
        return lane is not None and lane.kernel.is_known_nonfinite(ticket & _ROW_MASK)

    def seal(self) -> list[LaneReadings]:
        """Start everything so far on its way to the host. Tickets start again."""
        lanes, self._used = self._used.values(), {}
        host_rows, self._host_rows = self._host_rows, []
        zeros, self._sampled_zeros = self._sampled_zeros, []
        self.sampled_values, self.has_device_work = 0, False

        def to_rows() -> Array:
            return np.array(host_rows, np.float64).reshape(-1, len(FIELDS))

        samples = Download([torch.from_numpy(np.zeros(len(zeros)))] if zeros else (), _CPU)
        host = LaneReadings(0, samples, 0, to_rows, zeros, [1] * len(zeros))
        return [host, *(lane.seal() for lane in sorted(lanes, key=lambda lane: lane.base))]

    def _host_row(self, *fields: float) -> int:
        self._host_rows.append(fields)
        return len(self._host_rows) - 1

    def _scan(self, lane: _Lane, tensors: list[Tensor], with_sample: bool) -> list[int]:
        kernel = lane.kernel
        rows = kernel.scan_many(tensors) if len(tensors) > 1 else [kernel.scan(tensors[0])]
        if with_sample:
            lane.sample(tensors, rows)
            self.sampled_values += lane.samples[-1].numel()
        return [lane.base + row for row in rows]

    def _in_groups(
        self, tensors: Sequence[Tensor], work: Callable[[_Lane, list[Tensor]], _Result]
    ) -> list[tuple[list[int], _Result]]:
        results = []
        for lane, owners, group in self._groups(tensors):
            try:
                results.append((owners, work(lane, group)))
            except KernelError as error:
                self._replace(lane, error)
                return self._in_groups(tensors, work)
        return results

    def _groups(self, tensors: Sequence[Tensor]) -> Iterator[tuple[_Lane, list[int], list[Tensor]]]:
        """The tensors that fit, by lane. The pieces of others come alone, as they may be copies."""
        fitting: dict[_Lane, list[int]] = {}
        lanes: dict[torch.device, _Lane] = {}
        for index, tensor in enumerate(tensors):
            lane = lanes.get(tensor.device) or lanes.setdefault(tensor.device, self._lane(tensor))
            if pieces.fits(tensor, lane.kernel):
                fitting.setdefault(lane, []).append(index)
            else:
                for piece in pieces.measurable(tensor, lane.kernel):
                    yield lane, [index], [piece]
        for lane, owners in fitting.items():
            yield lane, owners, [tensors[index] for index in owners]

    def _lane(self, tensor: Tensor) -> _Lane:
        if tensor.is_cpu:
            lane = self._lanes.get(None) or self._lane_at(_CPU)
        else:
            lane = self._lane_at(tensor.device)
            self.has_device_work = True
        self._used[lane.base] = lane
        return lane

    def _lane_at(self, device: torch.device) -> _Lane:
        key: object = None if device == _CPU else device
        if device.type == "cuda":
            if torch._C._cuda_isCurrentStreamCapturing():
                raise UnmeasurableError("inside a CUDA graph capture")
            key = (device.index, torch._C._cuda_getCurrentRawStream(device.index))
        elif device.type in ("meta", "xla", "lazy"):
            raise UnmeasurableError(f"tensor on the {device.type} device")
        if key not in self._lanes:
            self._lanes[key] = self._new_lane(choice.kernel_for(device), device)
        return self._lanes[key]

    def _replace(self, lane: _Lane, cause: KernelError) -> None:
        key = next(key for key, each in self._lanes.items() if each is lane)
        self._lanes[key] = self._new_lane(choice.fall_back(lane.device, cause), lane.device)

    def _new_lane(self, kernel: Kernel, device: torch.device) -> _Lane:
        self._lane_count += 1
        return _Lane(self._lane_count, kernel, device)
