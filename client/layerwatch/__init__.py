"""Per-layer statistics and alerts for PyTorch models, cheap enough to leave on."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from layerwatch_proto import extras as _extras

if _TYPE_CHECKING:
    from layerwatch import checks
    from layerwatch._checks.error import CheckError
    from layerwatch._checks.model.check import check_model
    from layerwatch._checks.statistic import Statistic
    from layerwatch._flight.replay import Replay, replay
    from layerwatch._query.client import Client
    from layerwatch._query.http import QueryError
    from layerwatch._run.alerts import Alert
    from layerwatch._run.run import Run
    from layerwatch._run.watch import watch

__all__ = [
    "Alert",
    "CheckError",
    "Client",
    "QueryError",
    "Replay",
    "Run",
    "Statistic",
    "check_model",
    "checks",
    "replay",
    "watch",
]

# Loaded on first use, so that querying needs no torch, and training no HTTP client.
_HOMES = {
    "Alert": "_run.alerts",
    "CheckError": "_checks.error",
    "Client": "_query.client",
    "QueryError": "_query.http",
    "Replay": "_flight.replay",
    "Run": "_run.run",
    "Statistic": "_checks.statistic",
    "check_model": "_checks.model.check",
    "checks": "checks",
    "replay": "_flight.replay",
    "watch": "_run.watch",
}
_WITHOUT_TORCH = ("_run.alerts", "_checks.error", "_query.client", "_query.http")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _import_module("importlib.metadata").version("layerwatch")
    if name not in _HOMES:
        raise AttributeError(f"module 'layerwatch' has no attribute {name!r}")
    if _HOMES[name] not in _WITHOUT_TORCH:
        _extras.require("torch", f"layerwatch.{name}")
    home = _import_module(f"layerwatch.{_HOMES[name]}")
    value = globals()[name] = home if name == _HOMES[name] else getattr(home, name)
    return value


def __dir__() -> list[str]:
    return __all__
