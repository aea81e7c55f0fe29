"""What the hooks do while `torch.compile` traces them. Importing this loads the compiler."""

from typing import Any

import torch
from torch import Tensor, nn

from layerwatch._hooks.graph_view import GraphView
from layerwatch._hooks.walk import (
    Named,
    boundary_tensors,
    is_plain_object,
    named_inputs,
    named_outputs,
)
from layerwatch._torch import graph_targets, graphs
from layerwatch._torch.autograd import is_in_transform


def before(view: GraphView, module: nn.Module, args: tuple[Any, ...], kwargs: Any) -> None:
    state = "transform" if is_in_transform() else graphs.prepare()
    if state == "control flow":
        _note_control_flow(view.token)
    if state != "ready":
        return
    is_sampled = _is_sampled(view, module)
    # A root reports in both graphs, because its calls count the steps.
    if is_sampled or view.is_root:
        inputs = named_inputs(view.argument_names, view.rest_name, args, kwargs)
        gradients = "grad_input" if is_sampled and view.wants_grad_input else ""
        _report(view, "input", inputs, [*args, *kwargs.values()], gradients)


def after(
    view: GraphView, module: nn.Module, args: tuple[Any, ...], kwargs: Any, output: Any
) -> None:
    if not view.has_pre_hook:
        before(view, module, args, kwargs)
    if is_in_transform() or graphs.prepare() != "ready":
        return
    if _is_sampled(view, module):
        gradients = "grad_output" if view.wants_grad_output else ""
        _report(view, "output", named_outputs(output), [output], gradients)
        return
    if view.is_boundary and torch.is_grad_enabled():
        outputs = [(n, t) for n, t in named_outputs(output) if type(t) is Tensor]
        if chosen := boundary_tensors(outputs, view.is_root):
            names = graphs.joined([name for name, _ in chosen])
            graphs.tap(view.token, graphs.ROWS, names, [t for _, t in chosen], graphs.GRADIENT_ROWS)
    if view.is_root:
        _report(view, "output", [], [], "")


def _is_sampled(view: GraphView, module: nn.Module) -> bool:
    switch = "training"
    if not torch.is_grad_enabled():
        switch = "without_gradients" if module.training else "validation"
    _note_traced(view.token, switch)
    is_on: bool = getattr(view.switches, switch)
    return is_on


def _report(view: GraphView, kind: str, tensors: Named, values: list[Any], gradients: str) -> None:
    """An event is a kind, and after a colon, why some of its tensors are left out."""
    plain = [(n, t) for n, t in tensors if type(t) is Tensor or type(t) is nn.Parameter]
    event = kind
    if len(plain) < len(tensors):
        event = f"{kind}: tensor subclass inside torch.compile"
    elif view.is_root and any([is_plain_object(value) for value in values]):  # noqa: C419
        event = f"{kind}: object whose attributes torch.compile does not show"
    names = graphs.joined([name for name, _ in plain])
    graphs.tap(view.token, event, names, [tensor for _, tensor in plain], gradients)


# These two run while tracing, and leave nothing in the graph. They take the token, since a number
# would be compiled in, and each trial of a sweep would need graphs of its own.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_control_flow(token: Tensor) -> None:
    if (target := graph_targets.find(token)) is not None:
        target.on_graph_event("skip: inside compiled control flow, such as torch.cond", [], False)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_traced(token: Tensor, switch: str) -> None:
    if (target := graph_targets.find(token)) is not None:
        target.on_traced(switch, graphs.allows_two_graphs())
