"""Stands in for `hookandlook.watch`."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any, SupportsIndex, cast

import torch
from torch import nn

from layerwatch import _options
from layerwatch._capture.layers import Proxy
from layerwatch.compat._shared import Stream
from layerwatch.compat.hookandlook._watcher import Functions, ModelWatcher

__all__ = ["Wrapper", "WrapperError"]


class WrapperError(ValueError):
    """The model cannot be wrapped."""


class Wrapper(Proxy):
    """Behaves as the model, and has its `watcher`. Its copies and pickles are of the model."""

    watcher: ModelWatcher
    _stream: Stream

    def __init__(self, model: nn.Module, watcher: ModelWatcher, stream: Stream) -> None:
        vars(self).update(_proxied=model, watcher=watcher, _stream=stream)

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
        if wrap_children and isinstance(model, torch.jit.ScriptModule):
            raise WrapperError("the children of a ScriptModule cannot be wrapped")
        listed = _options.listed
        hooks = listed("forward_hooks", forward_hooks), listed("backward_hooks", backward_hooks)
        listeners = (
            listed("forward_input_listeners", forward_input_listeners),
            listed("forward_output_listeners", forward_output_listeners),
        )
        size, stream = (
            _options.whole_number("reserve_size", reserve_size, 0),
            Stream(server, options),
        )
        stream.start(model)
        return cls(model, ModelWatcher(model, wrap_children, hooks, listeners, size), stream)

    def detach_hooks(self) -> nn.Module:
        """Returns the plain model. The watcher keeps what it has."""
        self.watcher._detach()
        self._stream.close()
        return cast(nn.Module, self._proxied)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._proxied(*args, **kwargs)

    forward = __call__

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._proxied, name)
        if not inspect.ismethod(value):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = value(*args, **kwargs)
            return self if result is self._proxied else result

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
