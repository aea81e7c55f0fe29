"""How far Adam's second moment underestimates the squared gradient, which heralds loss spikes."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from layerwatch._hooks.layers import Site, Weight
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Scaling, Subscription, WeightsHandler
from layerwatch._kernels import layouts
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.signal_log import SignalLog, Value, number_in
from layerwatch._steps.moment import Moment
from layerwatch_proto.signals import ADAM_RATIO

_MOST_WEIGHTS = 32


class _Moments(NamedTuple):
    """A weight's gradient, and what Adam has for it before the update."""

    layer: str
    gradient: Tensor
    second: Tensor
    step: Tensor
    beta: float
    epsilon: float


class AdamRatio:
    """The root mean of each squared gradient over its second moment, once that has taken it in.

    It is 1 while the moment is up to date. A sample of evenly spread weight matrices gives it.
    """

    def __init__(self, log: SignalLog, optimizers: Optimizers, selection: Selection) -> None:
        self._log = log
        self._optimizers = optimizers
        self._selection = selection

    def subscription(self, every: int) -> Subscription:
        return Subscription(every, every, weights=self._weights_of, reaches_layers=False)

    def _weights_of(self, site: Site) -> WeightsHandler | None:
        is_wanted = site.kind == "param_grad" and self._selection.has_signals_at(site.layer)
        return self._read if is_wanted else None

    def _read(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        found = [] if moment.is_repeat else list(self._moments(weights))
        if not (found := found[:: len(found) // (_MOST_WEIGHTS + 1) + 1]):
            return
        log, picks, sizes = self._log, [], []
        with log.lock:
            for tensors in zip(*(each[1:4] for each in found), strict=True):
                taken = log.reducer.snapshot(tensors, lambda *_: None)
                if len(taken) != 1 or len(taken[0].owners) != len(found) or taken[0].values is None:
                    return
                picks.append(log.reducer.keep(taken[0].values, taken[0].device))
                sizes.append(taken[0].sizes)
            scale = None if scaling.loss_scale is None else log.recorder.measure(scaling.loss_scale)
            facts = [(each.layer, each.beta, each.epsilon) for each in found]
            log.add(moment, partial(_ratios, facts, sizes[0], picks, scale))

    def _moments(self, weights: Sequence[Weight]) -> Iterator[_Moments]:
        layers = {id(each.parameter): each.layer.name for each in weights}
        for member in self._optimizers.members:
            states = getattr(member.optimizer(), "state", {})
            for group in member.groups:
                betas, epsilon = group.get("betas", ()), group.get("eps")
                if len(betas) != 2 or not isinstance(betas[1], float) or type(epsilon) is not float:
                    continue
                for each in group["params"]:
                    state = states.get(each, {}) if each.ndim > 1 and id(each) in layers else {}
                    own: tuple[Any, Any, Any] = (
                        each.grad,
                        state.get("exp_avg_sq"),
                        state.get("step"),
                    )
                    is_plain = all(isinstance(x, Tensor) and layouts.is_plain(x) for x in own)
                    if is_plain and (own[0].shape, own[0].stride()) == (
                        own[1].shape,
                        own[1].stride(),
                    ):
                        yield _Moments(layers[id(each)], *own, betas[1], epsilon)


def _ratios(
    facts: list[tuple[str, float, float]],
    sizes: list[int],
    picks: list[int],
    scale: list[int] | None,
    table: RowTable,
) -> Iterator[Value]:
    gradients, seconds, steps = (table.picked(each).astype(np.float64) for each in picks)
    divisor, cuts = 1.0 if scale is None else number_in(table, scale[0]), np.cumsum(sizes)[:-1]
    with np.errstate(all="ignore"):
        own = zip(np.split((gradients / divisor) ** 2, cuts), np.split(seconds, cuts), strict=True)
        for (layer, beta, epsilon), (square, second), step in zip(facts, own, steps, strict=True):
            estimate = (beta * second + (1 - beta) * square) / (1 - beta ** (step + 1))
            ratio = float(np.sqrt(np.mean(square / np.maximum(estimate, epsilon**2))))
            if np.isfinite(ratio):
                yield Value(ADAM_RATIO, ratio, layer)
