"""What a trial shows to be wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from torch import nn

from layerwatch._base.text import quoted
from layerwatch._checks.model.trial import Measured, Trial
from layerwatch._hooks.layers import Layer
from layerwatch_proto.messages import EMBEDDING, NORM, RECTIFIER

# The same as the server's detector of poor initialisation.
_LARGEST_ACTIVATION, _LARGEST_GAIN, _NOTABLE_GAIN, _SMALLEST_GAIN = 30.0, 20.0, 3.0, 0.02
_LARGEST_GRADIENT_RATIO = 1e4
_SCALE_ADVICE = "Use an initialisation that keeps the variance, such as He's or Xavier's."

ProblemKind = Literal[
    "non_finite", "never_ran", "no_gradient", "poor_initialization", "batch_leak",
    "future_leak", "wrong_loss", "label_offset", "padding_in_loss",
]  # fmt: skip


@dataclass(frozen=True)
class Problem:
    """One thing that `check_model` found wrong with a layer."""

    kind: ProblemKind
    layer: str
    message: str


def problems_of(trial: Trial) -> list[Problem]:
    idle = list(_idle(trial, trial.layers[0]))
    found = [Problem("never_ran", layer.name, f"{quoted(layer.name)} never ran.") for layer in idle]
    if broken := list(_non_finite(trial))[:1]:
        return broken + found
    inside_idle = {each for layer in idle for each in (layer, *layer.descendants())}
    # The first is the cause, and the others follow from it.
    start = list(_poor_start(trial))[:1]
    return found + start + list(_without_gradient(trial, inside_idle, has_poor_start=bool(start)))


def _idle(trial: Trial, layer: Layer) -> Iterator[Layer]:
    """The outermost. A layer whose weights are used by other code does not count."""
    family = {layer, *layer.descendants()}
    is_used = not trial.ran.isdisjoint(family) or any(
        each.gradient for each in trial.parameters if each.layer in family
    )
    # Fused attention takes its rate from a dropout module, and never calls it.
    may_idle = issubclass(layer.module_type, nn.Dropout | nn.Identity)
    if not is_used and not may_idle and any(each.is_callable for each in family):
        yield layer
    elif not issubclass(layer.module_type, nn.MultiheadAttention) and not layer.is_scripted:
        for child in layer.children:
            yield from _idle(trial, child)


def _non_finite(trial: Trial) -> Iterator[Problem]:
    outputs = list(trial.outputs.values())
    suspects = [
        *((each, "parameter", each.values.is_finite_or_mask) for each in trial.parameters),
        *((each, "output", not each.is_broken) for each in outputs),
        *((each, "gradient of the output", _is_finite(each)) for each in reversed(outputs)),
        *((each, "gradient of the parameter", _is_finite(each)) for each in trial.parameters),
    ]
    for each, what, is_sound in suspects:
        if not is_sound:
            said = f"The {what} `{each.name}` of {quoted(each.layer.name)} is the first not finite."
            yield Problem("non_finite", each.layer.name, said)


def _is_finite(each: Measured) -> bool:
    return each.gradient is None or each.gradient.is_finite


def _without_gradient(trial: Trial, idle: set[Layer], has_poor_start: bool) -> Iterator[Problem]:
    # Behind a branch or a gain that starts at zero, as in LoRA, the first gradient is zero too.
    are_zeros_explained = has_poor_start or any(
        not each.values.rms and "bias" not in each.name and each.gradient and each.gradient.rms
        for each in trial.parameters
    )
    # A weight whose input is zero, as a first recurrent state is, has none, though its bias has.
    reached = {each.layer for each in trial.parameters if each.gradient and each.gradient.rms}
    lacking: dict[tuple[Layer, str], list[str]] = {}
    for each in trial.parameters:
        if not each.is_trainable or each.layer in idle:
            continue
        if each.gradient is None:
            lacking.setdefault((each.layer, "no gradient"), []).append(each.name)
        elif _is_matrix(each) and each.layer not in reached and not are_zeros_explained:
            lacking.setdefault((each.layer, "a gradient of zeros"), []).append(each.name)
    for (layer, got), names in lacking.items():
        listed = " and ".join(f"`{name}`" for name in names)
        yield Problem("no_gradient", layer.name, f"{listed} of {quoted(layer.name)} got {got}.")


def _poor_start(trial: Trial) -> Iterator[Problem]:
    order = {layer: place for place, (layer, _) in enumerate(trial.outputs)}
    matrices = [
        each
        for each in trial.parameters
        if _is_matrix(each) and each.layer.role not in (EMBEDDING, NORM) and each.layer in order
    ]
    matrices.sort(key=lambda each: order[each.layer])
    judges = (_alike, _badly_scaled, _silent_or_saturated, _uneven_gradients)
    for judge in judges if matrices else ():
        for layer, said in judge(trial, matrices):
            yield Problem("poor_initialization", layer.name, said)


def _alike(trial: Trial, matrices: list[Measured]) -> Iterator[tuple[Layer, str]]:
    # Starting a branch or a head at zero is good practice. Starting everything there is not.
    are_all_zero = len(matrices) > 1 and not any(each.values.rms for each in matrices)
    for each in matrices:
        values = each.values
        if each.is_trainable and values.min == values.max and (values.max or are_all_zero):
            said = f"All of {_title(each)} is {values.max:.3g}, so its units compute the same."
            yield each.layer, said


def _badly_scaled(trial: Trial, matrices: list[Measured]) -> Iterator[tuple[Layer, str]]:
    floats = [each for each in trial.outputs.values() if each.dtype.is_floating_point]
    # Outputs off the graph may be masks, or positions.
    huge = [each for each in floats if each.gradient and each.values.rms > _LARGEST_ACTIVATION]
    gains = [(each, _gain(each)) for each in matrices if each.values.rms and "weight" in each.name]
    for each, gain in gains:
        if gain > (_NOTABLE_GAIN if huge else _LARGEST_GAIN):
            yield each.layer, f"{_title(each)} scales its input by {gain:.3g}. {_SCALE_ADVICE}"
    faint = [(each, gain) for each, gain in gains if gain < _SMALLEST_GAIN]
    for each, gain in faint if len(faint) > len(gains) / 2 else ():
        yield each.layer, f"{_title(each)} scales its input by {gain:.3g}. {_SCALE_ADVICE}"
    for each in huge:
        if each.values.rms > _LARGEST_ACTIVATION**2 or each.layer is matrices[0].layer:
            size = f"has a root mean square of {each.values.rms:.3g}"
            said = f"The output of {quoted(each.layer.name)} {size}. Are the inputs normalised?"
            yield each.layer, said


def _silent_or_saturated(trial: Trial, matrices: list[Measured]) -> Iterator[tuple[Layer, str]]:
    for each in trial.outputs.values():
        name, values = quoted(each.layer.name), each.values
        if each.saturated_share > 0.5:
            yield each.layer, f"{each.saturated_share:.0%} of the outputs of {name} are saturated."
        elif each.layer.role == RECTIFIER and values.zeros == values.numel > 16 and each.gradient:
            yield each.layer, f"All outputs of {name} are zero, so no gradient passes it."


def _uneven_gradients(trial: Trial, matrices: list[Measured]) -> Iterator[tuple[Layer, str]]:
    weighted = {each.layer for each in matrices}
    sizes = [
        (each.gradient.l2, each.layer.name, each.layer)
        for each in trial.outputs.values()
        if each.layer in weighted and each.gradient and each.gradient.l2
    ]
    quarter = math.ceil(len(sizes) / 4)
    if len(sizes) < 4:
        return
    (early, _, first), (late, last, _) = (
        max(part, key=lambda size: size[0]) for part in (sizes[:quarter], sizes[-quarter:])
    )
    if (ratio := max(early / late, late / early)) > _LARGEST_GRADIENT_RATIO:
        change = f"{ratio:.2g} times {'larger' if early > late else 'smaller'}"
        said = f"The gradient at {quoted(first.name)} is {change} than at {quoted(last)}."
        yield first, f"{said} {_SCALE_ADVICE}"


def _is_matrix(each: Measured) -> bool:
    return sum(size > 1 for size in each.shape or ()) > 1


def _gain(each: Measured) -> float:
    return each.values.rms * math.sqrt(math.prod((each.shape or [])[1:]))


def _title(each: Measured) -> str:
    return quoted(f"{each.layer.name}.{each.name}".removeprefix("."))
