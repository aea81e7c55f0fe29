"""Stands in for `hookandlook.watch`."""

from collections.abc import Iterator
from typing import Any, SupportsIndex, cast

from torch import nn

from layerwatch._base import arguments
from layerwatch._hooks.layers import Proxy
from layerwatch._torch.modules import ScriptModule
from layerwatch.compat._shared import SideRun
from layerwatch.compat.hookandlook._watcher import Functions, ModelWatcher

__all__ = ["EmptyInputsHookWarning", "Wrapper", "WrapperError"]

# The methods of a module that return it.
_CHAINED = (
    "to", "cpu", "cuda", "xpu", "type", "float", "double", "half", "bfloat16", "to_empty",
    "share_memory", "train", "eval", "requires_grad_", "apply",
)  # fmt: skip


class WrapperError(ValueError):
    """The model cannot be wrapped."""


class EmptyInputsHookWarning(UserWarning):
    """The original's warning of a call with keywords alone. Here those are seen, so none comes."""


class Wrapper(Proxy):
    """Behaves as the model, and has its `watcher`. Its copies and pickles are of the model."""

    watcher: ModelWatcher
    _side_run: SideRun

    def __init__(self, model: nn.Module, watcher: ModelWatcher, side_run: SideRun) -> None:
        vars(self).update(_proxied=model, watcher=watcher, _side_run=side_run)

    @classmethod
    def wrap_model(
        cls,
        model: nn.Module,
        wrap_children: bool = False,
        forward_hooks: Functions | None = None,
        backward_hooks: Functions | None = None,
        forward_input_listeners: Functions | None = None,
        forward_output_listeners: Functions | None = None,
        reserve_size: int = 1000,
        *,
        server: str | None = None,
        **options: Any,
    ) -> "Wrapper":
        """With `server`, the model is also watched, and `options` go to `layerwatch.watch`."""
        if isinstance(model, Wrapper):
            raise WrapperError("the model is already wrapped")
        if wrap_children and isinstance(model, ScriptModule):
            raise WrapperError("the children of a ScriptModule cannot be wrapped")
        listed = arguments.listed
        hooks = listed("forward_hooks", forward_hooks), listed("backward_hooks", backward_hooks)
        listeners = (
            listed("forward_input_listeners", forward_input_listeners),
            listed("forward_output_listeners", forward_output_listeners),
        )
        size, side_run = (
            arguments.whole_number("reserve_size", reserve_size, 0),
            SideRun(server, options),
        )
        side_run.start(model)
        watcher = ModelWatcher(model, wrap_children, hooks, listeners, size)
        return cls(model, watcher, side_run)

    def detach_hooks(self) -> nn.Module:
        """Returns the plain model. The watcher keeps what it has."""
        self.watcher._detach()
        self._side_run.close()
        return cast(nn.Module, self._proxied)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._proxied(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._proxied, name)
        if name not in _CHAINED:
            return value

        def method(*args: Any, **kwargs: Any) -> "Wrapper":
            value(*args, **kwargs)
            return self

        return method

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._proxied, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._proxied, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._proxied)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._proxied.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._proxied)

    def __bool__(self) -> bool:
        return bool(self._proxied)

    def __len__(self) -> int:
        return len(self._proxied)

    def __iter__(self) -> Iterator[Any]:
        yield from self._proxied

    def __getitem__(self, key: object) -> Any:
        return self._proxied[key]
