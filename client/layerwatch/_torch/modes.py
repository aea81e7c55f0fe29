"""Torch's modes: keeping out of the program's, and telling when a model is only being traced."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from layerwatch._torch.private import find, is_called_from

_HIDING = "hiding layerwatch's operators from torch's modes"
_no_dispatch = find("torch:_C._DisableTorchDispatch", _HIDING, nullcontext)
_no_functions = find("torch:_C.DisableTorchFunction", _HIDING, nullcontext)
_no_autocast = find("torch:_C._DisableAutocast", _HIDING, nullcontext)
_no_modes = find("torch.utils._python_dispatch:_disable_current_modes", _HIDING, nullcontext)

_current_function_mode = find(
    "torch.overrides:_get_current_function_mode", "the signals of attention and experts"
)
can_overhear = _current_function_mode is not None

_TRACING = "telling traces from real passes"
_count_modes = find("torch:_C._len_torch_dispatch_stack", _TRACING, int)
_mode_of = find("torch:_C._get_dispatch_mode", _TRACING, lambda key: None)
_mode_keys = [find(f"torch:_C._TorchDispatchModeKey.{key}", _TRACING) for key in ("FAKE", "PROXY")]
_is_jit_tracing: Callable[[], object] = find("torch:_C._get_tracing_state", _TRACING, bool)
_is_fx_tracing = find("torch.fx._symbolic_trace:is_fx_symbolic_tracing", _TRACING, bool)
# `torch.jit.trace` goes on to run the model plainly, to check its trace.
_may_be_checking_trace = False


@contextmanager
def isolated() -> Iterator[None]:
    """No autograd, no autocast and no modes: selective checkpointing, for one, counts operators."""
    with _no_dispatch(), _no_functions(), _no_autocast(), torch.no_grad():
        yield


@contextmanager
def unobtrusive() -> Iterator[None]:
    """For users' functions: no graph, no autocast and no modes, but tensor subclasses work."""
    with _no_modes() if _count_modes() else nullcontext(), _no_autocast(), torch.no_grad():
        yield


class Overhearing(TorchFunctionMode):
    """Passes every call of a torch function on, and then shows some of them to a listener."""

    def __init__(self, functions: Collection[object], listener: Callable[..., None]) -> None:
        self._functions = functions
        self._listener = listener

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and func in self._functions:
            self._listener(func, args, kwargs or {}, result)
        return result

    def stop(self) -> None:
        """After Ctrl-C, another mode may lie on top. It then stays, and hears nothing."""
        self._functions = ()
        if _current_function_mode() is self:
            self.__exit__(None, None, None)


def is_only_tracing() -> bool:
    """Tracers, exporters and fake tensors run a model to learn about it, not for its results."""
    global _may_be_checking_trace
    if _is_jit_tracing():
        _may_be_checking_trace = True
    elif _may_be_checking_trace:
        _may_be_checking_trace = is_called_from("torch.jit._trace", "_check_trace")
    if _may_be_checking_trace or _is_fx_tracing() or torch.compiler.is_exporting():
        return True
    return bool(_count_modes()) and any(_mode_of(key) for key in _mode_keys if key is not None)
