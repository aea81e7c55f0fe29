"""Follows non-finite values through one forward pass, back to the code that made them.

NaN and positive infinity are harm. Negative infinity may be a mask, so it is only remembered, and
blamed if harm comes of it. So are non-finite inputs, which a model may be made to handle.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwatch._capture.layers import Layer
from layerwatch._capture.walk import Named
from layerwatch._checks.offenders import nonfinite, offenders
from layerwatch._recording.at_once import measure
from layerwatch._text import quoted


@dataclass(eq=False)
class Frame:
    """A call. Hooks on the graph hold it, so it holds nothing of the graph."""

    layer: Layer
    parent: "Frame | None"
    # Copies of its arguments, if they are to be saved.
    replay: dict[str, Any] | None
    # Of the non-finite values that its own code has been handed.
    taint: "Origin | None" = None


class Origin(NamedTuple):
    frame: Frame
    kind: str
    tensor: str
    account: str

    @property
    def is_given(self) -> bool:
        """By the model's caller."""
        return self.kind == "input"


class Harm(NamedTuple):
    origin: Origin
    account: str


class Provenance:
    def __init__(self) -> None:
        self.has_half_precision = False
        # A layer's output is the next one's input, and need not be read twice.
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Origin | None]] = {}

    def enter(self, frame: Frame, inputs: Named) -> Harm | None:
        parent, layer = frame.parent, quoted(frame.layer.name)
        for position, (name, tensor) in enumerate(self._floating(inputs)):
            is_new, origin = self._look_up(tensor)
            if not is_new:
                if origin is not None and (origin.is_given or position == 0):
                    frame.taint = frame.taint or origin
                continue
            is_harmful, said = _is_harmful(tensor), f"the input `{name}` of {layer}"
            if parent is None:
                origin = Origin(frame, "input", name, f"{said} {nonfinite(tensor)}.")
            else:
                origin = parent.taint or _made_by(parent, "forward", name, said, tensor)
                if is_harmful and not origin.is_given:
                    return _harm(origin, parent, said, tensor)
            # Beside the first argument, negative infinities are a mask.
            if is_harmful or position == 0:
                frame.taint = frame.taint or origin
                self._remember(tensor, origin)
            else:
                self._remember(tensor, None)
        return None

    def leave(self, frame: Frame, outputs: Named) -> Harm | None:
        for name, tensor in self._floating(outputs):
            is_new, origin = self._look_up(tensor)
            said = f"the output `{name}` of {quoted(frame.layer.name)}"
            if is_new:
                origin = frame.taint or _made_by(frame, "output", name, "its output", tensor)
                self._remember(tensor, origin)
            if origin is None:
                continue
            # Given values may still be cleaned, until they meet a weight or leave the model.
            is_final = frame.parent is None or not origin.is_given or frame.layer.own_parameters()
            if is_final and _is_harmful(tensor):
                return _harm(origin, frame, said, tensor)
            heir = frame.parent or frame
            heir.taint = origin
        return None

    def _floating(self, tensors: Named) -> Named:
        found = [(n, t) for n, t in tensors if t.is_floating_point() or t.is_complex()]
        self.has_half_precision |= any(t.dtype is torch.float16 for _, t in found)
        return found

    def _look_up(self, tensor: Tensor) -> tuple[bool, Origin | None]:
        """Whether it holds non-finite values that have not been seen, or else their origin."""
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor and known[1] == tensor._version:
            return False, known[2]
        if measure(tensor).is_finite_or_mask:
            self._remember(tensor, None)
            return False, None
        return True, None

    def _remember(self, tensor: Tensor, origin: Origin | None) -> None:
        if not tensor.is_inference():
            self._known[id(tensor)] = weakref.ref(tensor), tensor._version, origin


def _is_harmful(tensor: Tensor) -> bool:
    if tensor.is_complex() or measure(tensor).nans:
        return True
    return offenders(tensor, torch.isposinf, "") is not None


def _made_by(frame: Frame, kind: str, name: str, said: str, tensor: Tensor) -> Origin:
    maker = quoted(frame.layer.name)
    account = f"{maker} made non-finite values from finite ones: {said} {nonfinite(tensor)}."
    for own, parameter in frame.layer.own_parameters():
        if not measure(parameter).is_finite_or_mask:
            account = f"the parameter `{own}` of {maker} {nonfinite(parameter)}."
            return Origin(frame, "param", own, account)
    return Origin(frame, kind, name, account)


def _harm(origin: Origin, frame: Frame, said: str, tensor: Tensor) -> Harm:
    if origin is not frame.taint:
        return Harm(origin, origin.account)
    return Harm(origin, f"{origin.account} After that, {said} {nonfinite(tensor)}.")
