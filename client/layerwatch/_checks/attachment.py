"""Taps on a model without a run: no recorder, no thread, and no effect on a run that it has."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from layerwatch._base.notices import Notices, deliberate
from layerwatch._checks.check import Check, taps_for
from layerwatch._checks.tap import Host, Seen, Tap
from layerwatch._checks.target import CALL_KINDS, TENSOR_KINDS, Target, Where
from layerwatch._hooks.call_loop import CallLoop
from layerwatch._hooks.calls import Call
from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layers import LayerTree
from layerwatch._hooks.model_hooks import ModelHooks
from layerwatch._hooks.schedule import Schedule
from layerwatch._hooks.selection import Patterns
from layerwatch._hooks.subscriptions import Subscription
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._steps.by_calls import StepsByCalls
from layerwatch._steps.loss_scale import LossScale
from layerwatch._torch.modes import unobtrusive


class Attachment:
    """A set of taps on one model. Add them, and then `attach`. Every call is a step."""

    def __init__(self, model: nn.Module) -> None:
        self._host = Host(LayerTree(model), LossScale(), Notices())
        self.layers = self._host.tree.layers
        self._subscriptions: list[Subscription] = []
        self._hooks: ModelHooks | None = None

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

    def check(self, check: Check) -> None:
        """One that raises, since there is no run to alert."""
        for tap, every in taps_for(check, self._host, lambda note: None).items():
            self._subscriptions.append(tap.subscription(every))

    def attach(self, first_step: int = 0) -> None:
        host, schedule = self._host, Schedule(self._subscriptions)
        context = HookContext(host.tree, schedule, _NoReporter(), host.notices, host.stopwatch)
        loop = CallLoop(context, StepsByCalls(first_step, host.loss_scale))
        self._hooks = ModelHooks(context, loop)

    def detach(self) -> None:
        hooks, self._hooks = self._hooks, None
        if hooks is not None:
            hooks.remove()

    @contextmanager
    def attached(self) -> Iterator[None]:
        self.attach()
        try:
            yield
        finally:
            self.detach()


class _NoReporter:
    """Takes the hooks' own findings where there is no run to keep them."""

    def fact(self, *arguments: Any, **named: Any) -> None:
        pass

    skip = finish_request = fact


class _Forwarder(Tap):
    """Hands everything to one function, whose errors reach the program."""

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
    """Calls its function as a layer is about to run."""

    def call_began(self, call: Call) -> None:
        try:
            if not call.moment.is_repeat:
                self._call(call)
        except UnmeasurableError as error:
            self.cannot_see(call.layer, error)

    def call_ended(self, call: Call) -> None:
        pass
