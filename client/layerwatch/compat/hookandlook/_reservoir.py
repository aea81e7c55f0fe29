"""A uniform sample of batches, with the rows of their inputs and of their outputs."""

import bisect
import random
import secrets
from typing import Any

Row = dict[str, Any]
# Of the inputs, and of the outputs.
_Sides = tuple[list[Row], list[Row]]


class Reservoir:
    """Each batch draws a lot, and the lowest stay, until one side's rows fill it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._salt = secrets.token_hex()
        self._lowest_evicted = 1.0
        self._ranking: list[tuple[float, int]] = []
        self._batches: dict[int, _Sides] = {}
        self._rows = [0, 0]

    def add(self, batch: int, is_output: bool, rows: list[Row]) -> None:
        if batch not in self._batches:
            self._evict()
            # Calls on several threads overlap, so a batch must draw the same lot each time.
            lot = random.Random(f"{self._salt} {batch}").random()
            if lot < self._lowest_evicted:
                self._batches[batch] = [], []
                bisect.insort(self._ranking, (lot, batch))
        if sides := self._batches.get(batch):
            taken = rows[: self._size - len(sides[is_output])]
            sides[is_output].extend({**row, "batch_id": batch} for row in taken)
            self._rows[is_output] += len(taken)

    def rows(self, is_output: bool) -> list[Row]:
        """By batch. The one that fills it may lack some of its rows."""
        found: _Sides = ([], [])
        for _, batch in self._ranking:
            if max(map(len, found)) < self._size:
                for side, rows in zip(found, self._batches[batch], strict=True):
                    side.extend(rows)
        return sorted(found[is_output][: self._size], key=lambda row: row["batch_id"])

    def _evict(self) -> None:
        while self._ranking:
            last = self._batches[self._ranking[-1][1]]
            left = [count - len(side) for count, side in zip(self._rows, last, strict=True)]
            if max(left) < self._size and len(self._ranking) <= self._size:
                return
            self._lowest_evicted, batch = self._ranking.pop()
            del self._batches[batch]
            self._rows = left
