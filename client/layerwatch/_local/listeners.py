"""Hands each step's records to the user's functions, on a thread of their own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from layerwatch._base.notices import Notices, one_line
from layerwatch._base.whole_steps import WholeSteps
from layerwatch._base.worker import Worker
from layerwatch_proto.fields import public_fields
from layerwatch_proto.merge import run_starts
from layerwatch_proto.messages import Series
from layerwatch_proto.parts import Parts

Listener = Callable[[list[dict[str, Any]]], object]


class Listeners:
    """The user's listeners, and the steps that wait for them."""

    def __init__(
        self,
        listeners: Sequence[Listener],
        series: Sequence[Series],
        rank: int,
        queue_bytes: int,
        notices: Notices,
    ) -> None:
        self._listeners = listeners
        self._series = series
        self._rank = rank
        self._notices = notices
        self._whole = WholeSteps()
        self._worker = Worker("layerwatch-listeners", queue_bytes)
        self._dropped = 0

    def add(self, parts: Parts, is_flush: bool) -> None:
        if not self._listeners or not len(parts := self._whole.add(parts, also_open=is_flush)):
            return
        numbers, owners = np.unique(parts.rows["series"], return_inverse=True)
        is_record = np.array([self._series[each].kind != "state" for each in numbers.tolist()])
        if not len(parts := parts.take(np.flatnonzero(is_record[owners]))):
            return
        size = parts.rows.nbytes + parts.buckets.nbytes
        if not self._worker.submit(partial(self._deliver, parts), size):
            self._dropped += len(parts)
            step = parts.rows["step"].min()
            self._notices.warn(
                "slow", f"the listeners are too slow, and miss records from step {step}"
            )

    def wait(self, deadline: float | None) -> bool:
        return self._worker.wait(deadline)

    def then(self, function: Callable[[], None]) -> None:
        """Call it once every listener has had everything so far."""
        self._worker.submit(partial(self._guarded, "between steps", function), 0)

    def close(self, deadline: float) -> None:
        if not self.wait(deadline):
            self._notices.warn("late", "the run closed before its listeners had caught up")
        if self._dropped:
            self._notices.warn("missed", f"the listeners missed {self._dropped} records")

    def _deliver(self, parts: Parts) -> None:
        order = np.argsort(parts.rows["step"], kind="stable")
        for index in np.split(order, run_starts(parts.rows["step"][order])[1:]):
            records = [
                record | {"rank": self._rank}
                for record in public_fields(parts.take(index), self._series)
            ]
            for number, listener in enumerate(self._listeners):
                # Each has copies, which it may keep and change.
                self._guarded(number, listener, [dict(record) for record in records])

    def _guarded(self, topic: object, function: Callable[..., object], *arguments: Any) -> None:
        try:
            function(*arguments)
        # Even `sys.exit` would end only this thread, and with it all later records.
        except BaseException as error:
            name = getattr(function, "__name__", type(function).__name__)
            said = f"the listener `{name}` failed: {type(error).__name__}: {error}"
            self._notices.warn(f"listener {topic}", one_line(said))
