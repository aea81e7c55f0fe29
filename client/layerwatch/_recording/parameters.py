"""Records parameters, their gradients and their updates, many to a launch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from layerwatch._hooks.layers import Weight
from layerwatch._hooks.subscriptions import FinishUpdate, Scaling
from layerwatch._kernels import layouts
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._kernels.reducer import Snapshot
from layerwatch._recording.recorder import Recorder
from layerwatch._steps.moment import Moment
from layerwatch._torch.modules import any_flat, is_flat
from layerwatch_proto.messages import RecordKind

_FLATTENED = (
    "parameter flattened by FSDP1 or DeepSpeed: call `watch` after that, with the optimizer"
)


@dataclass
class _Launch:
    """Plain tensors to measure together, each with its series and the weight that it is of."""

    kind: RecordKind
    tensors: list[Tensor] = field(default_factory=list)
    series: list[int] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)


class ParameterWriter:
    """Measures all of an optimizer's parameters at once. Its methods are `WeightsHandler`s."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._buffers = recorder.buffers
        self._reducer = recorder.buffers.reducer

    def values(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        with self._buffers.lock:
            self._write(self._launch(weights, "param", moment), moment)
            self._buffers.seal_if_full()

    def gradients(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        if moment.is_repeat:
            return
        gradients = [
            Weight(layer, name, gradient, piece)
            for layer, name, parameter, piece in weights
            if parameter.is_leaf
            and (gradient := parameter.grad) is not None
            and not is_flat(parameter)
        ]
        with self._buffers.lock:
            rows = self._write(self._launch(gradients, "param_grad", moment), moment)
            for weight in gradients:
                if weight.parameter.layout is not torch.strided:
                    rows += self._write_sparse(weight, moment)
            if rows and scaling.loss_scale is not None:
                (scale,) = self._recorder.measure(scaling.loss_scale)
                self._buffers.open.scaled += [(row, scale) for row in rows]
            self._void_if_skipped(rows, scaling)
            self._buffers.seal_if_full()

    def update(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> FinishUpdate:
        with self._buffers.lock:
            launch = self._launch(weights, "update", moment)
            before = self._reducer.snapshot(launch.tensors, partial(self._skip, launch))
        return partial(self._finish_update, launch, before, moment)

    def _finish_update(
        self, launch: _Launch, before: list[Snapshot], moment: Moment, scaling: Scaling
    ) -> None:
        with self._buffers.lock:
            # An optimizer may give a DTensor a new local tensor.
            now = [w.piece.view() if w.piece else w.parameter for w in launch.weights]
            if not layouts.are_plain(now):
                now = [layouts.plain_elements(each)[0][0] for each in now]
            after = self._reducer.snapshot(now, lambda position, reason: None)
            if list(map(_form, before)) != list(map(_form, after)):
                self._buffers.skip("parameters that changed their form", "", "update", "")
                return
            buffer, rows = self._buffers.begin(moment), list[int]()
            for old, new in zip(before, after, strict=True):
                changes, weights = self._reducer.measure_change(old, new, buffer.has_histograms)
                buffer.weights += zip(changes, weights, strict=True)
                buffer.add(map(launch.series.__getitem__, old.owners), changes)
                rows += changes
            self._void_if_skipped(rows, scaling)
            self._buffers.seal_if_full()

    def _launch(self, weights: Sequence[Weight], kind: RecordKind, moment: Moment) -> _Launch:
        launch, number = _Launch(kind), self._recorder.registry.number
        tensors = [weight.parameter for weight in weights]
        are_plain = layouts.are_plain(tensors) and not any_flat(tensors)
        for weight in weights:
            layer, name, tensor, piece = weight
            try:
                if (plain := tensor if are_plain else _plain(tensor, kind)) is not None:
                    launch.series.append(
                        number(layer.name, kind, name, moment.phase, piece or tensor)
                    )
                    launch.tensors.append(plain)
                    launch.weights.append(weight)
            except UnmeasurableError as error:
                self._buffers.skip(str(error), layer.name, kind, name)
        return launch

    def _write(self, launch: _Launch, moment: Moment) -> list[int]:
        buffer, skip = self._buffers.begin(moment), partial(self._skip, launch)
        found = self._reducer.measure_many(launch.tensors, buffer.has_histograms, skip)
        rows = [row for _, row in found]
        buffer.add([launch.series[owner] for owner, _ in found], rows)
        return rows

    def _write_sparse(self, weight: Weight, moment: Moment) -> list[int]:
        (layer, name, gradient, _), registry = weight, self._recorder.registry
        try:
            series = registry.number(layer.name, "param_grad", name, moment.phase, gradient)
            rows = self._reducer.measure(gradient, self._buffers.begin(moment).has_histograms)
        except UnmeasurableError as error:
            self._buffers.skip(str(error), layer.name, "param_grad", name)
            return []
        self._buffers.open.add(repeat(series), rows)
        return rows

    def _skip(self, launch: _Launch, position: int, reason: str) -> None:
        layer, name, *_ = launch.weights[position]
        self._buffers.skip(reason, layer.name, launch.kind, name)

    def _void_if_skipped(self, rows: list[int], scaling: Scaling) -> None:
        if rows and scaling.found_inf is not None:
            (flag,) = self._recorder.measure(scaling.found_inf)
            self._buffers.open.unless_set += [(row, flag) for row in rows]


def _plain(tensor: Tensor, kind: RecordKind) -> Tensor | None:
    """None for a lazy parameter, and for a sparse gradient, which is measured by itself."""
    if is_flat(tensor):
        raise UnmeasurableError(_FLATTENED)
    if is_lazy(tensor) or (kind == "param_grad" and tensor.layout is not torch.strided):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise UnmeasurableError("sparse or nested parameter")
    return layouts.plain_elements(tensor)[0][0]


def _form(snapshot: Snapshot) -> object:
    return snapshot.owners, snapshot.sizes, snapshot.device
