"""Runs each tensor through the kernel of its device and stream."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from layerwatch._kernels import choice, layouts, pieces
from layerwatch._kernels.base import (
    FIELDS,
    Kernel,
    KernelError,
    Positions,
    Values,
    has_data,
    sample_size,
)
from layerwatch._kernels.layouts import PLAIN_TYPES
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._kernels.queue import ROW_BITS, KernelQueue, QueueResults
from layerwatch._torch.devices import current_stream
from layerwatch._torch.modes import isolated
from layerwatch_proto.parts import Array

_ROW_MASK = (1 << ROW_BITS) - 1
_device_of = attrgetter("device")
# Told the position of a tensor that cannot be measured, and why.
Decline = Callable[[int, str], None]
_MOST_PICKED = 1 << 14
_first_positions = lru_cache(maxsize=64)(lambda count: Positions(np.arange(count)))
_Work = Callable[[KernelQueue, list[int], list[Tensor]], None]


class Snapshot(NamedTuple):
    """Fixed samples of some tensors, end to end, with each one's owner and size."""

    owners: list[int]
    sizes: list[int]
    # None for an empty tensor.
    values: Values | None
    device: torch.device


class Reducer:
    """Turns tensors into rows of statistics, and gives each row an id. It is not thread-safe.

    An id is good until `seal`, and the row may not have been computed before then.
    """

    def __init__(self) -> None:
        # Whether the latest tensor held a NaN or an infinity. False where that would mean waiting.
        self.found_nonfinite = False
        self.has_device_work = False
        self.sampled_values = self.device_bytes = 0
        self._queues: dict[object, KernelQueue] = {}
        self._queue_count = 0
        # The CPU's, which needs no looking up, and so is sealed every time.
        self._host: KernelQueue | None = None
        self._used: dict[int, KernelQueue] = {}
        self._host_rows: list[tuple[float, ...]] = []
        self._sampled_zeros: list[int] = []

    def prepare(self, device: torch.device) -> str:
        """Load a device's kernel ahead of the first step, and name it."""
        try:
            return self._queue_at(device).kernel.name
        except UnmeasurableError:
            return "not yet chosen"

    def measure(self, tensor: Tensor, with_sample: bool = False) -> list[int]:
        """The ids of the rows of any tensor's pieces. Raises `UnmeasurableError`."""
        if type(tensor) not in PLAIN_TYPES:
            return self._measure_pieces(tensor, with_sample)
        queue = (tensor.is_cpu and self._host) or self._queue_on(tensor.device)
        kernel = queue.kernel
        try:
            if (row := kernel.try_scan(tensor)) is None:
                return self._measure_pieces(tensor, with_sample)
            self.found_nonfinite = kernel.found_nonfinite
            if with_sample:
                values = kernel.sample(tensor)
                self._keep_sample(queue, values, (row,), [len(values)])
        except KernelError as error:
            self._replace(queue, error)
            return self.measure(tensor, with_sample)
        if kernel.is_deferred:
            self.device_bytes += tensor.nbytes
        return [queue.base + row]

    def measure_now(self, tensor: Tensor) -> Array:
        """The rows themselves, for which it waits. Every earlier id becomes void."""
        ids = self.measure(tensor)
        rows: dict[int, Any] = {0: self._host_rows}
        self._host_rows = []
        for base in {each & ~_ROW_MASK for each in ids} - {0}:
            try:
                rows[base] = self._used[base].kernel.collect().wait()
            except KernelError as error:
                self._replace(self._used.pop(base), error)
                return self.measure_now(tensor)
        return np.array([rows[each & ~_ROW_MASK][each & _ROW_MASK] for each in ids], np.float64)

    def measure_many(
        self, tensors: Sequence[Tensor], with_sample: bool, decline: Decline
    ) -> list[tuple[int, int]]:
        """Pairs of a position in `tensors` and a row's id, in as few launches as can be."""
        found: list[tuple[int, int]] = []

        def scan(queue: KernelQueue, owners: list[int], group: list[Tensor]) -> None:
            ids = self._scan(queue, group, with_sample) if group else [self.zeros(0)]
            found.extend(zip(owners, ids, strict=True))

        self._in_groups(tensors, scan, decline)
        return sorted(found)

    def snapshot(self, tensors: Sequence[Tensor], decline: Decline) -> list[Snapshot]:
        """Equal layouts give equal snapshots, so two can be subtracted."""
        taken: list[Snapshot] = []

        def gather(queue: KernelQueue, owners: list[int], group: list[Tensor]) -> None:
            values = queue.kernel.gather(group) if group else None
            taken.append(
                Snapshot(owners, list(map(sample_size, group)), values, queue.kernel.device)
            )

        self._in_groups(tensors, gather, decline)
        return taken

    def measure_change(
        self, old: Snapshot, new: Snapshot, with_sample: bool
    ) -> tuple[Sequence[int], Sequence[int]]:
        """For each tensor of the snapshots, the ids of its change and of its old values."""
        if old.values is None:
            return [self.zeros(0)], [self.zeros(0)]
        queue = self._queue_on(old.device)
        try:
            change = queue.kernel.change(old.values, new.values)
            changes = queue.kernel.scan_stretches(change, old.sizes)
            olds = queue.kernel.scan_stretches(old.values, old.sizes)
        except KernelError as error:
            self._replace(queue, error)
            return self.measure_change(old, new, with_sample)
        if with_sample:
            self._keep_sample(queue, change, changes, old.sizes)
        return [queue.base + row for row in changes], [queue.base + row for row in olds]

    def pick(self, tensor: Tensor, positions: Positions) -> int | None:
        """An id among the queue's picks, for a plain tensor that has just been measured."""
        queue = self._queue_for(tensor)
        if tensor.dtype not in queue.kernel.dtypes or tensor.is_neg():
            return None
        return self._keep_pick(queue, queue.kernel.pick(tensor, positions))

    def row_sizes(self, tensor: Tensor, axis: int, rows: int) -> tuple[int, Values]:
        """Those of a plain tensor that has elements, with their id among the picks."""
        queue = (tensor.is_cpu and self._host) or self._queue_on(tensor.device)
        kernel = queue.kernel
        if tensor.is_neg() or not has_data(tensor):
            raise UnmeasurableError("tensor without storage")
        sizes = kernel.row_sizes(tensor, axis, rows)
        self.found_nonfinite = kernel.found_nonfinite
        if kernel.is_deferred:
            self.device_bytes += tensor.nbytes
        return self._keep_pick(queue, sizes), sizes

    def copy(self, tensor: Tensor) -> int:
        """The id of a pick that holds all of a small tensor, as float32 or int64."""
        dtype = torch.float32 if tensor.is_floating_point() else torch.int64
        with isolated():
            values = tensor.detach().to(dtype, copy=True).contiguous()
        return self._keep_pick(self._queue_for(tensor), values)

    def read(self, tensor: Tensor) -> Values:
        """A flat copy of a plain tensor that has elements, as float32, which `keep` takes."""
        kernel = self._queue_for(tensor).kernel
        is_simple = tensor.dtype in kernel.dtypes and tensor.is_contiguous() and not tensor.is_neg()
        if (
            is_simple
            and not kernel.is_deferred
            and tensor.numel() <= _MOST_PICKED
            and has_data(tensor)
        ):
            return kernel.pick(tensor, _first_positions(tensor.numel()))
        with isolated():
            return tensor.detach().to(torch.float32, copy=True).flatten()

    def keep(self, values: Values, device: torch.device) -> int:
        """The id of a pick that holds a snapshot's values."""
        return self._keep_pick(self._queue_on(device), values)

    def number(self, value: float) -> int:
        if math.isfinite(value):
            return self._host_row(1, value == 0, 0, 0, value, 0, value, value, abs(value))
        return self._host_row(1, 0, math.isnan(value), math.isinf(value), 0, 0, 0, 0, 0)

    def zeros(self, count: int, with_sample: bool = False) -> int:
        row_id = self._host_row(count, count, 0, 0, 0, 0, 0, 0, 0)
        if with_sample:
            self._sampled_zeros.append(row_id)
        return row_id

    def seal(self) -> list[QueueResults]:
        """Start everything so far on its way to the host. Ids start again."""
        queues = self._used.values()
        self._used = {self._host.base: self._host} if self._host else {}
        host_rows, self._host_rows = self._host_rows, []
        zeros, self._sampled_zeros = self._sampled_zeros, []
        self.sampled_values, self.has_device_work = 0, False

        def to_rows() -> Array:
            return np.array(host_rows, np.float64).reshape(-1, len(FIELDS))

        samples = [np.zeros(len(zeros))]
        host = QueueResults(0, samples, to_rows, 0, 1, zeros, [1] * len(zeros))
        return [host, *(queue.seal() for queue in sorted(queues, key=lambda queue: queue.base))]

    def release(self) -> None:
        """Let go of the kernels, and with them of their memory on devices."""
        self._queues, self._used, self._host = {}, {}, None

    def _measure_pieces(self, tensor: Tensor, with_sample: bool) -> list[int]:
        plain, zeros = layouts.plain_elements(tensor)
        ids, found_nonfinite = [self.zeros(zeros, with_sample)] if zeros else [], False

        def scan(queue: KernelQueue, owners: list[int], group: list[Tensor]) -> None:
            ids.extend(self._scan(queue, group, with_sample))

        for each in plain:
            for piece in pieces.measurable(each, self._queue_for(each).kernel):
                self._attempt(scan, queue := self._queue_for(piece), [0], [piece])
                found_nonfinite |= queue.kernel.found_nonfinite
        self.found_nonfinite = found_nonfinite
        return ids or [self.zeros(0)]

    def _host_row(self, *fields: float) -> int:
        self._host_rows.append(fields)
        return len(self._host_rows) - 1

    def _scan(self, queue: KernelQueue, tensors: list[Tensor], with_sample: bool) -> list[int]:
        kernel = queue.kernel
        rows = kernel.scan_many(tensors) if len(tensors) > 1 else [kernel.scan(tensors[0])]
        if kernel.is_deferred:
            self.device_bytes += sum(tensor.nbytes for tensor in tensors)
        if with_sample:
            self._keep_sample(queue, kernel.gather(tensors), rows, list(map(sample_size, tensors)))
        return [queue.base + row for row in rows]

    def _keep_pick(self, queue: KernelQueue, values: Values) -> int:
        queue.picks.append(values)
        self.sampled_values += len(values)
        return queue.base + len(queue.picks) - 1

    def _keep_sample(
        self, queue: KernelQueue, values: Values, rows: Sequence[int], sizes: list[int]
    ) -> None:
        queue.samples.append(values)
        queue.sampled_rows += rows
        queue.sample_sizes += sizes
        self.sampled_values += len(values)

    def _in_groups(self, tensors: Sequence[Tensor], work: _Work, decline: Decline) -> None:
        """Those that fit go by queue. Pieces, which may be copies, and empty tensors go alone."""
        if len(devices := set(map(_device_of, tensors))) == 1:
            with suppress(UnmeasurableError):
                queue = self._queue_on(*devices)
                if pieces.all_fit(tensors, queue.kernel):
                    self._attempt(work, queue, list(range(len(tensors))), list(tensors))
                    return
        fitting: dict[KernelQueue, list[int]] = {}
        queues: dict[torch.device, KernelQueue] = {}
        for index, tensor in enumerate(tensors):
            try:
                device = tensor.device
                queue = queues.get(device) or queues.setdefault(device, self._queue_for(tensor))
                if queue.kernel.fits(tensor):
                    fitting.setdefault(queue, []).append(index)
                    continue
                for piece in pieces.measurable(tensor, queue.kernel):
                    self._attempt(work, queue, [index], [piece])
                if not tensor.numel():
                    work(queue, [index], [])
            except UnmeasurableError as error:
                decline(index, str(error))
        for queue, owners in fitting.items():
            self._attempt(work, queue, owners, [tensors[index] for index in owners])

    def _attempt(
        self, work: _Work, queue: KernelQueue, owners: list[int], group: list[Tensor]
    ) -> None:
        try:
            work(queue, owners, group)
        except KernelError as error:
            self._replace(queue, error)
            for owner, tensor in zip(owners, group, strict=True):
                fallback = self._queue_for(tensor)
                for piece in pieces.measurable(tensor, fallback.kernel):
                    work(fallback, [owner], [piece])

    def _queue_for(self, tensor: Tensor) -> KernelQueue:
        return (tensor.is_cpu and self._host) or self._queue_on(tensor.device)

    def _queue_on(self, device: torch.device) -> KernelQueue:
        queue = self._queue_at(device)
        self.has_device_work |= queue.kernel.is_deferred
        self._used[queue.base] = queue
        return queue

    def _queue_at(self, device: torch.device) -> KernelQueue:
        key: object = device
        if device.type == "cuda":
            if torch.cuda.is_current_stream_capturing():
                raise UnmeasurableError("inside a CUDA graph capture")
            key = (device.index, current_stream(device.index))
        elif device.type in ("meta", "xla", "lazy"):
            raise UnmeasurableError(f"tensor on the {device.type} device")
        if key not in self._queues:
            self._queues[key] = self._new_queue(choice.kernel_for(device))
        return self._queues[key]

    def _replace(self, queue: KernelQueue, cause: KernelError) -> None:
        for key in [key for key, each in self._queues.items() if each is queue]:
            self._queues[key] = self._new_queue(choice.fall_back(queue.kernel.device, cause))

    def _new_queue(self, kernel: Kernel) -> KernelQueue:
        self._queue_count += 1
        queue = KernelQueue(self._queue_count, kernel)
        if not kernel.is_deferred:
            self._host = self._used[queue.base] = queue
        return queue
