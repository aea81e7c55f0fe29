"""Names the layer where non-finite values arose, if one step's records prove it.

One update after a NaN, every weight is NaN, so the first non-finite layer is often innocent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerwatch_proto.boundaries import FROM_ITSELF
from layerwatch_proto.messages import LayerInfo
from layerwatch_server._alerting.boundary_origin import LOSS, OF_OTHER_STAGE, Origin, locate
from layerwatch_server._alerting.finding import quoted
from layerwatch_server._alerting.layout import Point, holds
from layerwatch_server._store.rows import SeriesName

Layers = Mapping[str, LayerInfo]
# The origin, what happened, and what to check.
Diagnosis = tuple[str | None, str, str]


class Observation(NamedTuple):
    """How many non-finite values one series held at one step."""

    series: int
    name: SeriesName
    nans: int
    infs: int
    # The series has had such values from its first record.
    is_usual: bool
    # If it is the flight recorder's, whose counts are of rows.
    point: Point | None = None

    @property
    def is_fault(self) -> bool:
        return bool(self.nans or self.infs) and not self.is_usual


@dataclass(frozen=True)
class Evidence:
    """What one step's records show of non-finite values, from which their origin is found."""

    step: int
    # In the order in which they were measured.
    observations: Sequence[Observation]
    # For layers with a non-finite output: whether the client found inputs and parameters finite.
    had_finite_inputs: Mapping[str, bool]
    follows_clean_gradients: bool
    # For boundaries with a non-finite output: where the client found that it came from.
    sources: Mapping[str, float]
    # Other processes' gradients have entered its weights.
    has_peers: bool
    was_skipped: bool

    def of(self, *kinds: str) -> list[Observation]:
        return [each for each in self.observations if each.name.kind in kinds]

    def faults(self, *kinds: str) -> list[Observation]:
        return [each for each in (self.of(*kinds) if kinds else self.observations) if each.is_fault]


def diagnose(evidence: Evidence, layers: Layers, first_step: int) -> Diagnosis:
    explain = None
    for explain in (_from_input, _in_forward, _in_parameters, _in_backward, _in_update):
        if diagnosis := explain(evidence, layers):
            break
    # A sample may name the very layer. Otherwise the boundaries may name its block.
    is_open = diagnosis is None or (diagnosis[0] is None and not evidence.faults("param"))
    first = next((each for each in evidence.faults() if each.point), None)
    if is_open and first and first.point:
        origin = _at_boundaries(first.point, evidence, layers)
        if origin.layer or origin is LOSS or origin.advice == OF_OTHER_STAGE or not diagnosis:
            said = f"{'NaN' if first.nans else 'infinite'} values {origin.account}."
            diagnosis, explain = (origin.layer, said, origin.advice), None
    layer, summary, advice = diagnosis or _in_metric(evidence)
    if evidence.step == first_step:
        return layer, f"At step {first_step}, {summary}", advice
    # Later on, only a layer that makes such values anew is evidence of the incident's origin.
    is_anew = explain is _in_forward and not evidence.faults("param")
    prefix = f"Non-finite values since step {first_step}. At step {evidence.step}"
    return layer if is_anew else None, f"{prefix}, {summary}", advice


def is_loss(name: SeriesName) -> bool:
    text = name.tensor.lower()
    return "loss" in text and "best" not in text


def _from_input(evidence: Evidence, layers: Layers) -> Diagnosis | None:
    forward = [each for each in evidence.of("input", "output") if each.nans or each.infs]
    faults = [each for each in forward if each.is_fault]
    # Usual values in an input are to blame only for harm that nothing else explains.
    is_unexplained = (
        faults and not any(evidence.had_finite_inputs.values()) and not evidence.faults("param")
    )
    is_unsampled = not evidence.of("output") and FROM_ITSELF not in evidence.sources.values()
    if is_unexplained or (not faults and evidence.faults("metric", "state") and is_unsampled):
        faults = [each for each in forward if _is_model_input(each, layers)][:1] or faults
    if not faults or not _is_model_input(faults[0], layers):
        return None
    first = faults[0]
    owner = f"`{first.name.layer}`" if first.name.layer else "the model"
    summary = f"{_values(first)} came into {owner} with its input `{first.name.tensor}`."
    return "", summary, "Check the data and its preprocessing."


def _in_forward(evidence: Evidence, layers: Layers) -> Diagnosis | None:
    faults = evidence.faults("input", "output")
    if not faults:
        return None
    first = faults[0]
    for fault in faults:
        layer = fault.name.layer
        is_candidate = fault.name.kind == "output" and layer and holds(layer, first.name.layer)
        if is_candidate and _made_it(layer, evidence, layers):
            return (
                layer,
                f"`{layer}` turned finite inputs and parameters into {_values(fault)}.",
                "Check it for a division by zero, an overflow, or a log or root out of range.",
            )
    if evidence.faults("param"):
        return None
    where = f"the {first.name.kind} of `{first.name.layer}`" if first.name.layer else "the output"
    return (
        None,
        f"{_values(first)} first showed in {where}, after finite values in the layers watched "
        "before it.",
        "Check the code that leads up to it.",
    )


def _in_parameters(evidence: Evidence, layers: Layers) -> Diagnosis | None:
    faults = evidence.faults("param")
    owners = {fault.name.layer for fault in faults}
    if not owners:
        return None
    layer = faults[0].name.layer
    # A bad gradient would have ruined the layers before this one too.
    is_alone = len(owners) == 1 and (
        evidence.follows_clean_gradients or _follows_healthy_weights(layer, evidence, layers)
    )
    if is_alone and layer:
        return (
            layer,
            f"`{layer}.{faults[0].name.tensor}` held {_values(faults[0])}, while all other "
            "parameters were finite.",
            "Check how it is initialised, loaded or changed.",
        )
    return (
        None,
        f"the parameters of {len(owners)} layer(s) were already non-finite, so the origin lies in "
        "an earlier step.",
        "To see it, resume from a checkpoint with every=1.",
    )


def _in_backward(evidence: Evidence, layers: Layers) -> Diagnosis | None:
    faults = evidence.faults("grad_output", "grad_input")
    if not faults or evidence.faults("metric"):
        return None
    first = faults[0]
    ruined = {fault.name.layer for fault in faults}
    finite = {each.name.layer for each in evidence.of("grad_output")} - ruined
    takers = [info for info in layers.values() if first.name.layer in (info.sources or ())]
    innermost = [
        taker.name
        for taker in takers
        if not any(other is not taker and holds(taker.name, other.name) for other in takers)
    ]
    if len(innermost) == 1 and innermost[0] in finite:
        return (
            innermost[0],
            f"the backward pass of `{innermost[0]}` turned a finite gradient into "
            f"{_values(first)}.",
            "Check it for a root, norm or power at zero.",
        )
    where = f"`{first.name.layer}`" if first.name.layer else "the model"
    return (
        None,
        f"{_values(first)} first showed in the gradient of {where}, after a finite forward pass.",
        "Check the derivative of the code that follows it, and of the loss.",
    )


def _in_update(evidence: Evidence, layers: Layers) -> Diagnosis | None:
    faults = evidence.faults("param_grad") or evidence.faults("update")
    if not faults or evidence.faults("metric"):
        return None
    first, owners = faults[0], {fault.name.layer for fault in faults}
    parameter = f"{first.name.layer}.{first.name.tensor}".removeprefix(".")
    is_shown = len(owners) == 1 and first.name.layer and evidence.of("grad_output")
    if first.name.kind == "update":
        summary = f"the optimizer turned finite gradients into {_values(first)} in `{parameter}`."
        advice = "Check its epsilon, its learning rate and its state."
    else:
        summary = f"the gradient of `{parameter}` held {_values(first)}."
        advice = "Check for an overflow, and any penalty or clipping."
    return first.name.layer if is_shown else None, summary, advice


def _at_boundaries(first: Point, evidence: Evidence, layers: Layers) -> Origin:
    points = list(dict.fromkeys(each.point for each in evidence.observations if each.point))
    source = evidence.sources.get(first.layer)
    origin = locate(points, first, layers, source)
    is_earliest = first == next((each for each in points if each.side == "output"), None)
    if is_earliest and source is None and evidence.has_peers:
        # Its weights are the first to show what another rank's gradient did a step before.
        return Origin(None, f"first showed in {quoted(first.layer)}", origin.advice)
    return origin


def _in_metric(evidence: Evidence) -> Diagnosis:
    fault = max(evidence.faults("metric"), key=lambda each: is_loss(each.name))
    value = "NaN" if fault.nans else "infinite"
    if evidence.of("output", "state"):
        summary = f"`{fault.name.tensor}` was {value}, though every watched output was finite."
        return None, summary, "Check how it is computed."
    summary = f"`{fault.name.tensor}` was {value}. Layers were not sampled at that step."
    return None, summary, "With `boundaries` on, every step shows where such values begin."


def _made_it(layer: str, evidence: Evidence, layers: Layers) -> bool:
    """Everything measured before the first fault is finite, and so are inputs taken from there."""
    if layer in evidence.had_finite_inputs:
        return evidence.had_finite_inputs[layer]
    info = layers.get(layer)
    if info is None or info.sources is None:
        return False
    forward = evidence.of("input", "output")
    before = forward[: next(index for index, each in enumerate(forward) if each.is_fault)]
    finite = {each.name.layer for each in before} - {
        e.name.layer for e in before if e.nans or e.infs
    }
    # A layer that runs twice had only its first call's sources noted.
    ran_before = any(each.name.layer == layer and each.name.kind == "output" for each in before)
    parameters = {
        (inner.name, parameter.name)
        for inner in layers.values()
        if holds(layer, inner.name)
        for parameter in inner.parameters
        if parameter.tied_to is None
    }
    sound = {(p.name.layer, p.name.tensor) for p in evidence.of("param")}
    return (
        finite.issuperset(info.sources)
        and not ran_before
        and parameters <= sound
        and not evidence.faults("param")
    )


def _follows_healthy_weights(layer: str, evidence: Evidence, layers: Layers) -> bool:
    if layer not in layers:
        return False
    measured = {each.name.layer for each in evidence.of("param")} - {layer}
    return any(
        parameter.trainable and parameter.in_optimizer
        for name in _upstream(layers[layer], layers) & measured
        for parameter in layers[name].parameters
    )


def _upstream(layer: LayerInfo, layers: Layers) -> set[str]:
    found: set[str] = set()
    waiting = list(layer.sources or ())
    while waiting:
        name = waiting.pop()
        if name not in found and name in layers:
            found.add(name)
            waiting += [] if layers[name].root else layers[name].sources or ()
    return found


def _is_model_input(observation: Observation, layers: Layers) -> bool:
    info = layers.get(observation.name.layer)
    return observation.name.kind == "input" and (info.root if info else not observation.name.layer)


def _values(observation: Observation) -> str:
    counts = ((observation.nans, "NaN"), (observation.infs, "infinite"))
    text = " and ".join(f"{count:,} {word}" for count, word in counts if count)
    return f"{text} value{'' if observation.nans + observation.infs == 1 else 's'}"
