"""Stands in for `hookandlook`."""

from layerwatch.compat.hookandlook import hooks
from layerwatch.compat.hookandlook.watch import EmptyInputsHookWarning, Wrapper, WrapperError

__all__ = ["EmptyInputsHookWarning", "Wrapper", "WrapperError", "hooks"]
