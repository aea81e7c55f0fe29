"""In serving, the sketches of inputs and outputs, each request's score, and the odd requests."""

from collections.abc import Sequence
from functools import partial

from layerwatch._hooks.layers import Site
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Converted, Reader
from layerwatch._signals.call_scores import CallScores
from layerwatch._signals.odd_calls import OddCalls
from layerwatch._signals.sketches import Sketches
from layerwatch_proto.messages import Baseline


class RequestSketches(Sketches):
    """Sketches the model's inputs and outputs by request, and keeps the odd requests whole."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.buffers)
        self._scores = CallScores(recorder.registry.series)
        self._odd_calls = OddCalls()

    def reader(self, site: Site) -> Reader | None:
        return partial(self._read, site) if site.layer.is_root else None

    def use_baselines(self, baselines: Sequence[Baseline]) -> None:
        self._scores.use_baselines(baselines)

    def finish(self, converted: Converted) -> None:
        groups, self._groups = self._groups, []
        scores, window = self._scores.add(groups), converted.current_step
        converted.sketches += self._scores.release(window, also_open=converted.is_flush)
        requests = (converted.requests, converted.finished_requests)
        converted.calls += self._odd_calls.add(converted.parts, *requests, scores)
        converted.calls += self._odd_calls.release(window, also_open=converted.is_flush)
