"""Stands in for `hookandlook`."""

from layerwatch.compat.hookandlook import hooks
from layerwatch.compat.hookandlook.watch import Wrapper, WrapperError

__all__ = ["Wrapper", "WrapperError", "hooks"]
