"""The checks that judge one tensor, or one call, by itself."""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layerwatch._base.text import quoted
from layerwatch._checks.check import Failure, Outcomes
from layerwatch._checks.infinities import is_finite_or_negative_mask
from layerwatch._checks.offenders import nonfinite, offenders
from layerwatch._checks.tap import Host, Seen, Tap
from layerwatch._checks.target import Target
from layerwatch._hooks.backward import Gradients
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._kernels.at_once import measure
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._steps.moment import Moment
from layerwatch._torch.modes import unobtrusive

# What is wrong, as the end of a sentence about the tensor, or None.
Judge = Callable[[Seen], str | None]
Dimension = int | EllipsisType | None

SCALER_HINT = " If a GradScaler scales the loss, pass it to `watch` as `scaler=`."


class JudgeTap(Tap):
    """A check that asks one function about each tensor."""

    def __init__(self, judge: Judge, host: Host, target: Target, outcomes: Outcomes) -> None:
        super().__init__(outcomes.title, host, target)
        self._judge = judge
        self._outcomes = outcomes

    def tensor(self, seen: Seen) -> None:
        (layer, kind), fault = (seen.site.layer, seen.site.kind), self._judge(seen)
        if fault is None or self._is_routine_overflow(seen.raw, kind):
            self._outcomes.passed(seen.moment)
        else:
            account = f"the {kind} `{seen.name}` of {quoted(layer.name)} {fault}."
            is_unscaled_half = seen.raw.dtype is torch.float16 and seen.loss_scale is None
            account += SCALER_HINT * ("grad" in kind and is_unscaled_half)
            self._outcomes.failed(
                seen.moment, lambda: Failure(account, layer.name, kind, seen.name)
            )

    def _is_routine_overflow(self, gradient: Tensor, kind: str) -> bool:
        if "grad" not in kind or not self.host.loss_scale.overflows_by_design():
            return False
        found = measure(gradient)
        return not found.is_finite


class FunctionTap(JudgeTap):
    """A check that asks the user's own function, about tensors or about whole calls."""

    def __init__(
        self, function: Callable[..., Any], host: Host, target: Target, outcomes: Outcomes
    ) -> None:
        super().__init__(lambda seen: _verdict(function, seen.value()), host, target, outcomes)
        self._function = function

    def forward(self, call: Call) -> None:
        inputs = (*call.args, *call.kwargs.values())
        self._judge_call(call.layer, "forward", call.moment, inputs, call.output)

    def backward(self, layer: Layer, inputs: Gradients, outputs: Gradients, moment: Moment) -> None:
        self._judge_call(layer, "backward", moment, inputs, outputs)

    def _judge_call(self, layer: Layer, kind: str, moment: Moment, *sides: Any) -> None:
        fault = _verdict(self._function, layer.module(), *sides)
        gradients = [g for side in sides for g in side if g is not None] * (kind == "backward")
        if fault is None or any(self._is_routine_overflow(each, "grad") for each in gradients):
            self._outcomes.passed(moment)
        else:
            account = f"the {kind} pass of {quoted(layer.name)} {fault}."
            self._outcomes.failed(moment, lambda: Failure(account, layer.name, kind))


def finite(seen: Seen) -> str | None:
    found = measure(seen.raw)
    if found.is_finite or ("grad" not in seen.site.kind and is_finite_or_negative_mask(seen.raw)):
        return None
    return nonfinite(seen.raw)


def outside(tensor: Tensor, low: float | None, high: float | None) -> str | None:
    """NaN is in no range. Bounds are rounded to the tensor's dtype, as torch rounds them."""
    if tensor.is_complex():
        raise UnmeasurableError("complex numbers have no order")
    least, most = -math.inf if low is None else low, math.inf if high is None else high
    found = measure(tensor)
    if found.is_finite and least <= found.min and found.max <= most:
        return None
    what = f"outside [{least:.8g}, {most:.8g}]"
    return offenders(tensor, lambda values: ~((values >= least) & (values <= most)), what)


def misshapen(tensor: Tensor, expected: Sequence[Dimension]) -> str | None:
    if tensor.is_nested:
        raise UnmeasurableError("a nested tensor has no one shape")
    sizes, wanted = list(tensor.shape), list(expected)
    if ... in wanted:
        at = wanted.index(...)
        wanted[at : at + 1] = [None] * (len(sizes) - len(wanted) + 1)
    if len(wanted) == len(sizes) and all(
        w in (None, s) for w, s in zip(wanted, sizes, strict=True)
    ):
        return None
    shown = ", ".join("..." if e is ... else "*" if e is None else str(e) for e in expected)
    return f"has the shape {sizes}, not [{shown}]"


def of_other_dtype(tensor: Tensor, allowed: Sequence[torch.dtype]) -> str | None:
    if tensor.dtype in allowed:
        return None
    return f"has the dtype {tensor.dtype}, not {' or '.join(map(str, allowed))}"


def from_eval_mode(seen: Seen) -> str | None:
    layer = seen.site.layer
    module = layer.module()
    # The model's mode is known from the forward pass, and a layer's only as it is now.
    is_training = seen.moment.phase == "train" if layer.is_root or not module else module.training
    return None if is_training else "was computed in eval mode: call `train()` before training"


def _verdict(function: Callable[..., Any], *arguments: Any) -> str | None:
    try:
        with unobtrusive():
            result = function(*arguments)
            if result is None or isinstance(result, str):
                return f"is refused: {result.rstrip('.')}" if result else None
            if isinstance(result, np.ndarray):
                result = torch.from_numpy(result)
            # NaN is true, and is no verdict.
            is_true = (result != 0) & (result == result)
            if is_true.all() if isinstance(is_true, Tensor) else is_true:
                return None
    except Exception as error:
        return f"is refused: {type(error).__name__}: {error}".rstrip(": .")
    subject = arguments[0]
    if not isinstance(subject, Tensor):
        return "is refused"
    if type(result) is Tensor and result.ndim and result.shape == subject.shape:
        return offenders(subject, lambda _: ~is_true.cpu(), "refused")
    found = measure(subject)
    facts = f"min {found.min:.4g}, mean {found.mean:.4g}, max {found.max:.4g}"
    return f"is refused (shape {list(subject.shape)}, {facts}, {found.nans:.0f} NaN)"
