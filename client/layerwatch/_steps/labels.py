"""What `run.label` was given, for the calls inside its block."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

# The labels of some rows. Those on a device are not read, since that would wait.
RowLabels = list[Any] | Tensor


@dataclass(eq=False)
class Labels:
    """One label for a whole call, or one for each row of a step or of a micro-batch."""

    text: str | None = None
    rows: RowLabels | None = None
    # Earlier micro-batches have had this many.
    _used: int = 0

    @staticmethod
    def of_rows(given: object) -> "Labels":
        """A list, tuple, array or tensor has one for each row. Anything else labels them all."""
        if isinstance(given, Tensor) and given.ndim == 1 and _can_wait(given):
            return Labels(rows=given.detach())
        values = _plain(given)
        if isinstance(values, list | tuple | range):
            is_simple = set(map(type, values)) <= {int, str}
            return Labels(rows=list(values) if is_simple else [str(_plain(v)) for v in values])
        return Labels(text=str(values))

    def take(self, count: int) -> RowLabels | None:
        """Those of the next micro-batch, or None if their number does not fit its rows."""
        if self.rows is None:
            return [self.text] * count
        # The model may go over the same rows again, as it does in a closure.
        first = self._used % len(self.rows) if len(self.rows) else 0
        if first + count > len(self.rows):
            return None
        self._used = first + count
        return self.rows[first : first + count]


def _can_wait(labels: Tensor) -> bool:
    return not (labels.is_cpu or labels.is_floating_point())


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


current_labels: ContextVar[Labels | None] = ContextVar("layerwatch_labels", default=None)
