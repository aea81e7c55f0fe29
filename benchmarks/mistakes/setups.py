"""The list of trainings, to which each stack's file adds its own."""

import random
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import layerwatch

STEPS = 400


@dataclass(frozen=True)
class Job:
    """What a training is given."""

    # For `watch` or a callback.
    options: dict
    seed: int
    steps: int = STEPS


@dataclass(frozen=True)
class Setup:
    """One training: a healthy one, or one with a mistake and the detector that names it."""

    stack: str
    name: str
    train: Callable[[Job], layerwatch.Run]
    rule: str | None
    # No detector's defaults were chosen by looking at it.
    is_held_out: bool

    def __str__(self) -> str:
        return f"{self.stack}: {self.name}"

    def run(self, seed: int = 0, steps: int = STEPS, **options: object) -> str:
        """The run's id."""
        seed = zlib.crc32(f"{self} {seed}".encode()) >> 1
        for start in (random.seed, np.random.seed, torch.manual_seed):
            start(seed)
        run = self.train(Job(options | {"name": str(self)}, seed, steps))
        run.close()
        return run.id


SETUPS: dict[str, Setup] = {}


def stack(title: str, train: Callable[..., layerwatch.Run], is_held_out: bool = False) -> Callable:
    """Gives a function that adds a set-up by its name, its detector and what it changes."""

    def add(name: str, rule: str | None = None, /, **changes: object) -> None:
        setup = Setup(title, name, partial(train, **changes), rule, is_held_out)
        SETUPS[str(setup)] = setup

    return add
