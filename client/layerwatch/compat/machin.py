"""Stands in for `machin.utils.checker`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from layerwatch._base import arguments
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.error import CheckError
from layerwatch._checks.offenders import offenders
from layerwatch._checks.tap import Seen
from layerwatch._hooks.calls import Call
from layerwatch._hooks.granularity import renaming
from layerwatch._hooks.layers import Layer
from layerwatch._kernels.at_once import measure
from layerwatch.compat._shared import SideRun, finite_values, plain_statistics

__all__ = [
    "CheckError",
    "check_model",
    "check_nan",
    "check_shape",
    "i_chk_nan",
    "i_chk_range",
    "mark_as_atom_module",
    "mark_module_output",
    "o_chk_nan",
    "o_chk_range",
    "p_chk_nan",
    "p_chk_range",
]  # fmt: skip

_Hooks = Sequence[Callable[..., object]]
# Marks are plain attributes, so that they survive copying, and loading needs no layerwatch.
_IS_ATOM, _OUTPUT_NAMES = "_layerwatch_is_unit", "_layerwatch_output_names"


class _Counter(NamedTuple):
    """A count of forward passes, in the form that machin's checkers are given."""

    passes: int

    def get(self) -> int:
        return self.passes


def check_shape(tensor: Tensor, required_shape: Sequence[int], name: str = "") -> None:
    if (shape := list(tensor.shape)) != list(required_shape):
        message = f"Tensor {name} has invalid shape {shape}, not {list(required_shape)}"
        raise CheckError(message, check="shape", tensor=name)


def check_nan(tensor: Tensor, name: str = "") -> None:
    if measure(tensor).nans:
        detail = offenders(tensor, Tensor.isnan, "that are NaN")
        raise CheckError(f"Tensor {name} contains nan! It {detail}", check="nan", tensor=name)


def i_chk_nan(counter: Any, writer: Any, model: Any, module: Any, name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        check_nan(value, name)


def i_chk_range(counter: Any, writer: Any, model: Any, module: Any, name: str, value: Any) -> None:
    if isinstance(value, Tensor) and (found := plain_statistics(value)):
        writer.add_scalars(name, {key: found[key] for key in ("min", "max", "mean")}, counter.get())


def p_chk_range(counter: Any, writer: Any, model: Any, module: Any, name: str, value: Any) -> None:
    i_chk_range(counter, writer, model, module, name, value)
    if len(values := finite_values(value)):
        writer.add_histogram(name, values, counter.get())


o_chk_nan = p_chk_nan = i_chk_nan
o_chk_range = i_chk_range


def mark_as_atom_module(module: nn.Module) -> None:
    vars(module)[_IS_ATOM] = True


def mark_module_output(module: nn.Module, output_names: Sequence[str]) -> None:
    vars(module)[_OUTPUT_NAMES] = renaming(output_names)


def check_model(
    writer: Any,
    model: nn.Module,
    input_check_hooks: _Hooks = (i_chk_nan, i_chk_range),
    output_check_hooks: _Hooks = (o_chk_nan, o_chk_range),
    param_check_hooks: _Hooks = (p_chk_nan, p_chk_range),
    input_check_interval: int = 1,
    output_check_interval: int = 1,
    param_check_interval: int = 100,
    name: str = "",
    *,
    server: str | None = None,
    **options: Any,
) -> Callable[[], None]:
    """Check the leaf modules in forward passes, counted from 1. The result cancels it.

    With `server`, the model is also watched, and `options` go to `layerwatch.watch`.
    """
    attachment, side_run = Attachment(model), SideRun(server, options)
    for layer in attachment.layers:
        marks = vars(layer.module())
        layer.output_names = marks.get(_OUTPUT_NAMES, {})
        if marks.get(_IS_ATOM) or layer.is_atomic:
            layer.treat_as_unit()
    leaves = [layer.name for layer in attachment.layers if layer.is_atomic and layer.is_callable]

    def run(hooks: _Hooks, layer: Layer, subject: str, value: Tensor, step: int) -> None:
        path = ".".join(filter(None, (name, layer.name)))
        for hook in hooks:
            hook(_Counter(step), writer, model, layer.module(), f"{path}.{subject}", value)

    def on_tensor(hooks: _Hooks, seen: Seen) -> None:
        run(hooks, seen.site.layer, f"{seen.site.kind}.{seen.name}", seen.value(), seen.moment.step)

    def on_call(hooks: _Hooks, call: Call) -> None:
        for own, parameter in call.layer.all_parameters():
            run(hooks, call.layer, f"param.{own}", parameter, call.moment.step)

    for kind, hooks, interval in (
        ("input", input_check_hooks, input_check_interval),
        ("output", output_check_hooks, output_check_interval),
        ("param", param_check_hooks, param_check_interval),
    ):
        every = arguments.whole_number(f"{kind}_check_interval", interval, 1)
        if not (checked := arguments.listed(f"{kind}_check_hooks", hooks)):
            continue
        if kind == "param":
            attachment.before(leaves, partial(on_call, checked), every)
        else:
            attachment.tap(kind, leaves, partial(on_tensor, checked), every)
    flush = getattr(writer, "flush", lambda: None)
    attachment.tap("output", "", lambda _: flush())
    side_run.start(model, name=name or None, start_step=1)
    attachment.attach(first_step=1)

    def cancel() -> None:
        attachment.detach()
        side_run.close()
        flush()

    return cancel
