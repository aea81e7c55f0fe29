"""The one way from a hook into the buffer, for any tensor on any device."""

from collections.abc import Sequence
from typing import cast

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

    def write(self, tensors: Named, moment: Moment, context: Arguments | Scale) -> None:
        """The context of activations is their call, and that of a gradient its loss scale.

        A hook runs with cold caches, where each further call costs about a microsecond.
        """
        buffers, reducer = self._buffers, self._reducer
        with buffers.lock:
            buffer = buffers.open
            if moment is not buffer.moment:
                buffers.begin(moment)
            with_sample, known = buffer.has_histograms, self._series[moment.phase]
            for name, tensor in tensors:
                series = known.get(name) if type(tensor) is Tensor else None
                try:
                    if series is None:
                        series = self._look_up(name, tensor, moment.phase)
                    rows = reducer.measure(tensor, with_sample)
                except UnmeasurableError as error:
                    self._recorder.skip(self._site, name, str(error))
                    continue
                for row in rows:
                    buffer.entries += (series, row)
                if type(context) is Scale:
                    self._recorder.note_scaled(rows, context, moment)
                elif reducer.found_nonfinite:
                    self._explain(tensors, moment, cast(Arguments, context))
                for read in self._readers:
                    read(name, tensor, series, rows, moment)
            if with_sample or self._readers or len(buffer.entries) > buffers.most_items:
                buffers.seal_if_full()

    def _explain(self, outputs: Named, moment: Moment, arguments: Arguments) -> None:
        """Say whether the layer made its non-finite values itself."""
        if self._site.kind == "output" and moment.request is None:
            verdict = had_finite_inputs(self._site.layer, arguments, outputs)
            if verdict is not None:
                self._recorder.fact(FINITE_INPUTS, verdict, moment, self._site.layer)

    def _look_up(self, name: str, tensor: Tensor, phase: Phase) -> int:
        site = self._site
        series = self._recorder.registry.number(site.layer.name, site.kind, name, phase, tensor)
        if type(tensor) is Tensor:
            self._series[phase][name] = series
        return series
