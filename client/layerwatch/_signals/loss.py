"""The true loss: what the program calls `backward` on, whether it logs that or not."""

import math
from collections.abc import Iterator
from functools import partial

from layerwatch._hooks.subscriptions import Backward, StepListener, Subscription
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.buffer import RowTable
from layerwatch._recording.signal_log import SignalLog, Value, number_in
from layerwatch._steps.moment import Moment
from layerwatch_proto.signals import LOSS


class TrueLoss(StepListener):
    """Adds up the losses that lead to one update, as their gradients add up."""

    def __init__(self, log: SignalLog) -> None:
        self._log = log
        self._terms = 0
        self._has_updated = False
        # The sender's: the sum so far, and its number of terms.
        self._sum, self._summed = 0.0, 0

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        log, is_first = self._log, not self._terms
        self._terms += 1
        with log.lock:
            try:
                row = log.reducer.measure(backward.loss)[0]
            except UnmeasurableError:
                return
            scale = log.scale_row(backward.scale)
            log.add(backward.moment, partial(self._add, row, scale, is_first))

    def update_began(self, moment: Moment) -> None:
        self._has_updated = True
        self._record(moment)

    def step_ended(self, moment: Moment) -> None:
        # What follows an update within its step is an optimizer's own search, as in L-BFGS.
        if not self._has_updated:
            self._record(moment)
        self._terms, self._has_updated = 0, False

    def _record(self, moment: Moment) -> None:
        terms, self._terms = self._terms, 0
        if terms:
            self._log.add(moment, partial(self._total, terms))

    def _add(self, row: int, scale: int | None, is_first: bool, table: RowTable) -> list[Value]:
        if is_first:
            self._sum, self._summed = 0.0, 0
        value, divisor = number_in(table, row), 1.0 if scale is None else number_in(table, scale)
        # A scaled loss may overflow by design, and a scale may have fallen to zero.
        if divisor > 0 and (scale is None or not math.isinf(value)):
            self._sum, self._summed = self._sum + value / divisor, self._summed + 1
        return []

    def _total(self, terms: int, table: RowTable) -> Iterator[Value]:
        summed, self._summed = self._summed, 0
        if summed == terms:
            yield Value(LOSS, self._sum)
