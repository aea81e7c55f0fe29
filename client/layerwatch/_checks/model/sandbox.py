"""Lets a model run, and then puts it and the random generators back as they were.

The modules stay the same objects, since closures may refer to them. Their tensors are copies.
"""

import copy
import operator
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layerwatch._hooks.passes import earlier_hooks_muted
from layerwatch._torch.modules import ScriptModule

# A module's attributes, a container among them, and one inside that.
_DEEPEST = 3


@contextmanager
def sandboxed(model: nn.Module) -> Iterator[nn.Module]:
    tensors = (*model.parameters(), *model.buffers())
    gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.random.fork_rng(sorted(gpus), device_type="cuda"))
        undo.enter_context(earlier_hooks_muted())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(torch.inference_mode(False))
        # Autocast must not keep its casts of the copies.
        undo.callback(torch.clear_autocast_cache)
        yield _Copier(undo).stand_in(model, 0)


class _Copier:
    """Puts copies in the place of a model's tensors, and notes how to undo that."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        # By id, so that tied weights stay tied.
        self._copies: dict[int, Any] = {}

    def stand_in(self, value: Any, depth: int) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Parameter):
            return copy.deepcopy(value, self._copies)
        if isinstance(value, ScriptModule):
            scripted = copy.deepcopy(value, self._copies)
            # Its parameters come as results of `clone`, which would pass their gradients on.
            for parameter in (each for each in scripted.parameters() if each.requires_grad):
                parameter.detach_().requires_grad_()
            return scripted
        if isinstance(value, Tensor):
            wants_gradient = value.is_leaf and value.requires_grad
            self._copies[id(value)] = value.detach().clone().requires_grad_(wants_gradient)
            return self._copies[id(value)]
        if type(value) is tuple and depth < _DEEPEST:
            members = tuple(self.stand_in(member, depth + 1) for member in value)
            return value if all(map(operator.is_, members, value)) else members
        if isinstance(value, nn.Module):
            self._copies[id(value)] = value
            # A lazy module changes its class.
            self._undo.callback(object.__setattr__, value, "__class__", type(value))
            self.stand_in(vars(value), 0)
        elif isinstance(value, dict | list | set) and depth < _DEEPEST:
            self._copies[id(value)] = value
            self._lend(value, depth)
        return value

    def _lend(self, container: dict[Any, Any] | list[Any] | set[Any], depth: int) -> None:
        members = list(container.items() if isinstance(container, dict) else container)
        self._undo.callback(_refill, container, members)
        if not isinstance(container, set):
            for key, member in members if isinstance(container, dict) else enumerate(members):
                if (other := self.stand_in(member, depth + 1)) is not member:
                    container[key] = other


def _refill(container: Any, members: list[Any]) -> None:
    """Only if it has changed, since some subclasses are read-only."""
    if isinstance(container, dict):
        now, then = (
            [id(x) for pair in each for x in pair] for each in (container.items(), members)
        )
    else:
        now, then = list(map(id, container)), list(map(id, members))
    if now != then:
        container.clear()
        if isinstance(container, dict):
            container.update(dict(members))
        else:
            (container.extend if isinstance(container, list) else container.update)(members)
