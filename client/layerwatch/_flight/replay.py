"""Runs a saved step again with every layer watched, to name the very module of its fault."""

import os
import pickle
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerwatch._base.text import quoted
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.error import CheckError
from layerwatch._checks.makers import nan_guard
from layerwatch._checks.model.sandbox import sandboxed
from layerwatch._flight.kept_steps import state_of
from layerwatch._hooks.backward import Gradients
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer, LayerTree
from layerwatch._hooks.walk import named_outputs
from layerwatch._kernels.at_once import measure
from layerwatch._torch.tensors import map_nested

Calls = list[dict[str, Any]]

# Against the step before. What a module was given counts as sound up to the second factor.
_EXPLOSION_FACTOR, _SOUND_FACTOR = 10.0, 3.0


@dataclass(frozen=True)
class Replay:
    """What `layerwatch.replay` found.

    Attributes:
        step: The step that was saved.
        layer: The module in which the fault began. Empty if it came in with the model's input, and
            None if the replay showed no fault.
        message: What happened there.
    """

    step: int
    layer: str | None
    message: str

    def __str__(self) -> str:
        return self.message


def replay(path: str | os.PathLike[str], model: nn.Module | Mapping[str, nn.Module]) -> Replay:
    """Run a step that `watch(..., replay_folder=...)` saved, and find the module of its fault.

    The model gets the saved weights, modes and random states, and is left as it was. The loss is
    not saved, so unless the model returns one, the backward pass begins with random gradients.

    Args:
        path: The file. It is a pickle, so load only your own.
        model: The watched model, or another of its kind.

    Raises:
        ValueError: If the file is no saved step, or is another model's.
    """
    whole = nn.ModuleDict(model) if isinstance(model, Mapping) else model
    first = next(iter(LayerTree(whole).weights()), None)
    device = "cpu" if first is None else first.parameter.device
    try:
        saved = torch.load(Path(path).expanduser(), "cpu", weights_only=False)
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError) as error:
        raise ValueError(
            f"{path} is not a whole step that `replay_folder` saved: {error}"
        ) from error
    if not isinstance(saved, dict) or "calls" not in saved:
        raise ValueError(f"{path} is not a step that `replay_folder` saved")
    calls, earlier = (
        [call | _moved(call, device) for call in saved[name]] for name in ("calls", "earlier_calls")
    )
    with sandboxed(whole) as lent, torch.enable_grad():
        _load(LayerTree(lent), saved)
        layer, account = _nonfinite(lent, calls) or _explosion(lent, calls, earlier) or (None, "")
    account = account or (
        "every module was sound. So the fault lies in the loss or its targets, or did not follow "
        "from the step's inputs and weights."
    )
    if not saved["state"]:
        account += " The model was sharded, so the replay used its present weights."
    elif saved["state_step"] != saved["step"]:
        account += f" The weights are those of step {saved['state_step']}."
    return Replay(saved["step"], layer, f"In the replay of step {saved['step']}, {account}")


def _moved(call: dict[str, Any], device: torch.device | str) -> dict[str, Any]:
    return {
        key: map_nested(Tensor, lambda t: t.to(device), call[key]) for key in ("args", "kwargs")
    }


def _load(tree: LayerTree, saved: dict[str, Any]) -> None:
    own, state = state_of(tree), saved["state"]
    names = {layer.name for layer in tree.layers}
    strange = [name for name in state if name not in own or own[name].shape != state[name].shape]
    strange += [call["layer"] for call in saved["calls"] if call["layer"] not in names]
    if strange:
        raise ValueError(
            f"the step was saved from another model: this one's `{strange[0]}` differs"
        )
    for name, tensor in state.items():
        own[name].copy_(tensor)
    for layer in tree.layers:
        if (module := layer.module()) is not None:
            module.training = layer.name not in saved["in_eval_mode"]


def _run(attachment: Attachment, calls: Calls) -> None:
    modules = {layer.name: layer.module() for layer in attachment.layers}
    with attachment.attached():
        for call in calls:
            # The model may write into its inputs, and they are needed again.
            args, kwargs = map_nested(Tensor, Tensor.clone, (call["args"], call["kwargs"]))
            _set_random_states(call)
            with ExitStack() as modes:
                for kind, dtype in call["autocast"].items():
                    modes.enter_context(torch.autocast(kind, dtype))
                output = modules[call["layer"]](*args, **kwargs)  # type: ignore[misc]
            outputs = {name: each for name, each in named_outputs(output) if each.requires_grad}
            ends = [outputs["loss"]] if "loss" in outputs else list(outputs.values())
            torch.manual_seed(0)
            if ends:
                torch.autograd.backward(ends, list(map(torch.randn_like, ends)))


def _set_random_states(call: dict[str, Any]) -> None:
    random.setstate(call["python_state"])
    np.random.set_state(call["numpy_state"])
    for device, state in call["random_states"].items():
        if device == "cpu":
            torch.set_rng_state(state)
        elif torch.cuda.is_available():
            torch.cuda.set_rng_state(state)


def _nonfinite(model: nn.Module, calls: Calls) -> tuple[str | None, str] | None:
    attachment = Attachment(model)
    attachment.check(nan_guard())
    for number, call in enumerate(calls, 1):
        try:
            _run(attachment, [call])
        except CheckError as error:
            which = f"in call {number} of {len(calls)}, " * (len(calls) > 1)
            layer = "" if error.kind == "input" else error.layer
            return layer, which + str(error).partition(": ")[2]
    return None


@dataclass
class _Sizes:
    """The largest magnitude that went into each call of a layer and came out, in their order."""

    forward: list[tuple[Layer, float, float]] = field(default_factory=list)
    backward: list[tuple[Layer, float, float]] = field(default_factory=list)


def _explosion(model: nn.Module, calls: Calls, earlier: Calls) -> tuple[str | None, str] | None:
    """Inner calls end first, so the first that makes one is the innermost."""
    now, before = _sizes(model, calls), _sizes(model, earlier)
    for layer, given, made in _against(now.forward, before.forward):
        if made > _EXPLOSION_FACTOR:
            said = f"{made:,.0f} times as large as in the step before"
            if given <= _SOUND_FACTOR:
                return layer.name, f"the output of {quoted(layer.name)} was {said}."
            around = layer.parent
            while around is not None and not around.is_callable:
                around = around.parent
            if around is None or _came_in(now, before):
                return "", f"the explosion came in with the input, and made an output {said}."
            where = f"the code of {quoted(around.name)} before {quoted(layer.name)}"
            return around.name or None, f"{where} made an output {said}."
    for layer, given, made in _against(now.backward, before.backward):
        if made > _EXPLOSION_FACTOR * max(given, 1):
            said = f"made a gradient {made:,.0f} times as large as in the step before"
            return layer.name, f"the backward pass of {quoted(layer.name)} {said}."
    return None


def _came_in(now: _Sizes, before: _Sizes) -> bool:
    """The outermost call ends last."""
    calls = _against(now.forward, before.forward)
    return any(given > _SOUND_FACTOR for layer, given, _ in calls if layer is calls[-1][0])


def _against(
    now: list[tuple[Layer, float, float]], before: list[tuple[Layer, float, float]]
) -> list[tuple[Layer, float, float]]:
    highs: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for layer, *sizes in before:
        highs[layer.name] = list(map(max, highs[layer.name], sizes))
    return [
        (layer, given / usual_in if usual_in else 1.0, made / usual_out if usual_out else 1.0)
        for layer, given, made in now
        for usual_in, usual_out in [highs[layer.name]]
    ]


def _sizes(model: nn.Module, calls: Calls) -> _Sizes:
    attachment, sizes, given = Attachment(model), _Sizes(), dict[Call, float]()

    def before(call: Call) -> None:
        given[call] = _largest(tensor for _, tensor in call.inputs[:1])

    def forward(call: Call) -> None:
        made = _largest(tensor for _, tensor in call.outputs[:1])
        sizes.forward.append((call.layer, given.pop(call, 0.0), made))

    def backward(layer: Layer, inputs: Gradients, outputs: Gradients, moment: object) -> None:
        sizes.backward.append((layer, _largest(outputs), _largest(inputs)))

    attachment.before(None, before)
    attachment.tap("forward", None, forward)
    attachment.tap("backward", None, backward)
    _run(attachment, calls)
    return sizes


def _largest(tensors: Iterable[Tensor | None]) -> float:
    found = [measure(each) for each in tensors if each is not None and each.is_floating_point()]
    return max((max(each.max, -each.min) for each in found), default=0.0)
