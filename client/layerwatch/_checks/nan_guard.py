"""Stops at the first module, forward or backward, that makes non-finite values."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from layerwatch._base.text import quoted
from layerwatch._checks import replay
from layerwatch._checks.check import Failure, Outcomes
from layerwatch._checks.judges import SCALER_HINT
from layerwatch._checks.offenders import nonfinite
from layerwatch._checks.provenance import Frame, Harm, Origin, Provenance
from layerwatch._checks.tap import Host, Seen, Tap
from layerwatch._checks.target import Target
from layerwatch._hooks.backward import Gradients, nodes_since
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, Weight
from layerwatch._hooks.subscriptions import Scaling
from layerwatch._kernels.at_once import measure
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import LEAF, next_node_number, node_number


class _Exit(NamedTuple):
    """An edge from a node of one call to another call, or out of the model."""

    position: int
    heir: Frame | None
    # The id of the tensor, if it leads to a leaf.
    leaf: int


@dataclass
class _Trail:
    """What the guard has seen of one pass."""

    moment: Moment
    provenance: Provenance = field(default_factory=Provenance)
    # From each of these node numbers on, the code of that call was running.
    starts: list[int] = field(default_factory=list)
    owners: list[Frame | None] = field(default_factory=list)
    # The calls that the backward pass has handed non-finite gradients.
    received: dict[Frame, Harm] = field(default_factory=dict)
    has_tripped: bool = False

    def hand_to(self, frame: Frame | None) -> None:
        self.starts.append(next_node_number())
        self.owners.append(frame)

    def owner(self, node: Any) -> Frame | None:
        number = node_number(node)
        is_ours = self.starts[0] <= number < LEAF
        return self.owners[bisect_right(self.starts, number) - 1] if is_ours else None


class NanGuard(Tap):
    """The check that follows non-finite values back to the call that made them."""

    def __init__(self, folder: Path | None, host: Host, target: Target, outcomes: Outcomes) -> None:
        super().__init__(outcomes.title, host, target)
        self._folder = folder
        self._outcomes = outcomes
        # An overflow in half precision, which a scaler that `watch` was not given may yet skip.
        self._suspected: Harm | None = None

    def follows(self, layer: Layer) -> bool:
        return layer.is_root or self.target.calls(layer)

    def call_began(self, call: Call) -> None:
        if call.moment.is_repeat:
            return
        outer = call.parent
        while outer is not None and self not in outer.notes:
            outer = outer.parent
        whole, parent = (_Trail(call.moment), None) if outer is None else outer.notes[self]
        saved = replay.taken(call.args, call.kwargs, call.inputs) if self._folder else None
        frame = Frame(call.layer, parent, saved)
        call.notes[self] = whole, frame
        whole.hand_to(frame)
        self._inspect(whole, frame, partial(whole.provenance.enter, frame, call.inputs))

    def call_ended(self, call: Call) -> None:
        if self not in call.notes:
            return
        whole, frame = call.notes[self]
        whole.hand_to(frame.parent)
        self._inspect(whole, frame, partial(whole.provenance.leave, frame, call.outputs))
        if frame.parent is None and not whole.has_tripped:
            self._outcomes.passed(call.moment)
            if not self.host.loss_scale.overflows_by_design():
                self._watch_backward(whole, frame, call)

    def on_parameter_gradients(
        self, weights: Sequence[Weight], moment: Moment, scaling: Scaling
    ) -> None:
        """The last defence. Layers come last first, as in the backward pass."""
        try:
            if not self.host.loss_scale.overflows_by_design():
                super().on_parameter_gradients(weights[::-1], moment, scaling)
        finally:
            self._suspected = None

    def tensor(self, seen: Seen) -> None:
        if _is_finite(seen.raw):
            return
        harm, layer = self._suspected, seen.site.layer.name
        if harm is not None:
            self._trip(seen.moment, Harm(harm.origin, harm.account + SCALER_HINT))
            return
        account = (
            f"the gradient of `{seen.name}` in {quoted(layer)} {nonfinite(seen.raw)}. No layer was "
            "seen to make them: look at other terms of the loss, at clipping, and at compiled code."
        )
        failure = Failure(account, None, "param_grad", f"{layer}.{seen.name}".removeprefix("."))
        self._outcomes.failed(seen.moment, lambda: failure)

    def _inspect(self, whole: _Trail, frame: Frame, look: "partial[Harm | None]") -> None:
        try:
            harm = None if whole.has_tripped else look()
        except UnmeasurableError as error:
            self.cannot_see(frame.layer, error)
            return
        if harm is not None:
            whole.has_tripped = True
            self._trip(whole.moment, harm)

    def _watch_backward(self, whole: _Trail, root: Frame, call: Call) -> None:
        """Only gradients that leave a call's own code are read."""
        for name, tensor in call.outputs:
            if (node := tensor.grad_fn) is not None:
                facts = (whole, root, whole.owner(node), name, tensor.output_nr)
                node.register_prehook(partial(self.guarded, self._on_arrival, *facts))
        for node in nodes_since(whole.starts[0], call.outputs):
            owner = whole.owner(node)
            exits = [
                _Exit(index, heir, id(getattr(following, "variable", None)))
                for index, (following, _) in enumerate(node.next_functions)
                if following is not None and (heir := whole.owner(following)) is not owner
            ]
            if exits and owner is not None:
                node.register_hook(partial(self.guarded, self._on_exit, whole, owner, exits))

    def _on_arrival(
        self,
        whole: _Trail,
        root: Frame,
        heir: Frame | None,
        name: str,
        index: int,
        gradients: Gradients,
    ) -> None:
        if whole.has_tripped or (gradient := gradients[index]) is None or _is_finite(gradient):
            return
        said = f"the gradient of the output `{name}` of {quoted(root.layer.name)}"
        said += f" {nonfinite(gradient)}."
        account = f"the loss, or the code between it and the model, is at fault: {said}"
        self._hand_on(whole, heir, _blame(Origin(root, "grad_output", name, account), said))

    def _on_exit(
        self, whole: _Trail, frame: Frame, exits: list[_Exit], gradients: Gradients, _: Gradients
    ) -> None:
        for index, heir, leaf in exits:
            if whole.has_tripped or (gradient := gradients[index]) is None or _is_finite(gradient):
                continue
            harm = whole.received.get(frame) or _made_in_backward(frame, leaf, gradient)
            self._hand_on(whole, heir, harm)

    def _hand_on(self, whole: _Trail, heir: Frame | None, harm: Harm) -> None:
        """An earlier layer may still clean it, as a ReLU does before a square root."""
        if heir is not None:
            whole.received.setdefault(heir, harm)
            return
        whole.has_tripped = True
        # A scaler that `watch` was not given shows itself only now.
        if self.host.loss_scale.overflows_by_design():
            return
        if whole.provenance.has_half_precision and not self.host.loss_scale.is_scaled:
            self._suspected = harm
        else:
            self._trip(whole.moment, harm)

    def _trip(self, moment: Moment, harm: Harm) -> None:
        def describe() -> Failure:
            (frame, kind, tensor, *_), account, path = harm.origin, harm.account, None
            if self._folder is not None and frame.replay is not None:
                try:
                    path = replay.save(frame.replay, frame.layer, moment.step, self._folder)
                    account += f" The call is saved in {path}."
                except Exception as error:
                    account += f" The call could not be saved: {error}"
            layer = None if kind == "grad_output" else frame.layer.name
            return Failure(account, layer, kind, tensor or None, path)

        self._outcomes.failed(moment, describe)


def _made_in_backward(frame: Frame, leaf: int, gradient: Tensor) -> Harm:
    own = [name for name, parameter in frame.layer.all_parameters() if id(parameter) == leaf]
    subject = f"the gradient of its `{own[0]}`" if own else "the gradient that it passes on"
    said = (
        f"the backward pass of {quoted(frame.layer.name)} made non-finite values from finite "
        f"ones: {subject} {nonfinite(gradient)}."
    )
    kind, name = ("param_grad", own[0]) if own else ("grad_input", "")
    return _blame(Origin(frame, kind, name, said), said)


def _blame(origin: Origin, said: str) -> Harm:
    """Unless the forward pass had already brought infinities there."""
    taint = origin.frame.taint
    if taint is None:
        return Harm(origin, origin.account)
    return Harm(taint, f"{taint.account} After that, {said}")


def _is_finite(gradient: Tensor) -> bool:
    try:
        found = measure(gradient)
    except UnmeasurableError:
        return True
    return found.is_finite
