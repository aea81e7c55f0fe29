"""Decides whether a module's call begins a training, and which models and optimizers are its."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from layerwatch._launcher import models
from layerwatch._launcher.models import parameter_ids
from layerwatch._launcher.runs import Runs
from layerwatch._launcher.trainings import Trainings
from layerwatch._torch.modes import is_only_tracing
from layerwatch._torch.modules import unwrapped_fully
from layerwatch._torch.private import is_called_from

# Their passes are no training, or one that a callback watches.
_OTHER_CALLERS = (
    ("layerwatch._checks.model.check", "check_model"),
    ("transformers.trainer", "train"),
    ("lightning.pytorch.trainer.trainer", "_run"),
    ("pytorch_lightning.trainer.trainer", "_run"),
)


class _Unowned(NamedTuple):
    """A model that `backward` has reached, and that no optimizer holds a parameter of."""

    roots: list[weakref.ref[nn.Module]]
    step: int


class Search:
    """Matches the waiting optimizers with models. The thread that trains uses it."""

    def __init__(self, runs: Runs, waiting: MutableMapping[Optimizer, set[int]]) -> None:
        self._runs = runs
        self._waiting = waiting
        self._trainings = Trainings(runs)
        # Whether each of the waiting optimizers is known to have a model.
        self._are_owned = False
        # Optimizers of tensors that no module has, such as master copies.
        self._strays = weakref.WeakKeyDictionary[Optimizer, None]()
        self._unowned: _Unowned | None = None
        # The ids of the modules that hold none of their parameters.
        self._passed_over = weakref.WeakValueDictionary[int, nn.Module]()

    def forget(self) -> None:
        """There is another optimizer."""
        self._are_owned = False
        self._passed_over.clear()

    def before_call(self, module: nn.Module | None) -> bool:
        """Whether there is nothing more to wait for."""
        if self._runs.options.get("mode") == "serve":
            return module is not None and self._serve(module)
        if self._unowned is not None:
            self._begin_unowned(self._unowned)
        is_compiled = module is None or unwrapped_fully(module) is not module
        if not self._waiting or get_worker_info() is not None:
            return True
        if id(module) in self._passed_over or not (torch.is_grad_enabled() or is_compiled):
            return False
        if any(is_called_from(*each) for each in _OTHER_CALLERS):
            self._waiting.clear()
        elif not is_only_tracing():
            self._match(module)
        return not self._waiting

    def after_backward(self, loss: Tensor, step: int) -> None:
        roots = models.owners(set(map(id, _leaves(loss))), models.outermost_modules())
        if roots and not any(is_called_from(*each) for each in _OTHER_CALLERS):
            self._unowned = _Unowned(list(map(weakref.ref, roots)), step)

    def _match(self, module: nn.Module | None) -> None:
        for optimizer, ids in list(self._waiting.items()):
            if self._trainings.adopt(optimizer, ids):
                del self._waiting[optimizer]
        own = set().union(*self._waiting.values()) if module is None else parameter_ids(module)
        first = [each for each, ids in self._waiting.items() if ids & own]
        if not first and module is not None:
            self._passed_over[id(module)] = module
            if self._are_owned:
                return
        if self._waiting:
            self._begin(module, first)

    def _begin(self, called: nn.Module | None, first: list[Optimizer]) -> None:
        candidates = models.outermost_modules([] if called is None else [called])
        roots = {each: models.owners(ids, candidates) for each, ids in self._waiting.items()}
        self._are_owned = True
        for optimizer in [each for each, own in roots.items() if not own]:
            self._strays[optimizer] = None
            del self._waiting[optimizer], roots[optimizer]
        if not (first := [each for each in first if each in roots]):
            return
        everyone = list({id(root): root for own in roots.values() for root in own}.values())
        # A sweep may make all of its models before it trains the first.
        tasks = [[models.task_of(root) for root in own] for own in roots.values()]
        is_sweep = len(everyone) > len(tasks[0]) and all(each == tasks[0] for each in tasks)
        chosen = first if is_sweep else list(roots)
        wanted = set().union(*(self._waiting.pop(each) for each in chosen))
        held = wanted & set().union(*map(parameter_ids, everyone))
        # What holds it may be no model, but a loss or a keeper of averages.
        if called is not None and held <= parameter_ids(called):
            self._trainings.begin([called], chosen, 0)
        else:
            self._trainings.begin(models.owners(wanted, everyone), chosen, 0)

    def _begin_unowned(self, unowned: _Unowned) -> None:
        self._unowned = None
        if roots := [root for each in unowned.roots if (root := each()) is not None]:
            self._trainings.begin(roots, list(self._strays), unowned.step)

    def _serve(self, module: nn.Module) -> bool:
        if is_only_tracing() or not parameter_ids(module):
            return False
        self._runs.begin(module, None, {}, f"the calls of {type(unwrapped_fully(module)).__name__}")
        return True


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting: list[Any] = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                yield node.variable
            waiting += [following for following, _ in node.next_functions]
