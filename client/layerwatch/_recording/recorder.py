"""Records the numbers that come from no site's hook: metrics, statistics and facts."""

import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer, Site
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.buffer import RecordBuffer
from layerwatch._recording.buffer_queue import BufferQueue
from layerwatch._recording.download_timing import DownloadTiming
from layerwatch._recording.series import SeriesRegistry
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment, Request
from layerwatch_proto.messages import BAD_STEP, LOSS_SCALE, SKIPPED, Kind


class Recorder:
    """What a run's writers share, and the way into its buffer for single values."""

    def __init__(self, buffers: BufferQueue, registry: SeriesRegistry, is_serving: bool) -> None:
        self.buffers = buffers
        self.registry = registry
        self._timing = None if is_serving else DownloadTiming()
        # The latest loss scale, the buffer that has its row, and that row's id.
        self._scale: tuple[Scale, RecordBuffer, int] | None = None
        self._scale_entered_at: int | None = None

    def value(
        self, layer: str, kind: Kind, name: str, value: float | Tensor, moment: Moment
    ) -> None:
        with self.buffers.lock:
            self.write(layer, kind, name, value, moment)
            self.buffers.seal_if_full()

    def write(
        self, layer: str, kind: Kind, name: str, value: float | Tensor, moment: Moment
    ) -> list[int]:
        """Hold the lock. Returns the ids of its rows, of which there are none if it is skipped."""
        try:
            series = self.registry.number(layer, kind, name, moment.phase, value)
            rows = self.measure(value)
        except UnmeasurableError as error:
            if kind != "state":
                self.buffers.skip(str(error), layer, kind, name)
            return []
        entries = self.buffers.begin(moment).entries
        for row in rows:
            entries += (series, row)
        return rows

    def measure(self, value: float | Tensor) -> list[int]:
        reducer = self.buffers.reducer
        return (
            reducer.measure(value) if isinstance(value, Tensor) else [reducer.number(float(value))]
        )

    def fact(
        self, name: str, value: float | Tensor, moment: Moment, layer: Layer | None = None
    ) -> None:
        with self.buffers.lock:
            rows = self.write(layer.name if layer else "", "state", name, value, moment)
            if name in (SKIPPED, BAD_STEP):
                self.buffers.open.if_set += rows

    def skip(self, site: Site, name: str, reason: str) -> None:
        self.buffers.skip(reason, site.layer.name, site.kind, name)

    def note_scaled(self, rows: list[int], scale: Scale, moment: Moment) -> None:
        """These rows are to be divided by the scale. A step's first scale also becomes a fact."""
        if self._scale_entered_at != moment.step:
            self._scale_entered_at = moment.step
            self.fact(LOSS_SCALE, scale.tensor, moment)
        self.buffers.open.scaled += [(row, self.scale_row(scale)) for row in rows]

    def scale_row(self, scale: Scale) -> int:
        """The id of its row in the open buffer."""
        known, buffer = self._scale, self.buffers.open
        if known is None or known[0] is not scale or known[1] is not buffer:
            known = self._scale = scale, buffer, self.measure(scale.tensor)[0]
        return known[2]

    def finish_request(self, request: Request) -> None:
        with self.buffers.lock:
            self.buffers.open.finished_requests.append(request)
        self.buffers.give_way()

    def pause(self) -> None:
        """The sender takes the CPU's results by itself, but may not touch a device."""
        if self.buffers.reducer.has_device_work and not _is_capturing_graph():
            with self.buffers.lock:
                latest = self.buffers.open.moment
                if self._timing is None or latest is None or self._timing.is_due(latest.step):
                    self.buffers.seal()


def _is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
