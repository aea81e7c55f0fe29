"""The observer that measures what capture hands over."""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.observer import Arguments, Moment, Observer, Scaling, Shortcut
from layerwatch._hooks.walk import Named
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.cadence import Cadence
from layerwatch._recording.express import Express, is_trusted
from layerwatch._recording.finite_inputs import had_finite_inputs
from layerwatch._recording.ledger import Ledger
from layerwatch._recording.page import Page
from layerwatch._recording.parameters import ParameterRecorder
from layerwatch._recording.prober import Prober
from layerwatch_proto.messages import FINITE_INPUTS, LOSS_SCALE, RECTIFIER, SKIPPED


class Recorder(Observer):
    is_recorder = True

    def __init__(self, ledger: Ledger, is_serving: bool) -> None:
        self._cadence = None if is_serving else Cadence()
        self._ledger = ledger
        self._journal = ledger.journal
        self._meter = ledger.journal.meter
        self._parameters = ParameterRecorder(ledger)
        self._prober = Prober(ledger)
        self._loss_scale: tuple[Page, int, list[int]] | None = None

    def activations(self, site: Site, tensors: Named, moment: Moment, call: Arguments) -> None:
        with self._journal.lock:
            is_nonfinite, layer, meter = False, site.layer, self._meter
            for name, tensor in tensors:
                tickets = self._record(site, name, tensor, moment)
                if meter.cpu is not None and meter.cpu.kernel.may_know_of_nonfinite:
                    is_nonfinite = is_nonfinite or any(map(meter.is_known_nonfinite, tickets))
                if (layer.is_root or layer.role == RECTIFIER) and tickets:
                    self._prober.probe(site, name, tensor, moment, tickets)
            if is_nonfinite and site.kind == "output" and moment.request is None:
                verdict = had_finite_inputs(layer, call, tensors)
                if verdict is not None:
                    self._ledger.record(layer, "state", FINITE_INPUTS, verdict, moment)
            self._journal.seal_if_full()

    def gradient(
        self, site: Site, name: str, tensor: Tensor, moment: Moment, loss_scale: Tensor | None
    ) -> None:
        with self._journal.lock:
            scales = () if loss_scale is None else self._loss_scale_tickets(loss_scale, moment)
            tickets = self._record(site, name, tensor, moment)
            for scale in scales:
                self._journal.page.scaled += [(ticket, scale) for ticket in tickets]
            self._journal.seal_if_full()

    def shortcut(self, site: Site, name: str, moment: Moment) -> Shortcut | None:
        lane, ledger = self._meter.cpu, self._ledger
        series = ledger.known_series(site.layer, site.kind, name, moment)
        if lane is None or series is None or site.layer.is_root or moment.request is not None:
            return None
        take = Express(self._journal, lane, site, series, ledger.histograms_every).take
        if site.kind != "output" or site.layer.role != RECTIFIER:
            return take
        is_due = self._prober.are_units_due
        return lambda tensor, moment: not is_due(site, moment) and take(tensor, moment)

    def parameters(self, weights: Sequence[Weight], moment: Moment) -> None:
        self._parameters.values(weights, moment)

    def parameter_gradients(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> None:
        self._parameters.gradients(weights, moment, scaling)

    def update(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> Callable[[], None]:
        return self._parameters.update(weights, moment, scaling)

    def fact(
        self, name: str, value: float | Tensor, moment: Moment, layer: Layer | None = None
    ) -> None:
        with self._journal.lock:
            tickets = self._ledger.record(layer, "state", name, value, moment)
            if name == SKIPPED:
                self._journal.page.if_set += tickets

    def metric(self, name: str, value: float | Tensor, moment: Moment) -> None:
        with self._journal.lock:
            self._ledger.record(None, "metric", name, value, moment)
            self._journal.seal_if_full()

    def statistic(self, layer: Layer, name: str, value: float | Tensor, moment: Moment) -> None:
        with self._journal.lock:
            self._ledger.record(layer, "statistic", name, value, moment)
            self._journal.seal_if_full()

    def skipped(self, site: Site, name: str, reason: str) -> None:
        self._journal.skip(reason, site.layer.name, site.kind, name)

    def request_done(self, moment: Moment) -> None:
        if moment.request is not None:
            with self._journal.lock:
                self._journal.page.finished_requests.append(moment.request)

    def pause(self) -> None:
        """The sender takes the CPU's results by itself, but may not touch a device."""
        if self._meter.has_device_work and not _is_capturing_graph():
            with self._journal.lock:
                step = self._journal.page.latest_step()
                if self._cadence is None or step is None or self._cadence.is_due(step):
                    self._journal.seal()

    def _record(self, site: Site, name: str, tensor: Tensor, moment: Moment) -> list[int]:
        ledger, page = self._ledger, self._journal.page
        if (latest := page.latest) is not None and latest[0]() is tensor and is_trusted(site):
            _, version, then, known = latest
            if then is moment and tensor._version == version:
                try:
                    series = ledger.series(site.layer, site.kind, name, tensor, moment)
                except UnmeasurableError as error:
                    self.skipped(site, name, str(error))
                    return []
                for ticket in known:
                    ledger.enter(series, ticket, moment)
                return list(known)
        tickets = ledger.record(site.layer, site.kind, name, tensor, moment)
        if tickets and not tensor.is_inference():
            page.latest = weakref.ref(tensor), tensor._version, moment, tickets
        return tickets

    def _loss_scale_tickets(self, loss_scale: Tensor, moment: Moment) -> list[int]:
        page, known = self._journal.page, self._loss_scale
        if known is None or known[0] is not page or known[1] != moment.step:
            tickets = self._ledger.record(None, "state", LOSS_SCALE, loss_scale, moment)
            known = self._loss_scale = (page, moment.step, tickets)
        return known[2]


def _is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
