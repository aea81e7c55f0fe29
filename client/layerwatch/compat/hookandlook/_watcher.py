"""The `watcher` of a wrapped model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from layerwatch._base.notices import Notices
from layerwatch._checks.attachment import Attachment
from layerwatch._checks.tap import Seen
from layerwatch._hooks.backward import Gradients
from layerwatch._hooks.calls import Call
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.walk import Named, named_outputs
from layerwatch._steps.moment import Moment
from layerwatch.compat._shared import plain_statistics
from layerwatch.compat.hookandlook._reservoir import Reservoir
from layerwatch.compat.hookandlook.hooks import _RangeHook
from layerwatch_proto import extras

Functions = Sequence[Callable[..., Any]]

_STATISTICS = ("mean", "min", "max", "l2_norm")
_COLUMNS = ("input_name", "stat_name", "value", "module_name", "is_training", "batch_id")


class ModelWatcher:
    """Runs hookandlook's hooks and listeners on one wrapped model."""

    def __init__(
        self,
        model: nn.Module,
        wrap_children: bool,
        hooks: tuple[Functions, Functions],
        listeners: tuple[Functions, Functions],
        reserve_size: int,
    ) -> None:
        forward_hooks, self._backward_hooks = hooks
        self._ranges = [hook for hook in forward_hooks if isinstance(hook, _RangeHook)]
        self._listeners = listeners
        self._size = reserve_size
        self._reservoir = Reservoir(reserve_size)
        self._lock = threading.Lock()
        self._notices = Notices()
        self._attachment = attachment = Attachment(model)
        root = attachment.layers[0]
        layers = root.children if wrap_children else [root]
        names = [layer.name for layer in layers]
        attachment.before(names, self._on_call)
        attachment.tap("output", names, self._on_output)
        if self._backward_hooks:
            attachment.tap("backward", names, self._on_backward)
        # The user's own forward hooks may replace an output, so torch itself calls them.
        self._handles = [
            nn.Module.register_forward_hook(module, hook)
            for module in (layer.module() for layer in layers)
            for hook in forward_hooks
            if module is not None and not isinstance(hook, _RangeHook)
        ]
        attachment.attach()

    @property
    def input_df(self) -> Any:
        return self._frame(is_output=False)

    @property
    def output_df(self) -> Any:
        return self._frame(is_output=True)

    inputs_df, outputs_df = input_df, output_df

    def reset_storage(self) -> None:
        self._reservoir = Reservoir(self._size)

    def iterate_over_stats(self, inputs: bool = True) -> Iterator[tuple[str, Any, Any]]:
        frame = self._frame(is_output=not inputs)
        varying = [key for key in ("input_name", "module_name") if frame[key].nunique() > 1]
        for (is_training, *names), group in frame.groupby(
            ["is_training", "stat_name", *varying], sort=False
        ):
            label = "_".join(map(str, ("train" if is_training else "eval", *names)))
            yield label, group["batch_id"].to_numpy(), group["value"].to_numpy()

    def _detach(self) -> None:
        self._attachment.detach()
        for handle in self._handles:
            handle.remove()

    def _on_call(self, call: Call) -> None:
        # A model that takes one dict has its inputs named by their keys.
        is_one_dict = len(call.args) == 1 and hasattr(call.args[0], "keys")
        tensors = named_outputs(call.args[0] if is_one_dict else call.args)
        self._note(call.layer, False, tensors + named_outputs(call.kwargs), call.moment)

    def _on_output(self, seen: Seen) -> None:
        self._note(seen.site.layer, True, [(seen.name, seen.raw)], seen.moment)

    def _on_backward(self, layer: Layer, inputs: Gradients, outputs: Gradients, _: Moment) -> None:
        for hook in self._backward_hooks:
            if hook(layer.module(), inputs, outputs) is not None:
                self._notices.warn("result", "what a backward hook returns changes no gradient")

    def _note(self, layer: Layer, is_output: bool, tensors: Named, moment: Moment) -> None:
        module = layer.module()
        rows = [
            {
                "input_name": int(name) if name.isdecimal() else name,
                "stat_name": statistic,
                "value": value,
                "module_name": layer.name or "full",
                "is_training": bool(module is not None and module.training),
            }
            for name, tensor in tensors
            for statistic, value in plain_statistics(tensor).items()
            if statistic in _STATISTICS
        ]
        with self._lock:
            self._reservoir.add(moment.step, is_output, rows)
        for listener in self._listeners[is_output]:
            for row in rows:
                listener(dict(row))
        for hook in self._ranges:
            if hook.is_of_inputs != is_output:
                hook.check(module, tensors)

    def _frame(self, is_output: bool) -> Any:
        extras.require("pandas", "a data frame")
        import pandas

        with self._lock:
            return pandas.DataFrame(self._reservoir.rows(is_output), columns=_COLUMNS)
