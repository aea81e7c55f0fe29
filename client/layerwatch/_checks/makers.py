"""The functions of `layerwatch.checks`."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch

from layerwatch._base import arguments
from layerwatch._base.text import nearest
from layerwatch._checks import judges
from layerwatch._checks.check import Action, Check
from layerwatch._checks.nan_guard import NanGuard
from layerwatch._checks.target import CALL_KINDS, ROOTS, TENSOR_KINDS, Where
from layerwatch._hooks.selection import Patterns


class _Options(TypedDict, total=False):
    """The keywords that every check takes."""

    layers: Patterns | None
    exclude: Patterns | None
    every: int
    action: Action
    name: str


class _TensorOptions(_Options, total=False):
    """The keywords of a check that can choose its tensors."""

    kinds: str | Iterable[str]
    tensors: str | Iterable[str]


def finite(**options: Unpack[_TensorOptions]) -> Check:
    """No NaN and no infinity, by default in outputs and in parameters' gradients.

    Masks of zeros and infinities pass, as do the gradients that overflow under a loss scaler.

    Args:
        layers, exclude: As for `watch`. By default, every layer.
        kinds: Any of `input`, `output`, `grad_input`, `grad_output`, `param` and `param_grad`.
            The other checks default to `output`.
        tensors: Names or globs, to choose among a layer's tensors.
        every: It runs where `step % every == 0`. Defaults to 1.
        action: `"raise"` a `CheckError`, which is the default, `"warn"` in the log, or `"alert"`.
        name: For its messages.
    """
    return _judged("finite", judges.finite, {"kinds": ("output", "param_grad"), **options})


def in_range(
    low: float | None = None, high: float | None = None, **options: Unpack[_TensorOptions]
) -> Check:
    """Every value is within these bounds, and none is NaN. The options are those of `finite`."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if not bounds or not all(isinstance(b, numbers.Real) and not math.isnan(b) for b in bounds):
        raise ValueError(f"`in_range` needs a number as `low` or `high`, not {low!r} and {high!r}")
    if bounds != sorted(bounds):
        raise ValueError(f"`low` is above `high`: {low} and {high}")
    return _judged("in_range", lambda seen: judges.outside(seen.value(), low, high), options)


def shape(
    expected: Sequence[judges.Dimension | str], /, **options: Unpack[_TensorOptions]
) -> Check:
    """None, -1 and `"*"` stand for any size, and one `...` for any number of dimensions."""
    if not isinstance(expected, tuple | list) or expected.count(...) > 1:
        raise ValueError(f"`shape` takes a tuple with at most one `...`, not {expected!r}")
    sizes: list[judges.Dimension] = [
        ... if size is ... else None if size in (None, -1, "*") else _size(size)
        for size in expected
    ]
    return _judged("shape", lambda seen: judges.misshapen(seen.raw, sizes), options)


def dtype(*allowed: torch.dtype, **options: Unpack[_TensorOptions]) -> Check:
    """The tensor has one of these dtypes."""
    if not allowed or not all(isinstance(each, torch.dtype) for each in allowed):
        raise TypeError(f"`dtype` takes one or more such as torch.float32, not {allowed!r}")
    return _judged("dtype", lambda seen: judges.of_other_dtype(seen.raw, allowed), options)


def backward_in_train_mode(**options: Unpack[_Options]) -> Check:
    """No gradient reaches the model, or else the given layers, in eval mode."""
    _refuse_unknown(options, _Options)
    settings = {"layers": ROOTS, **options, "kinds": "grad_output"}
    return _judged("backward_in_train_mode", judges.from_eval_mode, settings)


def custom(function: Callable[..., Any], /, **options: Unpack[_TensorOptions]) -> Check:
    """Your function of a tensor, or for `forward` and `backward`, of `(module, inputs, outputs)`.

    It passes by returning True or None. It fails by raising, or by returning False, a message, or
    a tensor that is False anywhere.
    """
    name = arguments.function_name(function, options.get("name"))
    kinds = (*TENSOR_KINDS, *CALL_KINDS)
    return _made(name, partial(judges.FunctionTap, function), options, kinds)


def nan_guard(
    *, save_to: str | os.PathLike[str] | None = None, **options: Unpack[_Options]
) -> Check:
    """Fails at the first module, forward or backward, that makes non-finite values.

    With `save_to`, a folder, that call's arguments and weights are saved there for a replay.
    """
    _refuse_unknown(options, _Options)
    folder = None if save_to is None else Path(save_to).expanduser().absolute()
    return _made("nan_guard", partial(NanGuard, folder), {**options, "kinds": "param_grad"})


def _judged(name: str, judge: judges.Judge, options: Mapping[str, Any]) -> Check:
    return _made(name, partial(judges.JudgeTap, judge), options)


def _made(
    name: str,
    tap: Any,
    options: Mapping[str, Any],
    known_kinds: Collection[str] = TENSOR_KINDS,
) -> Check:
    _refuse_unknown(options, _TensorOptions)
    rest = {"kinds": "output", **options}
    name, action = arguments.name("name", rest.pop("name", name)), rest.pop("action", "raise")
    return Check(name, action, Where.checked(known_kinds, **rest), tap)


def _refuse_unknown(options: Iterable[str], known: type) -> None:
    for option in options:
        if option not in known.__annotations__:
            hint = nearest(option, list(known.__annotations__))
            raise TypeError(f"this check has no option `{option}`{hint}")


def _size(size: object) -> int:
    return arguments.whole_number("shape", size, 0)
