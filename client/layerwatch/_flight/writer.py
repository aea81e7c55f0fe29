"""Measures one boundary's tensors row by row, on the training thread."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from layerwatch._flight.fault_source import fault_source
from layerwatch._flight.micro_batches import MicroBatches, row_axis, takes_sequence_first
from layerwatch._flight.odd_rows import Place
from layerwatch._flight.readings import UNSCALED, Readings
from layerwatch._flight.wiring import Wiring
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.subscriptions import Arguments
from layerwatch._hooks.walk import BOUNDARY_DTYPES, Named, boundary_tensors
from layerwatch._kernels import layouts
from layerwatch._kernels.base import Values
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.recorder import Recorder
from layerwatch._steps.loss_scale import Scale
from layerwatch._steps.moment import MicroBatch, Moment
from layerwatch._torch.tensors import version
from layerwatch_proto import boundaries
from layerwatch_proto.boundaries import Side

# Told the sizes of each gradient's rows, which may be on a device and carry a loss scale.
GradientListener = Callable[[Side, MicroBatch, Values, Scale | None], None]


@dataclass
class Shared:
    """What the writers of one model have in common."""

    recorder: Recorder
    readings: Readings
    batches: MicroBatches
    on_gradient: GradientListener | None
    wiring: Wiring = field(default_factory=Wiring)
    # The latest output of a boundary, its version and its writer. The model often returns it.
    latest: tuple[weakref.ref[Tensor], object, "BoundaryWriter"] | None = None
    # The latest step whose first non-finite output has been looked into.
    explained_step: int | None = None
    is_compiled: bool = False


class BoundaryWriter:
    """Reads the outputs of one boundary and their gradients, and for the model its inputs too."""

    def __init__(self, layer: Layer, is_block: bool, shared: Shared) -> None:
        self.bytes_read = 0
        # If so, it would be read in any case.
        self.is_models_output = False
        self._layer = layer
        self._shared = shared
        self._buffers = shared.recorder.buffers
        self._reducer = shared.recorder.buffers.reducer
        # Each stage of a pipeline has an input of its own.
        self._stage = "" if layer.stage.is_first else f"stage{layer.stage.number}."
        self._may_be_flat = is_block or layer.is_root
        self._is_sequence_first = takes_sequence_first(layer)
        self._places: dict[tuple[Side, str, str], Place] = {}
        # The outputs whose gradients are wanted.
        self._followed: set[str] = set()
        self._broken_at: int | None = None

    def inputs(self, tensors: Named, moment: Moment, call: Arguments) -> None:
        for name, tensor in boundary_tensors(tensors, is_root=True):
            self.write("input", self._stage + name, tensor, moment, None)

    def outputs(self, tensors: Named, moment: Moment, call: Arguments) -> None:
        shared, is_root = self._shared, self._layer.is_root
        if moment.batch is None or (is_root and not self._layer.stage.is_last):
            return
        shared.is_compiled |= call is None
        for name, tensor in tensors if len(tensors) == 1 else boundary_tensors(tensors, is_root):
            latest = shared.latest if is_root else None
            if latest and latest[0]() is tensor and latest[1] == version(tensor):
                self._followed.discard(name)
                latest[2].is_models_output = True
                continue
            if self._is_sequence_first and tensor.ndim > 2:
                shared.batches.note_sequence_first(tensor)
            if not self.write("output", name, tensor, moment, None):
                continue
            if tensor.ndim:
                self._followed.add(name)
                if shared.wiring.is_on:
                    shared.wiring.note_output(self._layer, tensor)
            if not is_root:
                # `swap_tensors` refuses a parameter that has a weak reference.
                is_plain = type(tensor) is Tensor
                shared.latest = (weakref.ref(tensor), version(tensor), self) if is_plain else None
                if self._reducer.found_nonfinite:
                    self._explain(tensor, moment, call)

    def gradients(self, tensors: Named, moment: Moment, scale: Scale | None) -> None:
        self._shared.batches.has_gone_back = True
        for name, tensor in tensors:
            if name in self._followed:
                self.write("grad_output", name, tensor, moment, scale)

    def write(
        self, side: Side, name: str, tensor: Tensor, moment: Moment, scale: Scale | None
    ) -> bool:
        """False if it cannot be measured, which the sampled steps list as skipped."""
        batch, shared, buffers = moment.batch, self._shared, self._buffers
        if batch is None or tensor.dtype not in BOUNDARY_DTYPES:
            return False
        try:
            if not layouts.is_plain(tensor):
                tensor = _dense_elements(tensor)
            if not (size := tensor.nbytes):
                return False
            is_second = self._is_sequence_first or shared.batches.is_sequence_first
            shape = () if side == "param_grad" else tensor.shape
            axis = row_axis(shape, batch.rows, is_second, self._may_be_flat)
            with buffers.lock:
                place = self._places.get((side, name, moment.phase))
                place = place or self._new_place(side, name, moment)
                rows = 1 if axis is None else batch.rows
                pick, sizes = self._reducer.row_sizes(tensor, axis or 0, rows)
                scale_id = UNSCALED if scale is None else shared.recorder.scale_row(scale)
                # The sender fills it in.
                part = self._reducer.zeros(0)
                buffer = buffers.open if moment is buffers.open.moment else buffers.begin(moment)
                buffer.entries += (place.series, part)
                own = None if axis is None else batch
                buffer.notes[shared.readings].append((place, own, part, pick, scale_id))
        except UnmeasurableError:
            return False
        self.bytes_read += size
        if shared.on_gradient is not None and side in boundaries.BACKWARD:
            shared.on_gradient(side, batch, sizes, scale)
        return True

    def _new_place(self, side: Side, name: str, moment: Moment) -> Place:
        facts = (self._layer.name, "state", boundaries.series_name(side, name), moment.phase)
        place = Place(self._shared.recorder.registry.number(*facts, 0.0), side)  # type: ignore[arg-type]
        self._places[side, name, moment.phase] = place
        return place

    def _explain(self, output: Tensor, moment: Moment, call: Arguments) -> None:
        """Only where they are new: it reads all of the parameters, and a mask comes every step."""
        shared, is_new = self._shared, self._broken_at not in (moment.index, moment.index - 1)
        self._broken_at = moment.index
        if is_new and shared.explained_step != moment.step:
            shared.explained_step = moment.step
            if (source := fault_source(self._layer, call, output)) is not None:
                shared.recorder.fact(boundaries.FAULT_SOURCE, source, moment, self._layer)


def _dense_elements(tensor: Tensor) -> Tensor:
    """Those that this rank holds."""
    pieces, zeros = layouts.plain_elements(tensor)
    if zeros or len(pieces) != 1:
        raise UnmeasurableError("sparse or nested tensor")
    return pieces[0]
