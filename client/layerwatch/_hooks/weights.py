"""Hands a model's parameters to the handlers that want them."""

from collections import defaultdict
from collections.abc import Sequence

from layerwatch._hooks.layers import Weight
from layerwatch._hooks.schedule import Plan
from layerwatch._hooks.subscriptions import FinishUpdate, Scaling, WeightsHandler
from layerwatch._steps.moment import Moment
from layerwatch_proto.messages import RecordKind

UNSCALED = Scaling()


def hand_over(
    kind: RecordKind,
    weights: Sequence[Weight],
    plan: Plan,
    moment: Moment,
    scaling: Scaling = UNSCALED,
) -> list[FinishUpdate]:
    """Each handler gets all of its parameters at once. A tied one goes under its first layer."""
    chosen: dict[WeightsHandler, dict[int, Weight]] = defaultdict(dict)
    for weight in weights:
        for handler in plan.weights[weight.layer.sites[kind]]:
            chosen[handler].setdefault(id(weight.parameter), weight)
    results = [handler(list(own.values()), moment, scaling) for handler, own in chosen.items()]
    return [finish for finish in results if finish is not None]
