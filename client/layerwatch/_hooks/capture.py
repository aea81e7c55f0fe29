"""One model's hooks, and the passes that go through them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from layerwatch._base.notices import Notices
from layerwatch._hooks.calls import Call
from layerwatch._hooks.gradients import GradientHooks
from layerwatch._hooks.layer_hooks import LayerHooks
from layerwatch._hooks.layers import Layer, Site
from layerwatch._hooks.module_hooks import ModuleHooks, new_key
from layerwatch._hooks.observer import Moment, Plan
from layerwatch._hooks.parking import Hook, Parking
from layerwatch._hooks.timeline import Timeline
from layerwatch._hooks.walk import MOST_TENSORS
from layerwatch_proto.messages import RecordKind

_CALL_KINDS: tuple[RecordKind, ...] = ("input", "output", "grad_input", "grad_output")
_UNOBSERVED = Moment(0, "train", 0.0, Plan(()))
# Keys only grow. Captures whose keys are below this see nothing.
_first_heard_key = ContextVar("layerwatch_first_heard_key", default=0)


@contextmanager
def earlier_captures_muted() -> Iterator[None]:
    token = _first_heard_key.set(new_key())
    try:
        yield
    finally:
        _first_heard_key.reset(token)


class _Thread(threading.local):
    """The pass that this thread is in, and the layer by which it came in."""

    moment: Moment | None = None
    entry: Layer | None = None
    # The innermost call that an observer follows.
    call: Call | None = None
    # In an unsampled pass of the whole model, the layers' hooks read this and return.
    is_quiet = False


class Capture:
    def __init__(self, layers: list[Layer], timeline: Timeline, notices: Notices) -> None:
        self.timeline = timeline
        self.schedule = timeline.schedule
        self.thread = _Thread()
        self.gradient_hooks = GradientHooks(self.deliver_gradient, self.skip, timeline.stopwatch)
        self.last_training_moment: Moment | None = None
        self.has_trained_through_root = False
        self._root = layers[0]
        self._notices = notices
        # Ctrl-C leaves a pass without running its last hook.
        timeline.on_step_end = self._leave
        self._is_active = True
        # Whether a gradient needs nothing but its observers: no loss scale, and no note.
        self.takes_plain_gradients = False
        self._hooks: dict[Layer, ModuleHooks] = {}
        self._inner_hooks: dict[Layer, list[Hook]] = {}
        self._key = new_key()
        self.parking = Parking(self._key)
        for layer in layers:
            self._hook(layer)

    def begin_pass(self, layer: Layer, gradients_enabled: bool | None) -> Moment:
        if not self._is_active or self._key < _first_heard_key.get() or _is_only_tracing():
            moment = _UNOBSERVED
        elif torch._C._current_graph_task_id() != -1:
            moment = self.timeline.recomputation(layer)
        else:
            if gradients_enabled is None:
                gradients_enabled = _are_gradients_enabled()
            moment = self.timeline.begin_pass(layer, gradients_enabled)
            if gradients_enabled:
                self.has_trained_through_root |= layer.is_root
                self._begin_training_pass(moment)
            is_idle = layer.is_root and not moment.plan.is_sampled
            self.parking.begin_pass(self._hooks_inside(layer) if is_idle else ())
        self.thread.moment, self.thread.entry, self.thread.call = moment, layer, None
        self.thread.is_quiet = layer.is_root and not moment.plan.is_sampled
        return moment

    def end_pass(self, layer: Layer, output: object, traced: bool) -> None:
        moment = self.thread.moment
        self._leave()
        is_recomputation = torch._C._current_graph_task_id() != -1
        if moment is not None and moment is not _UNOBSERVED and not is_recomputation:
            self.timeline.end_pass(layer, moment, output, traced)

    def announce_inputs(self, inputs: dict[str, object]) -> None:
        """Begin a training pass with these as the model's inputs, though nothing calls it."""
        root = self._root
        try:
            moment = self.begin_pass(root, True)
            for observer in moment.plan[root.sites["input"]]:
                tensors = root.inputs((), inputs)[:MOST_TENSORS]
                observer.activations(root.sites["input"], tensors, moment, None)
        except Exception as error:
            self.fail(root.sites["input"], error)
        finally:
            self._leave()

    def note_first_run(self, layer: Layer) -> None:
        layer.has_run = True
        if layer.is_atomic is None:
            leaves = [
                each for each in layer.descendants() if each.is_callable and not each.children
            ]
            layer.is_atomic = all(leaf in self._hooks and not leaf.has_run for leaf in leaves)
            self.schedule.refresh()

    def deliver_gradient(self, site: Site, name: str, gradient: Tensor, moment: Moment) -> None:
        if not self._is_active:
            return
        try:
            if torch._C._are_functorch_transforms_active():
                self.skip(site, name, "inside a torch.func transform")
                return
            for observer in moment.plan[site]:
                observer.gradient(site, name, gradient, moment, self.timeline.loss_scale.value)
            self.timeline.note_backward(moment)
        except Exception as error:
            self.fail(site, error)

    def skip(self, site: Site, name: str, reason: str) -> None:
        for observer in self.schedule.observers:
            observer.skipped(site, name, reason)

    def fail(self, site: Site, error: Exception) -> None:
        self._notices.internal_error(error)
        self.skip(site, "", "internal error")

    def unhook(self) -> None:
        self._is_active = self.takes_plain_gradients = False
        self.parking.stop()
        self.parking.end_pass()
        for hooks in self._hooks.values():
            hooks.remove()
        self.gradient_hooks.release_leaves()
        self.timeline.unhook()

    def _hook(self, layer: Layer) -> None:
        module = layer.module()
        wanted = any(self.schedule.ever_wants(layer.sites[kind]) for kind in _CALL_KINDS)
        if module is None or not (wanted or layer.is_root or self.schedule.ever_follows(layer)):
            return
        if layer.parent is not None and layer.parent.is_scripted:
            self.skip(layer.sites["output"], "", "inside a TorchScript module")
            return
        hooks = LayerHooks(layer, self)
        self._hooks[layer] = ModuleHooks(module, self._key, hooks.before, hooks.after)

    def _leave(self) -> None:
        thread = self.thread
        thread.moment, thread.entry, thread.call, thread.is_quiet = None, None, None, False
        if self.parking.is_in_use:
            self.parking.end_pass()

    def _hooks_inside(self, root: Layer) -> list[Hook]:
        if root not in self._inner_hooks:
            inner = [self._hooks[layer] for layer in root.descendants() if layer in self._hooks]
            self._inner_hooks[root] = [hook for each in inner for hook in (each.before, each.after)]
        return self._inner_hooks[root]

    def _begin_training_pass(self, moment: Moment) -> None:
        previous, self.last_training_moment = self.last_training_moment, moment
        if previous is None or previous.step != moment.step:
            self.gradient_hooks.release_leaves()
            if moment.plan.is_sampled:
                timeline = self.timeline
                self.takes_plain_gradients = not (
                    timeline.notes_backward or timeline.loss_scale.scaler
                )
                for hooks in self._hooks.values():
                    hooks.move_last()


def _is_only_tracing() -> bool:
    """TorchScript, fake tensors and `make_fx` run a model to learn about it, not for results."""
    if torch._C._get_tracing_state():
        return True
    keys = torch._C._TorchDispatchModeKey
    return bool(torch._C._len_torch_dispatch_stack()) and any(
        torch._C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY)
    )


def _are_gradients_enabled() -> bool:
    """Also true in a reentrant checkpoint, whose autograd function turns both modes off."""
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
