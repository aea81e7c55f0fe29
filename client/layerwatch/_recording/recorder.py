"""The observer that measures tensors and notes them in the journal."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from layerwatch._capture.layers import Layer, Site, Weight
from layerwatch._capture.observer import Arguments, Moment, Observer, Scaling
from layerwatch._capture.walk import Named
from layerwatch._kernels.isolation import isolated
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts
from layerwatch._recording.finite_inputs import had_finite_inputs
from layerwatch._recording.journal import Journal
from layerwatch._recording.meter import Snapshot
from layerwatch._recording.page import NO_REQUEST, Page
from layerwatch._recording.placement import Placement, Placements
from layerwatch._text import as_name
from layerwatch_proto.messages import FINITE_INPUTS, LOSS_SCALE, SKIPPED, Kind, RecordKind, Series

# A series, and one of the plain tensors that hold its elements.
_Piece = tuple[int, Tensor]


class Recorder(Observer):
    def __init__(self, journal: Journal, placements: Placements, histograms_every: int) -> None:
        self._journal = journal
        self._meter = journal.meter
        self._placements = placements
        self._histograms_every = histograms_every
        self._series_numbers: dict[tuple[object, ...], int] = {}
        # What was last measured, since a block's output is often its last layer's.
        self._latest: tuple[Callable[[], Tensor | None], int, Moment, Page, list[int]] | None = None
        self._loss_scale: tuple[Page, int, int] | None = None

    def activations(self, site: Site, tensors: Named, moment: Moment, call: Arguments) -> None:
        with self._journal.lock:
            is_nonfinite = False
            for name, tensor in tensors:
                for ticket in self._record(site, name, tensor, moment):
                    is_nonfinite = is_nonfinite or self._meter.is_known_nonfinite(ticket)
            if is_nonfinite and site.kind == "output":
                verdict = had_finite_inputs(site.layer, call, tensors)
                if verdict is not None:
                    self._note(site.layer, "state", FINITE_INPUTS, verdict, moment)
            self._journal.seal_if_full()

    def gradient(
        self, site: Site, name: str, tensor: Tensor, moment: Moment, loss_scale: Tensor | None
    ) -> None:
        with self._journal.lock:
            scale = None if loss_scale is None else self._loss_scale_ticket(loss_scale, moment)
            tickets = self._record(site, name, tensor, moment)
            if scale is not None:
                self._journal.page.scaled += [(ticket, scale) for ticket in tickets]
            self._journal.seal_if_full()

    def parameters(self, weights: Sequence[Weight], moment: Moment) -> None:
        with self._journal.lock:
            self._record_many(self._pieces(weights, "param", moment), moment)
            self._journal.seal_if_full()

    def parameter_gradients(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> None:
        with self._journal.lock:
            page = self._journal.page
            with_gradient = [
                Weight(layer, name, parameter.grad)
                for layer, name, parameter in weights
                if parameter.is_leaf and parameter.grad is not None and not _is_flat(parameter)
            ]
            tickets = self._record_many(self._pieces(with_gradient, "param_grad", moment), moment)
            if tickets and scaling.loss_scale is not None:
                scale = self._ticket(scaling.loss_scale)
                page.scaled += [(ticket, scale) for ticket in tickets]
            self._void_if_skipped(tickets, scaling)
            self._journal.seal_if_full()

    def update(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> Callable[[], None]:
        strided = [weight for weight in weights if weight.parameter.layout is torch.strided]
        with self._journal.lock:
            before = self._meter.snapshot([t for _, t in self._pieces(strided, "update", moment)])
        return partial(self._finish_update, strided, before, moment, scaling)

    def fact(self, name: str, value: float | Tensor, moment: Moment) -> None:
        with self._journal.lock:
            tickets = self._note(None, "state", name, value, moment)
            if name == SKIPPED:
                self._journal.page.if_set += tickets

    def metric(self, name: str, value: float | Tensor, moment: Moment) -> None:
        with self._journal.lock:
            self._note(None, "metric", name, value, moment)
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
            self._journal.seal()

    def _record(self, site: Site, name: str, tensor: Tensor, moment: Moment) -> list[int]:
        try:
            series = self._series(site.layer, site.kind, name, tensor, moment)
            tickets = self._reused(site, tensor, moment)
            if tickets is None:
                tickets = self._measure(tensor, self._has_histograms(moment))
                if not tensor.is_inference():
                    page = self._journal.page
                    self._latest = weakref.ref(tensor), tensor._version, moment, page, tickets
        except UnmeasurableError as error:
            self.skipped(site, name, str(error))
            return []
        for ticket in tickets:
            self._enter(series, ticket, moment)
        return tickets

    def _reused(self, site: Site, tensor: Tensor, moment: Moment) -> list[int] | None:
        if self._latest is None or self._latest[0]() is not tensor:
            return None
        _, version, then, page, tickets = self._latest
        # Users' code can write through `.data`, which no version counts. Gradients pass untouched.
        is_trusted = site.kind.startswith("grad") or (
            site.kind == "output" and site.layer.module_type.__module__.startswith("torch.nn.")
        )
        is_same = version == tensor._version and then is moment and page is self._journal.page
        return tickets if is_trusted and is_same else None

    def _measure(self, tensor: Tensor, with_sample: bool) -> list[int]:
        if layouts.is_plain(tensor):
            return self._meter.measure(tensor, with_sample)
        plain, zeros = layouts.plain_elements(tensor)
        tickets = [ticket for each in plain for ticket in self._meter.measure(each, with_sample)]
        return [*tickets, self._meter.zeros(zeros, with_sample)] if zeros else tickets

    def _pieces(self, weights: Sequence[Weight], kind: RecordKind, moment: Moment) -> list[_Piece]:
        pieces: list[_Piece] = []
        for layer, name, tensor in weights:
            if isinstance(tensor, nn.parameter.UninitializedTensorMixin):
                continue
            try:
                if _is_flat(tensor):
                    raise UnmeasurableError("parameter flattened by FSDP1 or DeepSpeed")
                if tensor.layout is not torch.strided:
                    self._record(layer.sites[kind], name, tensor, moment)
                    continue
                series = self._series(layer, kind, name, tensor, moment)
                for plain in layouts.plain_elements(tensor)[0]:
                    self._meter.check(plain)
                    pieces.append((series, plain))
            except UnmeasurableError as error:
                self.skipped(layer.sites[kind], name, str(error))
        return pieces

    def _record_many(self, pieces: list[_Piece], moment: Moment) -> list[int]:
        found = self._meter.measure_many([t for _, t in pieces], self._has_histograms(moment))
        for owner, ticket in found:
            self._enter(pieces[owner][0], ticket, moment)
        return [ticket for _, ticket in found]

    def _finish_update(
        self, weights: Sequence[Weight], before: list[Snapshot], moment: Moment, scaling: Scaling
    ) -> None:
        with self._journal.lock:
            pieces = self._pieces(weights, "update", moment)
            after = self._meter.snapshot([tensor for _, tensor in pieces])
            changes: list[_Piece] = [piece for piece in pieces if not piece[1].numel()]
            originals = [tensor for _, tensor in changes]
            for old, new in zip(before, after, strict=True):
                with isolated():
                    # An infinite weight that stays so has not changed.
                    change = (new.values - old.values).where(new.values != old.values, 0)
                    series = [pieces[owner][0] for owner in old.owners]
                    changes += zip(series, change.split_with_sizes(old.sizes), strict=True)
                    originals += old.values.split_with_sizes(old.sizes)
            tickets = self._record_many(changes, moment)
            references = [ticket for _, ticket in self._meter.measure_many(originals, False)]
            self._journal.page.weights += zip(tickets, references, strict=True)
            self._void_if_skipped(tickets, scaling)
            self._journal.seal_if_full()

    def _void_if_skipped(self, tickets: list[int], scaling: Scaling) -> None:
        if tickets and scaling.found_inf is not None:
            flag = self._ticket(scaling.found_inf)
            self._journal.page.unless_set += [(ticket, flag) for ticket in tickets]

    def _loss_scale_ticket(self, loss_scale: Tensor, moment: Moment) -> int | None:
        page = self._journal.page
        known = self._loss_scale
        if known is None or known[0] is not page or known[1] != moment.step:
            tickets = self._note(None, "state", LOSS_SCALE, loss_scale, moment)
            known = self._loss_scale = (page, moment.step, tickets[0]) if tickets else None
        return known and known[2]

    def _note(
        self, layer: Layer | None, kind: Kind, name: str, value: float | Tensor, moment: Moment
    ) -> list[int]:
        try:
            series = self._series(layer, kind, name, value, moment)
            is_tensor = isinstance(value, Tensor)
            tickets = self._measure(value, False) if is_tensor else [self._ticket(value)]  # type: ignore[arg-type]
        except UnmeasurableError as error:
            if kind == "metric":
                self._journal.skip(str(error), "", kind, name)
            return []
        for ticket in tickets:
            self._enter(series, ticket, moment)
        return tickets

    def _ticket(self, scalar: float | Tensor) -> int:
        if isinstance(scalar, Tensor):
            return self._measure(scalar, False)[0]
        return self._meter.number(float(scalar))

    def _enter(self, series: int, ticket: int, moment: Moment) -> None:
        request = NO_REQUEST if moment.request is None else moment.request.number
        self._journal.page.entries += (series, moment.step, moment.time, ticket, request)

    def _series(
        self, layer: Layer | None, kind: Kind, name: str, value: object, moment: Moment
    ) -> int:
        placement: Placement | None = None
        if type(value) is not Tensor and layouts.is_distributed(value):
            placement = self._placements.of_distributed(kind, value)
        key = (layer, kind, name, moment.phase, placement)
        number = self._series_numbers.get(key)
        if number is None:
            layer_name = as_name(layer.name) if layer else ""
            placement = placement or self._placements.of_plain(kind)
            series = Series(moment.phase, layer_name, kind, as_name(name), *placement)
            number = self._journal.add_series(series)
            if number is None:
                raise UnmeasurableError("too many series in one run")
            self._series_numbers[key] = number
        return number

    def _has_histograms(self, moment: Moment) -> bool:
        every = self._histograms_every
        if not every:
            return False
        count = moment.step if moment.request is None else moment.request.number
        return moment.is_validation or count % every == 0


def _is_flat(parameter: Tensor) -> bool:
    marks = vars(parameter)
    return bool(marks) and ("_fsdp_flattened" in marks or "ds_id" in marks)


def _is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
