"""The one way from a hook into the buffer, for any tensor on any device."""

from collections.abc import Sequence

from torch import Tensor

from layerwatch._hooks.layers import Site
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import Named
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.finite_inputs import had_finite_inputs
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Reader
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import Moment
from layerwatch_proto.messages import FINITE_INPUTS, Phase


class SiteWriter:
    """Measures one site's tensors. What can be decided once for the site is kept here."""

    __slots__ = ("_buffers", "_readers", "_recorder", "_reducer", "_series", "_site")

    def __init__(self, site: Site, recorder: Recorder, readers: Sequence[Reader]) -> None:
        self._site = site
        self._recorder = recorder
        self._buffers = recorder.buffers
        self._reducer = recorder.buffers.reducer
        self._readers = readers
        # Those of plain tensors, by phase and name.
        self._series: dict[Phase, dict[str, int]] = {"train": {}, "eval": {}}

    def activations(self, tensors: Named, moment: Moment, arguments: Arguments) -> None:
        buffers, is_nonfinite = self._buffers, False
        with buffers.lock:
            for name, tensor in tensors:
                if self._write(name, tensor, moment) and self._reducer.found_nonfinite:
                    is_nonfinite = True
            if is_nonfinite and self._site.kind == "output" and moment.request is None:
                verdict = had_finite_inputs(self._site.layer, arguments, tensors)
                if verdict is not None:
                    self._recorder.fact(FINITE_INPUTS, verdict, moment, self._site.layer)
            buffers.seal_if_full()

    def gradient(self, name: str, tensor: Tensor, moment: Moment, scale: Scale | None) -> None:
        buffers = self._buffers
        with buffers.lock:
            if scale is None:
                self._write(name, tensor, moment)
            else:
                scale_row = self._recorder.scale_row(scale, moment)
                buffers.open.scaled += [
                    (row, scale_row) for row in self._write(name, tensor, moment)
                ]
            buffers.seal_if_full()

    def _write(self, name: str, tensor: Tensor, moment: Moment) -> list[int]:
        """The ids of the tensor's rows, of which there are none if it is skipped."""
        series = self._series[moment.phase].get(name) if type(tensor) is Tensor else None
        try:
            if series is None:
                series = self._look_up(name, tensor, moment.phase)
            rows = self._reducer.measure(tensor, self._recorder.has_histograms(moment))
        except UnmeasurableError as error:
            self._recorder.skip(self._site, name, str(error))
            return []
        self._buffers.open.add(series, rows, moment)
        for read in self._readers:
            read(name, tensor, series, rows, moment)
        return rows

    def _look_up(self, name: str, tensor: Tensor, phase: Phase) -> int:
        site = self._site
        series = self._recorder.registry.number(site.layer.name, site.kind, name, phase, tensor)
        if type(tensor) is Tensor:
            self._series[phase][name] = series
        return series
