"""Facts about gradients that their statistics cannot show: absent, unused or never cleared."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from layerwatch._base.notices import Notices
from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.optimizers import Optimizers
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Reporter, Scaling, Subscription, WeightsHandler
from layerwatch._steps.moment import Moment
from layerwatch._steps.tracker import StepTracker
from layerwatch._torch.compiler import never_compile_alone
from layerwatch._torch.modes import isolated
from layerwatch._torch.modules import is_flat
from layerwatch_proto.messages import (
    CARRIED_GRADIENT_PREFIX,
    NO_GRADIENT_PREFIX,
    UNOPTIMIZED_PREFIX,
)

_LARGEST_PROBE = 1 << 16


class GradientAudit:
    """Looks at each parameter's `grad` as the optimizer receives it, and reports what is amiss."""

    def __init__(
        self,
        root: Layer,
        selection: Selection,
        optimizers: Optimizers,
        steps: StepTracker,
        reporter: Reporter,
        notices: Notices,
    ) -> None:
        self._root = root
        self._selection = selection
        self._optimizers = optimizers
        self._steps = steps
        self._reporter = reporter
        self._notices = notices
        self._handles: list[RemovableHandle] = []
        # Whether each parameter that had no gradient at the last sample has still had none. By
        # name, since `swap_tensors` refuses a parameter that has a weak reference.
        self._gradientless: dict[tuple[Layer, str], bool] = {}

    def subscription(self, every: int) -> Subscription:
        return Subscription(
            every,
            every,
            weights=self._weights_of,
            follows_alerts=True,
            on_update=self._recheck_gradientless,
            on_step_end=self._watch_for_carry,
        )

    def _weights_of(self, site: Site) -> WeightsHandler | None:
        return self._audit if site.kind == "param_grad" and site in self._selection else None

    def _audit(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        optimized = self._optimizers.group_numbers()
        for layer, name, parameter, _ in () if moment.is_repeat else weights:
            if not (parameter.requires_grad and parameter.is_leaf) or is_flat(parameter):
                continue
            if id(parameter) not in optimized:
                if parameter.grad is not None:
                    self._reporter.fact(UNOPTIMIZED_PREFIX + name, 1.0, moment, layer)
            elif parameter.grad is None:
                if self._gradientless.get((layer, name), True):
                    self._reporter.fact(NO_GRADIENT_PREFIX + name, 1.0, moment, layer)
                self._gradientless[layer, name] = True

    def _recheck_gradientless(self) -> None:
        """A head that trains on odd steps would otherwise look, at every tenth, as if never."""
        for (layer, name), is_suspect in self._gradientless.items():
            parameter = dict(layer.own_parameters()).get(name) if is_suspect else None
            if parameter is not None and parameter.is_leaf and parameter.grad is not None:
                self._gradientless[layer, name] = False

    def _watch_for_carry(self, is_due: bool) -> None:
        """Report whether one parameter of each optimizer still holds a gradient at the next.

        Only then is it known: loops call `zero_grad` anywhere between a step and a backward pass.
        """
        while self._handles:
            self._handles.pop().remove()
        for number, member in enumerate(self._optimizers.members if is_due else ()):
            parameters = (each for group in member.groups[::-1] for each in group["params"][::-1])
            if (probe := next(filter(_can_probe, parameters), None)) is not None:
                hook = partial(self._on_gradient, f"{CARRIED_GRADIENT_PREFIX}{number}", probe)
                self._handles.append(probe.register_hook(unserializable_hook(hook)))

    @never_compile_alone
    def _on_gradient(self, fact: str, parameter: Tensor, arriving: Tensor) -> None:
        try:
            held, moment = parameter.grad, self._steps.moment(self._root.phase)
            if held is None:
                self._reporter.fact(fact, 0.0, moment)
            elif type(held) is Tensor and held.layout is torch.strided:
                with isolated():
                    is_held = held.any()
                self._reporter.fact(fact, is_held, moment)
        except Exception as error:
            self._notices.internal_error(error)


def _can_probe(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and not is_flat(parameter)
    return is_plain and parameter.requires_grad and 0 < parameter.numel() <= _LARGEST_PROBE
