"""The trainings that the launcher has found in plain loops, and which of them are at work."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer

from layerwatch import Run
from layerwatch._base.notices import guarded
from layerwatch._hooks import any_optimizer
from layerwatch._launcher import models
from layerwatch._launcher.runs import Runs
from layerwatch._torch.modules import unwrapped_fully

# A training that has stood still for so long, while another has stepped, counts as finished.
_IDLE_SECONDS = 20.0


@dataclass(eq=False)
class _Training:
    """One run, and what it takes to begin it again. It keeps nothing of the program's alive."""

    run: Run
    roots: dict[str, weakref.ref[nn.Module]]
    optimizers: list[weakref.ref[Optimizer]]
    config: dict[str, Any]
    stepped_at: float = field(default_factory=time.monotonic)

    @property
    def parameter_ids(self) -> set[int]:
        alive = [model for each in self.roots.values() if (model := each()) is not None]
        return set().union(*map(models.parameter_ids, alive))


class Trainings:
    """Begins their runs, and ends one that a sweep has left behind, until that steps again."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._all: list[_Training] = []
        self._by_optimizer = weakref.WeakKeyDictionary[Optimizer, _Training]()
        self._checked_at = 0.0

    def begin(self, roots: Sequence[nn.Module], optimizers: Sequence[Optimizer], step: int) -> None:
        named = models.named(roots) if len(roots) > 1 else {"": roots[0]}
        found = {"start_step": self._runs.options.get("start_step", 0) + step}
        run = self._runs.begin(named, list(optimizers), found, _described(named, optimizers))
        if run is None:
            return
        if not self._all:
            any_optimizer.listen(self)
        references = {name: weakref.ref(unwrapped_fully(each)) for name, each in named.items()}
        training = _Training(run, references, [], self._runs.latest_config)
        self._all.append(training)
        for optimizer in optimizers:
            self._join(training, optimizer)

    def adopt(self, optimizer: Optimizer, ids: set[int]) -> bool:
        """False unless it trains a model that has a run, which then follows it by itself."""
        for training in self._all:
            if training.optimizers and not training.run._is_closed and ids & training.parameter_ids:
                self._join(training, optimizer)
                return True
        return False

    def before_any_step(self, optimizer: Optimizer) -> None:
        """Nothing is known before the step."""

    @guarded
    def after_any_step(self, optimizer: Optimizer) -> None:
        if (own := self._by_optimizer.get(optimizer)) is None or self._runs.is_left_alone:
            return
        now = own.stepped_at = time.monotonic()
        if own.run._has_ended and not own.run._is_closed:
            self._resume(own)
        self._runs.note_step(own.run)
        if now > self._checked_at + _IDLE_SECONDS / 4:
            self._checked_at = now
            for each in self._all:
                if now > each.stepped_at + _IDLE_SECONDS and each.optimizers:
                    each.run._finish_as_abandoned()
            self._all = [x for x in self._all if x.run._capture.has_model or not x.run._has_ended]

    def _join(self, training: _Training, optimizer: Optimizer) -> None:
        training.optimizers.append(weakref.ref(optimizer))
        self._by_optimizer[optimizer] = training

    def _resume(self, training: _Training) -> None:
        """The step that has just been taken went unseen."""
        earlier = training.run
        place = {"id": earlier.id, "name": earlier.name, "start_step": earlier.step + 2}
        roots = {name: each() for name, each in training.roots.items()}
        optimizers = [found for each in training.optimizers if (found := each()) is not None]
        earlier.close()
        resumed = self._runs.resume(roots, optimizers, place | {"config": training.config})
        training.run = resumed or earlier


def _described(named: dict[str, nn.Module], optimizers: Sequence[Optimizer]) -> str:
    names = [name or type(unwrapped_fully(each)).__name__ for name, each in named.items()]
    kinds = dict.fromkeys(type(each).__name__ for each in optimizers)
    return f"{', '.join(names)} with {', '.join(kinds) or 'no optimizer'}"
