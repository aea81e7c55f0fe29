"""Runs each tensor through the kernel of its device and stream, and keeps the results' places."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import choice, pieces
from layerwatch._kernels.base import FIELDS, Kernel, KernelError, Positions, Values, sample_size
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.lane import ROW_BITS, Lane, LaneReadings
from layerwatch_proto.parts import Array

_ROW_MASK = (1 << ROW_BITS) - 1
_CPU = torch.device("cpu")
_device_of = attrgetter("device")
# Told the position of a tensor that cannot be measured, and why.
Refuse = Callable[[int, str], None]
_Work = Callable[[Lane, list[int], list[Tensor]], None]


class Snapshot(NamedTuple):
    """Fixed samples of some tensors, end to end, with each one's owner and size."""

    owners: list[int]
    sizes: list[int]
    # None for an empty tensor.
    values: Values | None
    device: torch.device


class Meter:
    def __init__(self) -> None:
        self._lanes: dict[object, Lane] = {}
        self._lane_count = 0
        # Once it exists, anyone may use it at any time, so it is sealed with every page.
        self.cpu: Lane | None = None
        self._used: dict[int, Lane] = {}
        self._host_rows: list[tuple[float, ...]] = []
        self._sampled_zeros: list[int] = []
        self.sampled_values = 0
        self.has_device_work = False
        self.device_bytes = 0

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
                row = lane.kernel.scan(tensor)
                self.device_bytes += 0 if tensor.is_cpu else tensor.nbytes
                return [lane.base + row]
            tickets = []
            for piece in pieces.measurable(tensor, lane.kernel):
                tickets += self._scan(lane, [piece], with_sample)
        except KernelError as error:
            self._replace(lane, error)
            return self.measure(tensor, with_sample)
        return tickets or [self.zeros(0)]

    def measure_many(
        self, tensors: Sequence[Tensor], with_sample: bool, refuse: Refuse
    ) -> list[tuple[int, int]]:
        """Pairs of a position in `tensors` and a ticket, in as few launches as can be."""
        found: list[tuple[int, int]] = []

        def scan(lane: Lane, owners: list[int], group: list[Tensor]) -> None:
            tickets = self._scan(lane, group, with_sample) if group else [self.zeros(0)]
            found.extend(zip(owners, tickets, strict=True))

        self._in_groups(tensors, scan, refuse)
        return sorted(found)

    def snapshot(self, tensors: Sequence[Tensor], refuse: Refuse) -> list[Snapshot]:
        """Equal layouts give equal snapshots, so two can be subtracted."""
        taken: list[Snapshot] = []

        def gather(lane: Lane, owners: list[int], group: list[Tensor]) -> None:
            values = lane.kernel.gather(group) if group else None
            taken.append(Snapshot(owners, list(map(sample_size, group)), values, lane.device))

        self._in_groups(tensors, gather, refuse)
        return taken

    def measure_change(
        self, old: Snapshot, new: Snapshot, with_sample: bool
    ) -> tuple[Sequence[int], Sequence[int]]:
        """For each tensor of the snapshots, the tickets of its change and of its old values."""
        if old.values is None:
            return [self.zeros(0)], [self.zeros(0)]
        lane = self._lane_on(old.device)
        try:
            change = lane.kernel.change(old.values, new.values)
            changes = lane.kernel.scan_stretches(change, old.sizes)
            olds = lane.kernel.scan_stretches(old.values, old.sizes)
        except KernelError as error:
            self._replace(lane, error)
            return self.measure_change(old, new, with_sample)
        if with_sample:
            self.keep_sample(lane, change, changes, old.sizes)
        return [lane.base + row for row in changes], [lane.base + row for row in olds]

    def pick(self, tensor: Tensor, positions: Positions) -> int | None:
        """A ticket among the lane's picks, for a plain tensor that has just been measured."""
        lane = self._lane(tensor)
        if tensor.dtype not in lane.kernel.dtypes or tensor.is_neg():
            return None
        values = lane.kernel.pick(tensor, positions)
        lane.picks.append(values)
        self.sampled_values += len(values)
        return lane.base + len(lane.picks) - 1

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
        lanes = self._used.values()
        self._used = {self.cpu.base: self.cpu} if self.cpu else {}
        host_rows, self._host_rows = self._host_rows, []
        zeros, self._sampled_zeros = self._sampled_zeros, []
        self.sampled_values, self.has_device_work = 0, False

        def to_rows() -> Array:
            return np.array(host_rows, np.float64).reshape(-1, len(FIELDS))

        samples = [np.zeros(len(zeros))]
        host = LaneReadings(0, None, (), to_rows, samples, zeros, [1] * len(zeros), ())
        return [host, *(lane.seal() for lane in sorted(lanes, key=lambda lane: lane.base))]

    def _host_row(self, *fields: float) -> int:
        self._host_rows.append(fields)
        return len(self._host_rows) - 1

    def _scan(self, lane: Lane, tensors: list[Tensor], with_sample: bool) -> list[int]:
        kernel = lane.kernel
        rows = kernel.scan_many(tensors) if len(tensors) > 1 else [kernel.scan(tensors[0])]
        if lane.device != _CPU:
            self.device_bytes += sum(tensor.nbytes for tensor in tensors)
        if with_sample:
            self.keep_sample(lane, kernel.gather(tensors), rows, list(map(sample_size, tensors)))
        return [lane.base + row for row in rows]

    def keep_sample(
        self, lane: Lane, values: Values, rows: Sequence[int], sizes: list[int]
    ) -> None:
        lane.samples.append(values)
        lane.sampled_rows += rows
        lane.sample_sizes += sizes
        self.sampled_values += len(values)

    def _in_groups(self, tensors: Sequence[Tensor], work: _Work, refuse: Refuse) -> None:
        """Those that fit go by lane. Pieces, which may be copies, go alone, as do empty tensors."""
        if len(devices := set(map(_device_of, tensors))) == 1:
            with suppress(UnmeasurableError):
                lane = self._lane_on(*devices)
                if pieces.all_fit(tensors, lane.kernel):
                    self._attempt(work, lane, list(range(len(tensors))), list(tensors))
                    return
        fitting: dict[Lane, list[int]] = {}
        lanes: dict[torch.device, Lane] = {}
        for index, tensor in enumerate(tensors):
            try:
                device = tensor.device
                lane = lanes.get(device) or lanes.setdefault(device, self._lane(tensor))
                if pieces.fits(tensor, lane.kernel):
                    fitting.setdefault(lane, []).append(index)
                    continue
                for piece in pieces.measurable(tensor, lane.kernel):
                    self._attempt(work, lane, [index], [piece])
                if not tensor.numel():
                    work(lane, [index], [])
            except UnmeasurableError as error:
                refuse(index, str(error))
        for lane, owners in fitting.items():
            self._attempt(work, lane, owners, [tensors[index] for index in owners])

    def _attempt(self, work: _Work, lane: Lane, owners: list[int], group: list[Tensor]) -> None:
        try:
            work(lane, owners, group)
        except KernelError as error:
            self._replace(lane, error)
            for owner, tensor in zip(owners, group, strict=True):
                fallback = self._lane(tensor)
                for piece in pieces.measurable(tensor, fallback.kernel):
                    work(fallback, [owner], [piece])

    def _lane(self, tensor: Tensor) -> Lane:
        return self.cpu if tensor.is_cpu and self.cpu else self._lane_on(tensor.device)

    def _lane_on(self, device: torch.device) -> Lane:
        lane = self._lane_at(device)
        self.has_device_work |= device != _CPU
        self._used[lane.base] = lane
        return lane

    def _lane_at(self, device: torch.device) -> Lane:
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

    def _replace(self, lane: Lane, cause: KernelError) -> None:
        for key in [key for key, each in self._lanes.items() if each is lane]:
            self._lanes[key] = self._new_lane(choice.fall_back(lane.device, cause), lane.device)

    def _new_lane(self, kernel: Kernel, device: torch.device) -> Lane:
        self._lane_count += 1
        lane = Lane(self._lane_count, kernel, device)
        if device == _CPU:
            self.cpu = self._used[lane.base] = lane
        return lane
