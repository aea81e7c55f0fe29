"""Chooses a model's boundaries, and has them measured in every training pass."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._flight.budget import MOST_BOUNDARIES, Budget, by_priority
from layerwatch._flight.micro_batches import MicroBatches
from layerwatch._flight.readings import DeviceLabels, Readings
from layerwatch._flight.wiring import Wiring
from layerwatch._flight.writer import BoundaryWriter, GradientListener, Shared
from layerwatch._hooks.boundaries import BoundaryChoice, Part
from layerwatch._hooks.layers import Layer, LayerTree, Site
from layerwatch._hooks.subscriptions import (
    ActivationHandler,
    Arguments,
    GradientHandler,
    Subscription,
)
from layerwatch._hooks.walk import Named
from layerwatch._recording.recorder import Recorder
from layerwatch._steps.loss_scale import UnknownScaleError
from layerwatch._steps.moment import Moment
from layerwatch._steps.tracker import StepTracker
from layerwatch._torch.autograd import is_in_transform, is_inner_derivative
from layerwatch._torch.compiler import outside_graphs
from layerwatch._torch.modules import is_flat
from layerwatch_proto.messages import EMBEDDING

# The first layer's parameter is chosen again this often, since it may be frozen or replaced.
_PROBE_EVERY = 10
# A larger weight gives way to its bias.
_LARGEST_PROBE = 1 << 16


class FlightRecorder:
    """Follows a model's training passes, and hands each boundary's tensors to its writer.

    No boundary lies before the first layer that learns, so the gradient of one of its parameters
    shows what its backward pass did.
    """

    def __init__(
        self,
        tree: LayerTree,
        choice: BoundaryChoice,
        steps: StepTracker,
        recorder: Recorder,
        notices: Notices,
        stopwatch: Stopwatch,
        on_gradient: GradientListener | None,
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` follows a change of the wiring, or with True, of the boundaries."""
        self.readings = Readings()
        self.batches = MicroBatches(steps, notices)
        self._tree = tree
        self._choice = choice
        self._steps = steps
        self._notices = notices
        self._stopwatch = stopwatch
        self._on_change = on_change
        self._shared = Shared(recorder, self.readings, self.batches, on_gradient)
        self._parts: list[Part] = []
        self._writers: dict[Layer, BoundaryWriter] = {}
        # The boundaries, and the layers around them.
        self._holders: set[Layer] = set()
        self._budget = Budget()
        self._steps_begun = 0
        self._moment: Moment | None = None
        self._probe: RemovableHandle | None = None
        self.follow_model()

    def subscription(self) -> Subscription:
        return Subscription(
            1,
            1,
            self._activations_of,
            self._gradients_of,
            reaches_layers=False,
            is_of_boundaries=True,
            is_silent=True,
            on_training_pass=self._on_training_pass,
        )

    def follow_model(self) -> None:
        """Call when its layers have changed."""
        parts = self._choice.parts(self._tree)
        kept = {part for part, _ in by_priority(parts)[:MOST_BOUNDARIES]}
        self._use([part for part in parts if part in kept])
        self._budget = Budget()

    def close(self) -> None:
        if self._probe is not None:
            self._probe.remove()

    def _use(self, parts: list[Part]) -> None:
        self._parts = parts
        roots = [Part(root, False) for root in self._choice.roots(self._tree)]
        self._writers = {p.layer: BoundaryWriter(*p, self._shared) for p in (*parts, *roots)}
        self._holders, self._shared.wiring = set(), Wiring()
        for layer in self._tree.layers:
            layer.is_boundary, layer.upstream = layer in self._writers, None
            holder = layer if layer.is_boundary else None
            while holder is not None:
                self._holders.add(holder)
                holder = holder.parent

    def _activations_of(self, site: Site) -> ActivationHandler | None:
        if (writer := self._writers.get(site.layer)) is None:
            return None
        if site.kind == "output":
            return writer.outputs
        return writer.inputs if site.layer.is_root else None

    def _gradients_of(self, site: Site) -> GradientHandler | None:
        writer = self._writers.get(site.layer)
        return writer.gradients if writer and site.kind == "grad_output" else None

    def _on_training_pass(
        self, entry: Layer, inputs: Named, call: Arguments, moment: Moment
    ) -> None:
        if moment.is_repeat:
            moment.batch = self.batches.latest
            return
        earlier, buffers = self.batches.latest, self._shared.recorder.buffers
        batch = self.batches.of_pass(entry, inputs, call, moment, entry not in self._holders)
        moment.batch, self._moment = batch, moment
        if batch is not earlier and isinstance(batch.labels, Tensor):
            with buffers.lock:
                pick = buffers.reducer.copy(batch.labels)
                buffers.open.notes[self.readings].append(DeviceLabels(batch, pick))
            batch.labels = None
        if self._steps_begun != self._steps.begun:
            self._begin_step()

    def _begin_step(self) -> None:
        is_first, self._steps_begun = not self._steps_begun, self._steps.begun
        self._steps.loss_scale.look_if_changed()
        # Other boundaries would mean other graphs, and a compiled one reads next to nothing.
        if self._budget.note_step() and not self._shared.is_compiled:
            is_on_device = self._shared.recorder.buffers.reducer.device_bytes > 0
            own = [each for each in self._writers.items() if not each[1].is_models_output]
            ran = {layer: each.bytes_read for layer, each in own if each.bytes_read}
            kept = self._budget.affordable(self._parts, ran, is_on_device)
            if len(kept) < len(self._parts) and not self._choice.is_users:
                self._use([part for part in self._parts if part.layer in kept])
                self._on_change(True)
        if self._shared.wiring.begin_step():
            self._on_change(False)
        if is_first or self._steps_begun % _PROBE_EVERY == 0:
            self._place_probe()

    def _place_probe(self) -> None:
        self.close()
        for layer, _ in self._parts:
            for owner in (layer, *layer.descendants()):
                if own := {n: p for n, p in owner.own_parameters() if p.requires_grad}:
                    # An embedding only adds up the gradients that its output has had.
                    if layer.role != EMBEDDING and (name := _probed(own)):
                        path = f"{owner.name[len(layer.name) :]}.{name}".removeprefix(".")
                        hook = partial(self._on_probe, self._writers[layer], path)
                        self._probe = own[name].register_hook(unserializable_hook(hook))
                    return

    @outside_graphs
    def _on_probe(self, writer: BoundaryWriter, name: str, gradient: Tensor | None) -> None:
        """It comes before clipping, and before the other ranks' gradients are added."""
        started, loss_scale, moment = now(), self._steps.loss_scale, self._moment
        try:
            is_ours = self.batches.has_gone_back and not (
                is_inner_derivative() or is_in_transform()
            )
            if is_ours and gradient is not None and moment and moment.step == self._steps.step:
                scale = loss_scale.current() if loss_scale.is_possible else None
                writer.write("param_grad", name, gradient, moment, scale)
        except UnknownScaleError:
            pass
        except Exception as error:
            self._notices.internal_error(error)
        self._stopwatch.seconds += now() - started


def _probed(parameters: Mapping[str, Tensor]) -> str | None:
    plain = {n: p for n, p in parameters.items() if type(p) is nn.Parameter and not is_flat(p)}
    return next((name for name, each in plain.items() if each.numel() <= _LARGEST_PROBE), None)
