"""Follows non-finite values through one forward pass, back to the code that made them.

NaN and overflow are harm. Other infinities may be a mask, so they are only remembered, and blamed
if harm comes of them. So are non-finite inputs, which a model may be made to handle.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layerwatch._base.text import quoted
from layerwatch._checks.infinities import is_broken, is_finite_or_negative_mask
from layerwatch._checks.offenders import nonfinite
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named
from layerwatch._kernels.at_once import measure
from layerwatch._torch.tensors import version


@dataclass(eq=False)
class Frame:
    """One call of a layer. Hooks on the graph hold it, so it holds nothing of the graph."""

    layer: Layer
    parent: "Frame | None"
    # Copies of its arguments, if they are to be saved.
    replay: dict[str, Any] | None
    # Of the non-finite values that its own code has lately been handed.
    taint: "Origin | None" = None
    # Of those in an argument, which may wait while the code works on another.
    lasting_taint: "Origin | None" = None


class Origin(NamedTuple):
    """The call and the tensor in which non-finite values first appeared."""

    frame: Frame
    kind: str
    tensor: str
    account: str
    has_nans: bool = False

    @property
    def is_given(self) -> bool:
        """By the model's caller."""
        return self.kind == "input"


class Harm(NamedTuple):
    """Non-finite values that are no mask, with where they came from."""

    origin: Origin
    account: str


class Provenance:
    """The origin of each non-finite tensor of one forward pass."""

    def __init__(self) -> None:
        self.has_half_precision = False
        # A layer's output is the next one's input, and need not be read twice.
        self._known: dict[int, tuple[weakref.ref[Tensor], object, Origin | None]] = {}

    def enter(self, frame: Frame, inputs: Named) -> Harm | None:
        parent, floating = frame.parent, self._floating(inputs)
        for position, (name, tensor) in enumerate(floating):
            is_new, origin = self._look_up(tensor)
            if is_new:
                said = f"the input `{name}` of {quoted(frame.layer.name)}"
                if parent is None:
                    has_nans = bool(measure(tensor).nans)
                    origin = Origin(frame, "input", name, f"{said} {_held(tensor)}.", has_nans)
                else:
                    origin = parent.taint or _made_by(parent, "forward", name, said, tensor)
                    if not origin.is_given and _is_harm(tensor, parent):
                        return _harm(origin, parent, said, tensor)
                self._remember(tensor, origin)
            # Beside the first argument, infinities are a mask.
            if origin is not None and (position == 0 or origin.has_nans):
                frame.taint = frame.taint or origin
                if origin.has_nans and len(floating) > 1:
                    frame.lasting_taint = origin
        return None

    def leave(self, frame: Frame, outputs: Named) -> Harm | None:
        handed_on = None
        for name, tensor in self._floating(outputs):
            is_new, origin = self._look_up(tensor)
            if is_new:
                origin = frame.taint or _made_by(frame, "output", name, "its output", tensor)
                self._remember(tensor, origin)
            if origin is None:
                continue
            if frame.parent is None:
                is_harm = is_broken(tensor)
            else:
                # Given values may still be cleaned, until they meet a weight.
                is_final = not origin.is_given or bool(frame.layer.own_parameters())
                is_harm = is_new and is_final and _is_harm(tensor, frame)
            if is_harm:
                said = f"the output `{name}` of {quoted(frame.layer.name)}"
                return _harm(origin, frame, said, tensor)
            handed_on = handed_on or origin
        if frame.parent is None:
            frame.taint = handed_on
        else:
            frame.parent.taint = handed_on or frame.parent.lasting_taint
        return None

    def _floating(self, tensors: Named) -> Named:
        found = [(n, t) for n, t in tensors if t.is_floating_point() or t.is_complex()]
        self.has_half_precision |= any(t.dtype is torch.float16 for _, t in found)
        return found

    def _look_up(self, tensor: Tensor) -> tuple[bool, Origin | None]:
        """Whether it holds non-finite values that have not been seen, or else their origin."""
        known = self._known.get(id(tensor))
        if known is not None and known[0]() is tensor and known[1] == version(tensor):
            return False, known[2]
        found = measure(tensor)
        if found.is_finite:
            self._remember(tensor, None)
        return not found.is_finite, None

    def _remember(self, tensor: Tensor, origin: Origin | None) -> None:
        # `swap_tensors` refuses a parameter that has a weak reference.
        if not (tensor.is_inference() or isinstance(tensor, torch.nn.Parameter)):
            self._known[id(tensor)] = weakref.ref(tensor), version(tensor), origin


def _is_harm(tensor: Tensor, maker: Frame) -> bool:
    """Only the graph can show an overflow, and only where no infinity came in."""
    if maker.taint is None and tensor.grad_fn is not None:
        return is_broken(tensor)
    return bool(measure(tensor).nans)


def _held(tensor: Tensor) -> str | None:
    """Masks come with every pass, so their elements are not looked for."""
    found = measure(tensor)
    if found.nans:
        return nonfinite(tensor)
    return f"has {found.infs:,.0f} of {found.numel:,.0f} values infinite"


def _made_by(frame: Frame, kind: str, name: str, said: str, tensor: Tensor) -> Origin:
    maker = quoted(frame.layer.name)
    for own, parameter in frame.layer.own_parameters():
        if not is_finite_or_negative_mask(parameter):
            account = f"the parameter `{own}` of {maker} {nonfinite(parameter)}."
            return Origin(frame, "param", own, account)
    account = f"{maker} made non-finite values from finite ones: {said} {_held(tensor)}."
    return Origin(frame, kind, name, account)


def _harm(origin: Origin, frame: Frame, said: str, tensor: Tensor) -> Harm:
    if origin is not frame.taint:
        return Harm(origin, origin.account)
    return Harm(origin, f"{origin.account} After that, {said} {nonfinite(tensor)}.")
