"""Records parameters, their gradients and their updates, many to a launch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._hooks.layers import Weight, any_flat, is_flat
from layerwatch._hooks.observer import Moment, Scaling
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording import layouts
from layerwatch._recording.ledger import Ledger
from layerwatch._recording.meter import Snapshot
from layerwatch_proto.messages import RecordKind


@dataclass
class _Group:
    """Plain tensors, each with its series and the weight whose elements it holds."""

    kind: RecordKind
    tensors: list[Tensor] = field(default_factory=list)
    series: list[int] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    # Whether the tensors are the weights themselves.
    is_plain: bool = False


class ParameterRecorder:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._journal = ledger.journal
        self._meter = ledger.journal.meter

    def values(self, weights: Sequence[Weight], moment: Moment) -> None:
        with self._journal.lock:
            self._record(self._group(weights, "param", moment), moment)
            self._journal.seal_if_full()

    def gradients(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        gradients = [
            Weight(layer, name, gradient)
            for layer, name, parameter in weights
            if parameter.is_leaf
            and (gradient := parameter.grad) is not None
            and not is_flat(parameter)
        ]
        with self._journal.lock:
            group = self._group(gradients, "param_grad", moment)
            tickets = self._record(group, moment)
            for layer, name, sparse in () if group.is_plain else gradients:
                if sparse.layout is not torch.strided:
                    tickets += self._ledger.record(layer, "param_grad", name, sparse, moment)
            if tickets and scaling.loss_scale is not None:
                (scale,) = self._ledger.measure(scaling.loss_scale)
                self._journal.page.scaled += [(ticket, scale) for ticket in tickets]
            self._void_if_skipped(tickets, scaling)
            self._journal.seal_if_full()

    def update(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> Callable[[], None]:
        with self._journal.lock:
            group = self._group(weights, "update", moment)
            before = self._meter.snapshot(group.tensors, partial(self._skip, group))
        return partial(self._finish_update, group, before, moment, scaling)

    def _finish_update(
        self, group: _Group, before: list[Snapshot], moment: Moment, scaling: Scaling
    ) -> None:
        with self._journal.lock:
            # An optimizer may give a DTensor a new local tensor, or a parameter new storage.
            now = group.tensors
            if not group.is_plain:
                now = [layouts.plain_elements(weight.parameter)[0][0] for weight in group.weights]
            after = self._meter.snapshot(now, lambda position, reason: None)
            with_sample = self._ledger.has_histograms(moment)
            tickets: list[int] = []
            for old, new in zip(before, after, strict=True):
                changes, weights = self._meter.measure_change(old, new, with_sample)
                self._journal.page.weights += zip(changes, weights, strict=True)
                self._ledger.enter_many([group.series[n] for n in old.owners], changes, moment)
                tickets += changes
            self._void_if_skipped(tickets, scaling)
            self._journal.seal_if_full()

    def _group(self, weights: Sequence[Weight], kind: RecordKind, moment: Moment) -> _Group:
        tensors = [weight.parameter for weight in weights]
        if layouts.are_plain(tensors) and not any_flat(tensors):
            series = self._ledger.all_known(weights, kind, moment)
            if series is not None:
                return _Group(kind, tensors, series, list(weights), is_plain=True)
        group = _Group(kind)
        for weight in weights:
            layer, name, tensor = weight
            try:
                if is_flat(tensor):
                    raise UnmeasurableError("parameter flattened by FSDP1 or DeepSpeed")
                if not layouts.is_plain(tensor):
                    if is_lazy(tensor) or (kind == "param_grad" and tensor.layout != torch.strided):
                        continue
                    if tensor.layout is not torch.strided or tensor.is_nested:
                        raise UnmeasurableError("sparse or nested parameter")
                    (tensor,), _ = layouts.plain_elements(tensor)
                group.series.append(
                    self._ledger.series(layer, kind, name, weight.parameter, moment)
                )
            except UnmeasurableError as error:
                self._journal.skip(str(error), layer.name, kind, name)
                continue
            group.tensors.append(tensor)
            group.weights.append(weight)
        return group

    def _record(self, group: _Group, moment: Moment) -> list[int]:
        with_sample = self._ledger.has_histograms(moment)
        found = self._meter.measure_many(group.tensors, with_sample, partial(self._skip, group))
        tickets = [ticket for _, ticket in found]
        self._ledger.enter_many([group.series[owner] for owner, _ in found], tickets, moment)
        return tickets

    def _skip(self, group: _Group, position: int, reason: str) -> None:
        layer, name, _ = group.weights[position]
        self._journal.skip(reason, layer.name, group.kind, name)

    def _void_if_skipped(self, tickets: list[int], scaling: Scaling) -> None:
        if tickets and scaling.found_inf is not None:
            (flag,) = self._ledger.measure(scaling.found_inf)
            self._journal.page.unless_set += [(ticket, flag) for ticket in tickets]
