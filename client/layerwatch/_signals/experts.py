"""Each router's load on its experts. It is read from the choice, so the experts may be fused."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from layerwatch._hooks.layers import Layer
from layerwatch._kernels import layouts
from layerwatch._recording.signal_log import Value
from layerwatch._signals.inner_calls import InnerCalls, names_in_forward
from layerwatch_proto.parts import Array
from layerwatch_proto.signals import EXPERT_LOAD

_NAMED = re.compile("Rout(er|ing)|Mo[eE]|Expert|Gate$|Gating|Switch")
_OF_ROUTERS = re.compile("expert|router", re.IGNORECASE)
_TOP = (torch.topk, Tensor.topk)
_MOST_TOKENS, _FEWEST_TOKENS, _MOST_EXPERTS = 2048, 16, 4096
# Up to so many experts each have a series of their own, with one reading in this many.
_MOST_NAMED, _EACH_EVERY = 256, 5


class ExpertLoad(InnerCalls):
    """Records, for each expert, the share of the tokens that are sent to it."""

    functions = frozenset({*_TOP, torch.argmax, Tensor.argmax, torch.max, Tensor.max})

    @cached_property
    def _readings(self) -> Counter[str]:
        """The sender's: how many each router has had."""
        return Counter()

    def is_likely(self, layer: Layer) -> bool:
        names = names_in_forward(layer)
        is_named = _NAMED.search(layer.module_type.__name__) or any(map(_OF_ROUTERS.search, names))
        # A block may leave the choice to another of its methods.
        chooses = not {"topk", "argmax", "max"}.isdisjoint(names) or (
            bool(layer.children) and "experts" in names
        )
        return bool(is_named) and chooses

    def read(
        self, layer: Layer, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> Tensor | None:
        scores, chosen = (
            args[0] if args else None,
            result[1] if isinstance(result, tuple) else result,
        )
        place, usual = (2, -1) if function in _TOP else (1, None)
        axis = args[place] if len(args) > place else kwargs.get("dim", usual)
        if scores is None or not (layouts.is_plain(scores) and scores.is_floating_point()):
            return None
        if scores.ndim < 2 or not isinstance(axis, int) or axis not in (-1, scores.ndim - 1):
            return None
        experts = scores.shape[-1]
        if (
            not 1 < experts <= _MOST_EXPERTS
            or (tokens := scores.numel() // experts) < _FEWEST_TOKENS
        ):
            return None
        # An odd stride does not keep to one place in each sequence.
        chosen = chosen.reshape(tokens, -1)[:: tokens // _MOST_TOKENS | 1]
        is_chosen = chosen[:, :, None] == torch.arange(experts, device=chosen.device)
        shares: Tensor = is_chosen.sum((0, 1)) / len(chosen)
        return shares

    def values(self, layer: str, vector: Array) -> Iterator[Value]:
        yield Value(EXPERT_LOAD, vector, layer)
        if self._readings[layer] % _EACH_EVERY == 0 and len(vector) <= _MOST_NAMED:
            for number, share in enumerate(vector.tolist()):
                yield Value(f"{EXPERT_LOAD}.{number}", share, layer)
        self._readings[layer] += 1
