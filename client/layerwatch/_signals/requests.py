"""In serving, the sketches of inputs and outputs, each request's score, and the odd requests."""

from functools import partial

from layerwatch._hooks.layers import Site
from layerwatch._recording.recorder import Recorder
from layerwatch._recording.signal import Converted, Reader
from layerwatch._signals.call_scores import CallScores
from layerwatch._signals.odd_calls import OddCalls
from layerwatch._signals.sketches import Sketches
from layerwatch._signals.split_rows import SplitRows
from layerwatch._signals.table_forms import TableForms
from layerwatch_proto.messages import Welcome


class RequestSketches(Sketches):
    """Sketches the model's inputs and outputs by request, and keeps the odd requests whole.

    It comes after the other signals that score requests.
    """

    def __init__(self, recorder: Recorder, forms: TableForms) -> None:
        super().__init__(recorder.buffers, forms)
        self._scores = CallScores(recorder.registry.series)
        self._odd_calls = OddCalls()
        self._split_rows = SplitRows(recorder.buffers, recorder.registry.series)

    def reader(self, site: Site) -> Reader | None:
        return partial(self._read, site) if site.layer.is_root else None

    def use_baselines(self, welcome: Welcome) -> None:
        self._scores.use_baselines(welcome.baselines)

    def accept(self) -> None:
        self._scores.forget()

    def finish(self, converted: Converted) -> None:
        groups, self._groups = self._groups, []
        scores, window = self._scores.add(groups), converted.current_step
        for number, score in converted.oddness.items():
            scores[number] = max(score, scores.get(number, 0.0))
        converted.details += self._scores.release(window, also_open=converted.is_flush)
        self._split_rows.take_out(converted)
        requests = (converted.requests, converted.finished_requests)
        converted.calls += self._odd_calls.add(
            converted.parts, *requests, scores, converted.unfamiliar
        )
        converted.calls += self._odd_calls.release(window, also_open=converted.is_flush)
        self._split_rows.release(converted)
