"""Taps on a model without a run: no recorder, no thread, and no effect on a run that it has."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from layerwatch._base.notices import Notices, deliberate
from layerwatch._checks.tap import Host, Seen, Tap, unobtrusive
from layerwatch._checks.target import CALL_KINDS, TENSOR_KINDS, Target, Where
from layerwatch._hooks.calls import Call
from layerwatch._hooks.capture import Capture
from layerwatch._hooks.layers import find_layers
from layerwatch._hooks.loss_scale import LossScale
from layerwatch._hooks.observer import Subscription
from layerwatch._hooks.schedule import Schedule
from layerwatch._hooks.selection import Patterns
from layerwatch._hooks.timeline_of_calls import TimelineOfCalls
from layerwatch._kernels.pieces import UnmeasurableError


class Attachment:
    """Add taps, and then `attach`. Every call of the model is a step."""

    def __init__(self, model: nn.Module) -> None:
        self.layers = find_layers(model)
        self._host = Host(self.layers, LossScale(None), Notices())
        self._subscriptions: list[Subscription] = []
        self._capture: Capture | None = None

    def tap(
        self,
        kinds: str | Iterable[str],
        layers: Patterns | None,
        function: Callable[..., object],
        every: int = 1,
    ) -> None:
        """The function takes what the `Tap` method of that kind does, and may raise."""
        where = Where.checked((*TENSOR_KINDS, *CALL_KINDS), kinds=kinds, layers=layers)
        tap = _Forwarder(self._host, Target(self.layers, where), function)
        self._subscriptions.append(tap.subscription(every))

    def before(
        self, layers: Patterns | None, function: Callable[[Call], object], every: int = 1
    ) -> None:
        """Call the function as each of these layers is about to run."""
        where = Where.checked(CALL_KINDS, kinds="forward", layers=layers)
        tap = _Announcer(self._host, Target(self.layers, where), function)
        self._subscriptions.append(tap.subscription(every))

    def attach(self, first_step: int = 0) -> None:
        host, schedule = self._host, Schedule(self._subscriptions)
        basics = (self.layers, schedule, first_step, host.loss_scale, host.stopwatch)
        timeline = TimelineOfCalls(*basics, notices=host.notices)
        self._capture = Capture(self.layers, timeline, host.notices)

    def detach(self) -> None:
        capture, self._capture = self._capture, None
        if capture is not None:
            capture.unhook()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.attach()
        try:
            yield
        finally:
            self.detach()


class _Forwarder(Tap):
    def __init__(self, host: Host, target: Target, function: Callable[..., object]) -> None:
        super().__init__("the monitor", host, target)
        self._function = function

    def tensor(self, seen: Seen) -> None:
        self._call(seen)

    def forward(self, *arguments: Any) -> None:
        self._call(*arguments)

    def backward(self, *arguments: Any) -> None:
        self._call(*arguments)

    def _call(self, *arguments: Any) -> None:
        try:
            with unobtrusive():
                self._function(*arguments)
        except Exception as error:
            deliberate(error)
            raise


class _Announcer(_Forwarder):
    def call_began(self, call: Call) -> None:
        try:
            if not call.is_repeat:
                self._call(call)
        except UnmeasurableError as error:
            self.cannot_see(call.layer, error)

    def call_ended(self, call: Call) -> None:
        pass
