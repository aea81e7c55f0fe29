"""Stands in for `HookMonitor`."""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from layerwatch._base.notices import logger as _own_logger
from layerwatch._base.notices import one_line
from layerwatch._base.text import require_among
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.statistic import Statistic
from layerwatch._checks.tap import Seen
from layerwatch._run.run import Run
from layerwatch.compat._shared import Average, SideRun, plain_statistics

__all__ = ["REG_FUNCTION_MAP", "HookMonitor"]

_KINDS = {"output": "", "grad_output": "grad_"}


def _built_in(name: str, tensor: Tensor, context: dict[str, Any] | None = None) -> float | None:
    context = {} if context is None else context
    if "statistics" not in context:
        context["statistics"] = plain_statistics(tensor)
    found: float | None = context["statistics"].get(name)
    return found


# A function that needs a second argument gets a dict, which one tensor's metrics share.
REG_FUNCTION_MAP: dict[str, Callable[..., Any]] = {
    name: partial(_built_in, name) for name in ("mean", "std", "min", "max", "l2_norm")
}


class HookMonitor:
    """Averages metrics of every module's output. `grad_<metric>` is of the output's gradient.

    With `server`, the model is also watched, and `options` go to `layerwatch.watch`.
    """

    def __init__(
        self,
        model: nn.Module,
        watcher: Mapping[str, bool],
        logger: logging.Logger | None = None,
        *,
        server: str | None = None,
        **options: Any,
    ) -> None:
        self.model, self.watcher, self.logger = model, watcher, logger or _own_logger
        known = [prefix + name for prefix in _KINDS.values() for name in REG_FUNCTION_MAP]
        self._metrics: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
        for metric in (name for name, is_wanted in watcher.items() if is_wanted):
            require_among("watcher", metric, known)
            kind = "grad_output" if metric.startswith("grad_") else "output"
            function = REG_FUNCTION_MAP.get(metric) or REG_FUNCTION_MAP[metric[len("grad_") :]]
            self._metrics[kind][metric] = _with_context(function)
        self._side_run = SideRun(server, options)
        self._attachment: Attachment | None = None
        self._failed: set[str] = set()
        self.clear()

    @property
    def run(self) -> Run | None:
        return self._side_run.run

    def attach(self) -> Self:
        if self._attachment is None:
            attachment = Attachment(self.model)
            for kind in self._metrics:
                attachment.tap(kind, None, self._on_tensor)
            statistics = [
                Statistic(partial(self._value, metric, function, None), metric, kinds=kind)
                for kind, metrics in self._metrics.items()
                for metric, function in metrics.items()
            ]
            self._side_run.start(self.model, statistics=statistics)
            attachment.attach()
            self._attachment = attachment
        return self

    def remove(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.detach()
            self._side_run.close()

    def clear(self) -> None:
        self._averages: dict[str, dict[str, Average]] = defaultdict(lambda: defaultdict(Average))

    def get_stats(self) -> dict[str, dict[str, float]]:
        return {
            layer: {metric: average.value for metric, average in averages.items()}
            for layer, averages in self._averages.items()
        }

    def __enter__(self) -> Self:
        return self.attach()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._side_run.close(error)
        self.remove()

    def _on_tensor(self, seen: Seen) -> None:
        tensor, context = seen.value(), dict[str, Any]()
        for metric, function in self._metrics[seen.site.kind].items():
            if (value := self._value(metric, function, context, tensor)) is not None:
                self._averages[seen.site.layer.name][metric].add(value)

    def _value(
        self, metric: str, function: Callable[..., Any], context: object, tensor: Tensor
    ) -> float | None:
        """Integer outputs, such as indices, have none."""
        try:
            context = {} if context is None else context
            result = function(tensor, context) if tensor.is_floating_point() else None
            return None if result is None or not math.isfinite(result) else float(result)
        except Exception as error:
            if metric not in self._failed:
                self._failed.add(metric)
                self.logger.warning(one_line(f"the metric `{metric}` failed: {error!r}"))
            return None


def _with_context(function: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(function, "func", None) is _built_in:
        return function
    # Torch's own functions have no signature.
    with suppress(ValueError):
        try:
            inspect.signature(function).bind(None)
        except TypeError:
            return function
    return lambda tensor, context: function(tensor)
