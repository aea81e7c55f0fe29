"""Per-layer statistics and alerts for PyTorch models, cheap enough to leave on."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from layerwatch_proto import extras as _extras

if _TYPE_CHECKING:
    from layerwatch._alerts import Alert
    from layerwatch._query import Client, QueryError
    from layerwatch._run import Run
    from layerwatch._watch import watch

__all__ = ["Alert", "Client", "QueryError", "Run", "watch"]

# Loaded on first use, so that querying needs no torch, and training no HTTP client.
_HOMES = {
    "Alert": "_alerts",
    "Client": "_query",
    "QueryError": "_query",
    "Run": "_run",
    "watch": "_watch",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("layerwatch")
    if name not in _HOMES:
        raise AttributeError(f"module 'layerwatch' has no attribute {name!r}")
    if _HOMES[name] in ("_run", "_watch"):
        _extras.require("torch", f"layerwatch.{name}")
    value = globals()[name] = getattr(_import_module(f"layerwatch.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
