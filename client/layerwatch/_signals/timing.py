"""How long a step takes, and how much of that the model spends waiting for its data."""

from collections import deque
from typing import Any

import torch

from layerwatch._base.stopwatch import now
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.subscriptions import Backward, StepListener, Subscription
from layerwatch._recording.signal_log import SignalLog, Value, fact
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import call_after_reduction
from layerwatch._torch.compiler import never_compile_alone
from layerwatch_proto.signals import LEAD_SECONDS, STEP_SECONDS, WAIT_SECONDS

# A time on the host, or an event on a GPU. None where neither would be the device's.
_Mark = Any
_MOST_STRETCHES = 256


class Timing(StepListener):
    """A wait runs from an update, or from a backward pass, until the model is called again.

    On a GPU it is timed there, since the host also waits whenever it reads a result.
    """

    def __init__(self, log: SignalLog, tree: LayerTree, has_peers: bool) -> None:
        self._log = log
        self._tree = tree
        # A pipeline's stages wait for each other by design, which cannot be told from other waits.
        self._is_stage = tree.is_stage
        self._has_peers = has_peers and not self._is_stage
        self._device = torch.device("cpu")
        self._began: float | None = None
        self._beginning: _Mark = None
        self._idle_since: _Mark = None
        self._waits: deque[tuple[_Mark, _Mark]] = deque(maxlen=_MOST_STRETCHES)
        self._leads: deque[tuple[_Mark, _Mark]] = deque(maxlen=_MOST_STRETCHES)
        self._backwards = 0
        self._accumulates = True

    def subscription(self) -> Subscription:
        return Subscription(1, 1, reaches_layers=False, listener=self)

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        if self._began is None and has_gradients:
            self._began, self._device = now(), self._tree.device()
        if self._idle_since is not None and not self._is_stage:
            self._waits.append((self._idle_since, self._mark()))
            self._idle_since = None

    def backward_began(self, backward: Backward, is_due: bool) -> None:
        if self._has_peers and self._beginning is not None and not self._backwards:
            self._leads.append((self._beginning, self._mark()))
        self._backwards += 1
        if self._accumulates:
            call_after_reduction(self._rest)

    def update_began(self, moment: Moment) -> None:
        self._idle_since = None

    def step_ended(self, moment: Moment) -> None:
        began, self._began = self._began, now()
        values = [] if began is None else [Value(STEP_SECONDS, self._began - began)]
        self._beginning = self._idle_since = self._mark()
        if self._waits and self._beginning is not None:
            # A GPU that has yet to reach a pass had work left when that was queued.
            waited = sum(_seconds(*each) or 0.0 for each in self._waits)
            values.append(Value(WAIT_SECONDS, waited))
            self._waits.clear()
        while self._leads and self._beginning and (lead := _seconds(*self._leads[0])) is not None:
            values.append(fact(LEAD_SECONDS, lead))
            self._leads.popleft()
        self._accumulates, self._backwards = self._backwards > 1, 0
        self._log.add(moment, *values)

    def close(self) -> None:
        """A forked process must not be the one that frees an event."""
        self._beginning = self._idle_since = None
        self._waits.clear()
        self._leads.clear()

    @never_compile_alone
    def _rest(self) -> None:
        self._idle_since = self._mark()

    @never_compile_alone
    def _mark(self) -> _Mark:
        if self._device.type == "cpu":
            return now()
        if self._device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return None
        return torch.cuda.current_stream(self._device).record_event(
            torch.cuda.Event(enable_timing=True)
        )


def _seconds(start: _Mark, end: _Mark) -> float | None:
    """None until the device has passed both."""
    if end is None or type(start) is not type(end):
        return 0.0
    if isinstance(end, float):
        return float(end - start)
    return start.elapsed_time(end) / 1000 if start.query() and end.query() else None
