"""A detector's state with a column for each site or weight, of which more may appear."""

from typing import Any

import numpy as np
from msgspec import Struct, field

from layerwatch_proto.parts import Array

_DEPTH = 8


def widened(values: Array, width: int, fill: float = np.nan) -> Array:
    """With a column for each site or weight that has since appeared."""
    missing = width - values.shape[-1]
    if missing <= 0:
        return values
    return np.concatenate([values, np.full((*values.shape[:-1], missing), fill, values.dtype)], -1)


def empty() -> Any:
    return field(default_factory=lambda: np.zeros(0))


class RecentValues(Struct):
    """Each column's last few values. `low` and `high` are NaN until it has a full set."""

    values: Array = field(default_factory=lambda: np.zeros((_DEPTH, 0)))

    def fit(self, width: int) -> "RecentValues":
        self.values = widened(self.values, width)
        return self

    @property
    def low(self) -> Array:
        found: Array = self.values.min(axis=0)
        return found

    @property
    def high(self) -> Array:
        found: Array = self.values.max(axis=0)
        return found

    @property
    def last(self) -> Array:
        found: Array = self.values[-1]
        return found

    def add(self, values: Array, where: Array) -> None:
        if where.any():
            self.values = np.where(
                where, np.concatenate([self.values[1:], values[None]]), self.values
            )

    def forget(self, where: Array) -> None:
        if where.any():
            self.values = np.where(where, np.nan, self.values)
