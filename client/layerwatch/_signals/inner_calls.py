"""The base of signals that read what a layer passes to a torch function, which no hook sees."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import nn

from layerwatch._base.notices import Notices
from layerwatch._base.stopwatch import Stopwatch, now
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import CallHandler, StepListener, Subscription
from layerwatch._kernels.pieces import UnmeasurableError
from layerwatch._recording.signal_log import Later, SignalLog, Value
from layerwatch._steps.moment import Moment
from layerwatch._torch.autograd import is_in_transform
from layerwatch._torch.compiler import (
    compile_listeners,
    has_compiled,
    is_compiler_loaded,
    may_recompile,
    never_compile_alone,
)
from layerwatch._torch.modes import Overhearing, can_overhear, isolated
from layerwatch_proto.parts import Array

# A layer that has shown nothing in this many sampled steps was taken for what it is not.
_MOST_MISSES = 3


class InnerCalls(StepListener, ABC):
    """Enters a torch function mode for one call of each likely layer, in a sampled step.

    Any mode makes compiled code compile again, so a process that has compiled gets none.
    """

    functions: ClassVar[Collection[object]]

    def __init__(
        self, log: SignalLog, selection: Selection, notices: Notices, stopwatch: Stopwatch
    ) -> None:
        self._log = log
        self._selection = selection
        self._notices = notices
        self._stopwatch = stopwatch
        self._modes: list[Overhearing] = []
        self._read_at: dict[Layer, int] = {}
        self._misses: Counter[Layer] = Counter()
        # By which a sample moves on through the batch's rows.
        self.turn = 0
        compile_listeners.add(self)

    @abstractmethod
    def is_likely(self, layer: Layer) -> bool:
        """By its class alone."""

    @abstractmethod
    def read(
        self, layer: Layer, function: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> torch.Tensor | None:
        """A small vector. Of several in one call of the layer, the last counts."""

    @abstractmethod
    def values(self, layer: str, vector: Array) -> Iterable[Value]:
        """The `Value`s of that vector. Runs on the sender's thread."""

    def subscription(self, every: int) -> Subscription:
        return Subscription(every, every, calls=self._calls_of, reaches_layers=False, listener=self)

    def call_began(self, call: Call) -> None:
        layer, moment, module = call.layer, call.moment, call.layer.module()
        if call.is_traced or moment.is_repeat or moment.is_validation or module is None:
            return
        if self._read_at.get(layer) == moment.step or self._misses[layer] >= _MOST_MISSES:
            return
        # In eval mode, a mode would keep it from its fast path, which rounds in another way.
        if isinstance(module, nn.MultiheadAttention) and not module.training:
            return
        # A first call may load the compiler itself, which then could not say that it has begun.
        is_first, self._read_at[layer] = layer not in self._read_at, moment.step
        if (is_compiler_loaded() or not is_first) and not has_compiled() and may_recompile():
            mode = Overhearing(self.functions, partial(self._hear, call))
            self._modes.append(mode)
            call.exits.append(partial(self._finish, call))
            mode.__enter__()  # type: ignore[no-untyped-call]

    def call_ended(self, call: Call) -> None:
        """`_finish` has done all."""

    def pass_began(self, moment: Moment, has_gradients: bool) -> None:
        """Ctrl-C leaves a call without running its last hook."""
        while self._modes:
            self._modes.pop().stop()

    def on_compile(self) -> None:
        """The compiler would trace through the mode, which not all code survives."""
        for mode in self._modes[::-1]:
            mode.stop()

    def close(self) -> None:
        compile_listeners.remove(self)
        while self._modes:
            self._modes.pop().stop()

    def _calls_of(self, layer: Layer) -> CallHandler | None:
        is_wanted = can_overhear and self._selection.has_signals_at(layer) and layer.is_callable
        is_innermost = is_wanted and self.is_likely(layer) and not layer.is_scripted
        return self if is_innermost and not any(map(self.is_likely, layer.descendants())) else None

    @never_compile_alone
    def _hear(self, call: Call, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        started = now()
        try:
            with isolated():
                vector = (
                    None
                    if is_in_transform()
                    else self.read(call.layer, function, args, kwargs, result)
                )
            if vector is not None:
                call.notes[self] = vector
        except Exception as error:
            self._notices.internal_error(error)
        self._stopwatch.seconds += now() - started

    def _finish(self, call: Call) -> None:
        if self._modes:
            self._modes.pop().stop()
        layer, log = call.layer, self._log
        if (vector := call.notes.pop(self, None)) is None:
            self._misses[layer] += 1
            return
        self._misses[layer], self.turn = 0, self.turn + 1
        with log.lock, suppress(UnmeasurableError):
            log.add(call.moment, self._later(layer.name, log.reducer.copy(vector)))

    def _later(self, layer: str, pick: int) -> Later:
        return lambda table: self.values(layer, table.picked(pick))


def names_in_forward(layer: Layer) -> Collection[str]:
    """The functions and attributes that its `forward` mentions."""
    code = getattr(
        inspect.unwrap(inspect.getattr_static(layer.module_type, "forward")), "__code__", None
    )
    return code.co_names if isinstance(code, CodeType) else ()
