"""What eager code needs to know of `torch.compile`. It never makes torch load its compiler."""

import sys
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import torch

from layerwatch._torch.private import find

_Function = TypeVar("_Function", bound=Callable[..., Any])

is_tracing = torch.compiler.is_dynamo_compiling

_SKIPPING = "keeping hooks from being compiled by themselves"
_set_strategy, _strategy, _skip = (
    find(f"torch:_C._dynamo.eval_frame.{name}", _SKIPPING)
    for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
)


class _Dynamo(NamedTuple):
    """The compiler's state. A member is None where this torch lacks it."""

    counters: Any
    callbacks: Any
    config: Any
    has_hook_guards: bool
    eval_frame: Any


def never_compile_alone(function: _Function) -> _Function:
    """It may be inlined into a graph. Between graphs it runs as it is, and adds none.

    Every hook needs this: autograd's too, since a compiled function may call `backward`.
    """
    if None not in (_set_strategy, _strategy, _skip):
        _set_strategy(function.__code__, _strategy(_skip, _skip))
    return function


def outside_graphs(function: _Function) -> _Function:
    """As `torch.compiler.disable`, which would load the compiler, and costs more in each call."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (torch.compiler.disable(function) if is_tracing() else function)(*args, **kwargs)

    return cast(_Function, never_compile_alone(call))


def has_compiled() -> bool:
    """Whether this process has made any graph. True where that cannot be known."""
    return compile_listeners.renew()


def is_compiler_loaded() -> bool:
    return _loaded() is not None


def may_recompile() -> bool:
    """False while the program has made another graph an error, or would not notice the need."""
    if (dynamo := _loaded()) is None:
        return True
    stance = getattr(dynamo.eval_frame, "_stance", None)
    return not (
        getattr(dynamo.config, "error_on_recompile", False)
        or getattr(stance, "stance", "") == "fail_on_recompile"
        or getattr(stance, "skip_guard_eval_unsafe", False)
    )


class CompileListener(Protocol):
    """Told as torch begins to compile anything, for as long as it lives."""

    def on_compile(self) -> None: ...


class CompileListeners:
    """Who is told when torch begins to compile anything. There is one in the process.

    While anyone listens, new graphs also check that modules without hooks still have none.
    Otherwise the graph of an unwatched copy, such as a moving average, would serve the watched
    model too, and pass its hooks by.
    """

    def __init__(self) -> None:
        self._listeners = weakref.WeakSet[CompileListener]()
        self._skipped_guards: bool | None = None
        self._dynamo: _Dynamo | None = None

    def add(self, listener: CompileListener) -> None:
        self._listeners.add(listener)
        self.renew()

    def remove(self, listener: CompileListener) -> None:
        self._listeners.discard(listener)
        callbacks = (dynamo := _loaded()) and dynamo.callbacks
        if not self._listeners and callbacks and self._on_start in callbacks.start_callbacks:
            callbacks.remove_start_callback(self._on_start)
            callbacks.remove_end_callback(self._on_end)
            self._on_end(None)

    def renew(self) -> bool:
        """The compiler may have been loaded since, or reset, which forgets its callbacks.

        Returns what `has_compiled` does, since each pass needs both.
        """
        if (dynamo := self._dynamo or _loaded()) is None:
            return False
        self._dynamo, callbacks = dynamo, dynamo.callbacks
        if callbacks is None or dynamo.counters is None:
            return True
        if self._on_start not in callbacks.start_callbacks and self._listeners:
            callbacks.register_start_callback(self._on_start)
            callbacks.register_end_callback(self._on_end)
        return "stats" in dynamo.counters and bool(dynamo.counters["stats"].get("unique_graphs"))

    def _on_start(self, cause: object) -> None:
        for listener in (listeners := list(self._listeners)):
            listener.on_compile()
        if (
            listeners
            and (dynamo := _loaded())
            and dynamo.has_hook_guards
            and self._skipped_guards is None
        ):
            self._skipped_guards = dynamo.config.skip_nnmodule_hook_guards
            dynamo.config.skip_nnmodule_hook_guards = False

    def _on_end(self, cause: object) -> None:
        if (dynamo := _loaded()) and self._skipped_guards is not None:
            dynamo.config.skip_nnmodule_hook_guards = self._skipped_guards
            self._skipped_guards = None


compile_listeners = CompileListeners()


def _loaded() -> _Dynamo | None:
    # Its last name shows that its import, maybe on another thread, is over.
    return _dynamo() if hasattr(sys.modules.get("torch._dynamo"), "reset") else None


@cache
def _dynamo() -> _Dynamo:
    parking, guarding = "taking idle hooks off", "keeping unwatched copies' graphs apart"
    freezing = "noticing that recompiling is an error"
    has_guards = find("torch._dynamo.config:skip_nnmodule_hook_guards", guarding) is not None
    return _Dynamo(
        find("torch._dynamo.utils:counters", parking),
        find("torch._dynamo.callback:callback_handler", f"{parking}, and {guarding}"),
        sys.modules.get("torch._dynamo.config"),
        has_guards,
        find("torch._dynamo.eval_frame:_stance", freezing)
        and sys.modules["torch._dynamo.eval_frame"],
    )
