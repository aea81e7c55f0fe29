"""Names where a fault began, from the first of a step's boundaries that shows it.

Going forward, it began in that boundary's own layer. Going back, it began in a layer that takes
that output, and whose own output's gradient was still sound. Either holds only if no other layer
lies between.
"""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from layerwatch_proto import boundaries
from layerwatch_proto.messages import CUSTOM, EMBEDDING, LayerInfo
from layerwatch_server._alerting.finding import quoted
from layerwatch_server._alerting.layout import Point, holds, lineage

Layers = Mapping[str, LayerInfo]

_OF_LAYER = "Check its code and weights, and the code just before it."
_OF_BACKWARD = "Check it for a root, norm, power or division near zero, and any hook."
_NARROW_DOWN = "To tell which, replay the step, or name more layers in `boundaries=`."


class Origin(NamedTuple):
    """Where a fault began."""

    layer: str | None
    # The rest of a sentence whose subject is the fault.
    account: str
    advice: str


LOSS = Origin(
    None,
    "came from the loss, since the model's output was sound",
    "Check the targets, and how the loss is computed and scaled.",
)
OF_OTHER_STAGE = "Check that stage, whose own rank will name the layer if it is watched."
_EARLIER_STAGE = Origin(None, "came from an earlier stage of the pipeline", OF_OTHER_STAGE)
_LATER_STAGE = Origin(None, "came from a later stage of the pipeline", OF_OTHER_STAGE)


def locate(points: Sequence[Point], first: Point, layers: Layers, source: float | None) -> Origin:
    """`points` are all of the step's, in their order. `source` is that layer's `FAULT_SOURCE`."""
    # A layer that several stages share is listed under the last of them.
    known = [layers[each.layer] for each in points if each.layer in layers]
    stage, stages = min(((each.stage, each.stages) for each in known), default=(0, 1))
    if first.side == "input" and stage:
        return _EARLIER_STAGE
    if first.side == "input":
        account = f"came into {quoted(first.layer)} with its input `{first.tensor}`"
        return Origin("", account, "Check the data and its preprocessing.")
    if first.side == "param_grad":
        return _in_backward_of(first.layer)
    earlier = [each for each in points[: points.index(first)] if each.side == first.side]
    previous = next((each.layer for each in reversed(earlier) if each.layer != first.layer), None)
    if first.side == "grad_output":
        if previous is None or _is_root(first.layer, layers):
            return LOSS if stage + 1 == stages else _LATER_STAGE
        sound = {each.layer for each in earlier} - {first.layer}
        takers = _takers(first.layer, previous, {each.layer for each in points}, sound, layers)
        return _going_back(first.layer, takers, layers)
    if _is_root(first.layer, layers) and "loss" in first.tensor.lower():
        return LOSS
    return _going_forward(previous, first.layer, layers, source)


def _going_forward(
    previous: str | None, layer: str, layers: Layers, source: float | None
) -> Origin:
    if source == boundaries.FROM_MANY_PARAMETERS:
        account = "were already in the parameters of several layers, so they began earlier"
        return Origin(None, account, "Check the optimizer's last update, and what loads weights.")
    if source == boundaries.FROM_OWN_PARAMETERS:
        account = f"began in the parameters of `{layer}`, while all others were finite"
        return Origin(layer, account, "Check how they are initialised, loaded or changed.")
    if source == boundaries.FROM_ITSELF:
        advice = "Check it for a division by zero, an overflow, or a log or root out of range."
        return Origin(layer, f"began in `{layer}`, whose inputs and parameters were finite", advice)
    suspects = _between(previous, layer, layers)
    is_cleared = source == boundaries.FROM_INPUTS or _is_root(layer, layers)
    suspects += [] if is_cleared else [layer]
    if len(suspects) == 1:
        return Origin(suspects[0], f"began in `{suspects[0]}`", _OF_LAYER)
    start = "the model's input" if previous is None else quoted(previous)
    end = "its output" if _is_root(layer, layers) else f"`{layer}`"
    if not suspects:
        return Origin(None, f"began in the code between {start} and {end}", "Check that code.")
    return Origin(None, f"began in one of {_span(suspects)}", _NARROW_DOWN)


def _takers(
    layer: str, following: str, ran: Set[str], sound: Set[str], layers: Layers
) -> list[str]:
    """The boundaries that may have sent it the fault: without wiring, the one called after it."""
    wiring = {n: set(each.upstream) for n, each in layers.items() if each.upstream is not None}
    takers = [name for name, upstream in wiring.items() if layer in upstream and name in ran]
    if following not in wiring or not takers:
        return [following]
    # One that has sent a sound gradient to another boundary is cleared, as at a skip connection.
    return [name for name in takers if not wiring[name] & sound] or takers


def _going_back(layer: str, takers: Sequence[str], layers: Layers) -> Origin:
    found = {name for taker in takers for name in _between(layer, taker, layers)}
    found |= {n for n in takers if not (_is_root(n, layers) or _begins_branch(n, layers))}
    suspects = sorted(found, key=lambda name: layers[name].index if name in layers else -1)
    if len(suspects) == 1:
        return _in_backward_of(suspects[0])
    if suspects:
        return Origin(None, f"began in the backward pass of one of {_span(suspects)}", _NARROW_DOWN)
    advice = "Check the derivative of the code that follows it, and of the loss."
    return Origin(None, f"first showed in the gradient of `{layer}`", advice)


def _in_backward_of(layer: str) -> Origin:
    return Origin(layer, f"began in the backward pass of `{layer}`", _OF_BACKWARD)


def _between(start: str | None, end: str, layers: Layers) -> list[str]:
    """The outermost layers that run between the two, have parameters or code of their own."""
    first, last = (layers[n].order if n is not None and n in layers else None for n in (start, end))
    if last is None or (start is not None and first is None):
        return []
    around = {*lineage(end), *lineage(start or "")}
    ran = {
        name: info.order
        for name, info in layers.items()
        if info.order is not None and (-1 if first is None else first) < info.order < last
        if info.stage == layers[end].stage
        if name not in around and (_is_root(end, layers) or not holds(end, name))
    }
    doers = [name for name, info in layers.items() if info.parameters or info.role == CUSTOM]
    outermost = {next((n for n in reversed(lineage(name)) if n in ran), None) for name in doers}
    # A boundary that stayed silent returned nothing that is measured, or ran for no part of it.
    return sorted((n for n in outermost if n and not layers[n].boundary), key=ran.__getitem__)


def _begins_branch(layer: str, layers: Layers) -> bool:
    """It takes the model's own input, so it sends no gradient on to another layer."""
    if (info := layers.get(layer)) is None:
        return False
    is_first = info.sources is not None and all(_is_root(each, layers) for each in info.sources)
    return info.role == EMBEDDING or (is_first and bool(info.sources))


def _is_root(layer: str, layers: Layers) -> bool:
    return layers[layer].root if layer in layers else not layer


def _span(suspects: Sequence[str]) -> str:
    return f"the {len(suspects)} layers from `{suspects[0]}` to `{suspects[-1]}`"
