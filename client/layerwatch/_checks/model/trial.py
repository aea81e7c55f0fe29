"""One forward and one backward pass, measured."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from layerwatch._base.text import quoted
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.infinities import is_broken
from layerwatch._checks.model.batch import Batch
from layerwatch._checks.model.objective import ObjectiveReading, own_loss, read_objective
from layerwatch._checks.tap import Seen
from layerwatch._hooks.backward import nodes_since
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import named_outputs
from layerwatch._kernels import layouts
from layerwatch._kernels.at_once import Measurement, measure
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._torch.autograd import next_node_number
from layerwatch_proto.messages import SIGMOID, TANH

_CENTRES = {TANH: (0.0, 0.99), SIGMOID: (0.5, 0.495)}


@dataclass
class Measured:
    """An output in its layer's first call, or a parameter."""

    layer: Layer
    name: str
    shape: list[int] | None
    dtype: torch.dtype
    values: Measurement
    is_broken: bool
    gradient: Measurement | None = None
    is_trainable: bool = False
    saturated_share: float = 0.0

    @staticmethod
    def of(layer: Layer, name: str, tensor: Tensor) -> "Measured":
        shape = None if tensor.is_nested else list(tensor.shape)
        return Measured(layer, name, shape, tensor.dtype, measure(tensor), is_broken(tensor))


@dataclass
class Trial:
    """What was measured in the one trial pass of `check_model`."""

    layers: list[Layer]
    ran: set[Layer] = field(default_factory=set)
    # In the order of execution.
    outputs: dict[tuple[Layer, str], Measured] = field(default_factory=dict)
    parameters: list[Measured] = field(default_factory=list)
    # None without a loss, whether the user's or the model's own.
    objective: ObjectiveReading | None = None


def run_trial(model: nn.Module, batch: Batch, loss: Callable[[Any], Tensor] | None) -> Trial:
    attachment = Attachment(model)
    trial, running = Trial(attachment.layers), [attachment.layers[0]]

    def on_call(call: Call) -> None:
        trial.ran.add(call.layer)
        running.append(call.layer)

    def on_output(seen: Seen) -> None:
        layer, key = seen.site.layer, (seen.site.layer, seen.name)
        if key not in trial.outputs:
            found = trial.outputs[key] = Measured.of(layer, seen.name, seen.raw)
            if layer.role in _CENTRES and layouts.is_plain(seen.raw):
                centre, edge = _CENTRES[layer.role]
                found.saturated_share = ((seen.raw - centre).abs() > edge).float().mean().item()

    def on_gradient(seen: Seen) -> None:
        if found := trial.outputs.get((seen.site.layer, seen.name)):
            found.gradient = measure(seen.raw)

    attachment.before(None, on_call)
    attachment.tap("output", None, on_output)
    attachment.tap("grad_output", None, on_gradient)
    with attachment.attached(), torch.enable_grad():
        try:
            output = batch.through(model)
        except Exception as error:
            error.add_note(f"layerwatch: the last layer to begin was {quoted(running[-1].name)}")
            raise
        first_outside = next_node_number()
        objective = _random_projection(output) if loss is None else loss(output)
        if not isinstance(objective, Tensor) or objective.numel() != 1:
            raise TypeError("`loss` must take the model's output, and return a tensor of one value")
        true_loss = own_loss(output) if loss is None else objective
        if true_loss is not None and true_loss.grad_fn is not None:
            trial.objective = read_objective(batch.named, output, true_loss, first_outside)
        if objective.requires_grad:
            _backward_into(model, objective)
    _measure_parameters(trial)
    return trial


def _backward_into(model: nn.Module, objective: Tensor) -> None:
    """The loss may use other parameters, or the originals of the model's, which must get none."""
    own = set(map(id, model.parameters()))
    nodes = (each for node in nodes_since(0, [("", objective)]) for each, _ in node.next_functions)
    others = [n.variable for n in nodes if hasattr(n, "variable") and id(n.variable) not in own]
    try:
        for leaf in others:
            leaf.requires_grad_(False)
        objective.backward()
    finally:
        for leaf in others:
            leaf.requires_grad_()


def _random_projection(output: Any) -> Tensor:
    """A plain sum would have no gradient through a softmax or a normalisation."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros((), device="cpu")
    for _, tensor in named_outputs(output):
        if tensor.requires_grad:
            weights = torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.device)
            total = total + (tensor.real * weights).sum().cpu() / max(tensor.numel(), 1) ** 0.5
    return total


def _measure_parameters(trial: Trial) -> None:
    seen: set[int] = set()
    for layer in trial.layers:
        for name, parameter in layer.own_parameters():
            if id(parameter) in seen or is_lazy(parameter):
                continue
            seen.add(id(parameter))
            try:
                found = Measured.of(layer, name, parameter)
                found.gradient = None if parameter.grad is None else measure(parameter.grad)
            except UnmeasurableError:
                continue
            found.is_trainable = parameter.requires_grad
            trial.parameters.append(found)
