"""The course of each loss, which several detectors read."""

import re
from functools import lru_cache
from itertools import pairwise
from statistics import median
from typing import Literal

from msgspec import Struct

from layerwatch_proto.signals import LOSS
from layerwatch_server._alerting.finding import Plot

# The key of the signal `loss` among the logged ones, and of its findings.
TRUE_LOSS = "(loss)"
_MEMORY = 128
_LEVEL_VALUES = 24
_MOST_LOSSES = 32
_LOSS_WORDS = {"loss", "nll", "mse", "xent"}
_VALIDATION_WORDS = {"val", "valid", "validation", "eval", "test", "dev", "heldout"}
_NOT_A_LOSS_WORDS = {"best", "scale", "weight", "coef", "min", "max", "std", "var", "ratio", "time"}
_IDLE_WORDS = {"train", "training", "step", "batch", "total"}


@lru_cache(maxsize=4096)
def loss_kind(name: str) -> Literal["main", "other", "validation"] | None:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    if not words & _LOSS_WORDS or words & _NOT_A_LOSS_WORDS:
        return None
    if words & _VALIDATION_WORDS:
        return "validation"
    return "main" if words - _IDLE_WORDS == {"loss"} else "other"


class Loss(Struct):
    """The history of one loss: its start, its level, its best and its noise."""

    name: str
    count: int = 0
    # Where it began, where it has been of late, and the lowest that this level has been.
    first: float = 0.0
    level: float = 0.0
    best: float = 0.0
    # The standard deviation from one value to the next.
    noise: float = 0.0
    # The latest values, oldest first, and how far each lay above the level before it.
    values: list[float] = []
    excesses: list[float] = []

    @property
    def title(self) -> str:
        return "The loss" if self.name == TRUE_LOSS else f"`{self.name}`"

    @property
    def measure(self) -> str:
        return LOSS if self.name == TRUE_LOSS else self.name

    @property
    def plot(self) -> Plot:
        return Plot.of_signal(LOSS) if self.name == TRUE_LOSS else Plot.of_metric(self.name)

    @property
    def progress(self) -> float:
        return max(self.first - self.best, 0.0)

    def add(self, value: float, batch_share: float) -> None:
        self.excesses.append((value - self.level) * batch_share**0.5 if self.count else 0.0)
        self.values.append(value)
        del self.values[:-_MEMORY], self.excesses[:-_MEMORY]
        self.count += 1
        self.level = median(self.values[-_LEVEL_VALUES:])
        if self.count == 1:
            self.first = self.best = value
        elif self.count >= _LEVEL_VALUES // 2:
            self.best = min(self.best, self.level) if self.count > _LEVEL_VALUES else self.level
        if self.count % 8 == 0:
            # The median distance between two normal values is 0.95 deviations.
            self.noise = median(abs(b - a) for a, b in pairwise(self.values[-64:])) / 0.95


class Losses(Struct):
    """All of a stream's training losses, and which of them is the main one."""

    by_name: dict[str, Loss] = {}
    main_name: str | None = None

    @property
    def main(self) -> Loss | None:
        """The one that is called just that, or else the only one."""
        return None if self.main_name is None else self.by_name[self.main_name]

    def add(self, name: str, value: float, batch_share: float) -> None:
        if name not in self.by_name and len(self.by_name) < _MOST_LOSSES:
            self.by_name[name] = Loss(name)
        if name in self.by_name:
            self.by_name[name].add(value, batch_share)
            if self.by_name[name].count.bit_count() == 1:
                named = [each for each in self.by_name.values() if loss_kind(each.name) == "main"]
                chosen = named or [*self.by_name.values()][: len(self.by_name) == 1]
                self.main_name = max(chosen, key=lambda each: each.count).name if chosen else None
