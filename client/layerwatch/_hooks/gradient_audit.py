"""Facts about gradients that their statistics cannot show: absent, unused or never cleared."""

from collections.abc import Callable, Iterator, Sequence, Set
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from layerwatch._base.notices import Notices
from layerwatch._hooks.layers import Layer, Weight, is_flat
from layerwatch_proto.messages import (
    CARRIED_GRADIENT_PREFIX,
    NO_GRADIENT_PREFIX,
    UNOPTIMIZED_PREFIX,
)

_LARGEST_PROBE = 1 << 16


class GradientAudit:
    def __init__(self, report: Callable[[str, float | Tensor], None], notices: Notices) -> None:
        self._report = report
        self._notices = notices
        self._handles: list[RemovableHandle] = []
        # Whether each parameter that had no gradient at the last sample has still had none.
        self._gradientless = WeakIdKeyDictionary()
        self._has_suspects = False

    def facts(self, weights: Sequence[Weight], optimized: Set[int]) -> Iterator[tuple[Layer, str]]:
        for layer, name, parameter in weights:
            if not (parameter.requires_grad and parameter.is_leaf) or is_flat(parameter):
                continue
            if id(parameter) not in optimized:
                if parameter.grad is not None:
                    yield layer, UNOPTIMIZED_PREFIX + name
            elif parameter.grad is None:
                if self._gradientless.get(parameter, True):
                    yield layer, NO_GRADIENT_PREFIX + name
                self._gradientless[parameter] = self._has_suspects = True

    def recheck_gradientless(self) -> None:
        """A head that trains on odd steps would otherwise look, at every tenth, as if never."""
        if self._has_suspects:
            for parameter in [each for each in self._gradientless if each.grad is not None]:
                self._gradientless[parameter] = False

    def watch_for_carry(self, optimizers: Sequence[Optimizer]) -> None:
        """Report whether one parameter of each still holds a gradient when the next arrives.

        Only then is it known: loops call `zero_grad` anywhere between a step and a backward pass.
        """
        for number, optimizer in enumerate(optimizers):
            parameters = (
                each for group in optimizer.param_groups[::-1] for each in group["params"][::-1]
            )
            if (probe := next(filter(_can_probe, parameters), None)) is not None:
                hook = partial(self._on_gradient, f"{CARRIED_GRADIENT_PREFIX}{number}", probe)
                self._handles.append(probe.register_hook(unserializable_hook(hook)))

    def stop_watching_for_carry(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _on_gradient(self, fact: str, parameter: Tensor, arriving: Tensor) -> None:
        try:
            held = parameter.grad
            if held is None:
                self._report(fact, 0.0)
            elif type(held) is Tensor and held.layout is torch.strided:
                with torch._C._DisableTorchDispatch(), torch.no_grad():
                    self._report(fact, held.any())
        except Exception as error:
            self._notices.internal_error(error)


def _can_probe(parameter: Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and not is_flat(parameter)
    return is_plain and parameter.requires_grad and 0 < parameter.numel() <= _LARGEST_PROBE
