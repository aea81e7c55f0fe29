"""Lists the layers that learn, and that no hook has seen run."""

from collections.abc import Sequence

from layerwatch._base.notices import Notices
from layerwatch._hooks.layers import Layer, Weight
from layerwatch._hooks.selection import Selection
from layerwatch._hooks.subscriptions import Reporter, Scaling, Subscription
from layerwatch._steps.moment import Moment
from layerwatch._torch.compiler import has_compiled

_NEVER_CALLED = "its weights are used, and it is never called"
_IN_OLD_GRAPH = "inside a graph that was compiled before `watch`"
_NO_INPUTS = "the program calls its layers, and never the model"
_ADVICE = (
    "the model's layers do not report. If it ran compiled before `watch`, call "
    "`torch.compiler.reset()` after `watch`, or watch it before its first call."
)


class UnseenLayers:
    """Finds heads whose weights a fused loss uses, and graphs that were traced without hooks."""

    def __init__(self, selection: Selection, reporter: Reporter, notices: Notices) -> None:
        self._selection = selection
        self._reporter = reporter
        self._notices = notices

    def subscription(self, every: int) -> Subscription:
        return Subscription(
            every, every, weights=lambda site: self._look if site.kind == "param_grad" else None
        )

    def _look(self, weights: Sequence[Weight], moment: Moment, scaling: Scaling) -> None:
        # In a flat holder, an unused parameter has a gradient too.
        whole = (w for w in weights if w.piece is None and w.parameter.is_leaf)
        learning = (w.layer for w in whole if w.parameter.grad is not None)
        layers = dict.fromkeys(learning) if not moment.is_repeat else {}
        for layer in layers:
            if layer.is_hooked and not layer.has_run and not layer.is_root:
                self._report(layer)
        for root in {layer.root for layer in layers}:
            is_shown = root.has_run or root.has_shown_inputs or not root.is_callable
            if not is_shown and root.sites["input"] in self._selection:
                self._reporter.skip(root.sites["input"], "", _NO_INPUTS)

    def _report(self, layer: Layer) -> None:
        caller = layer.parent
        while caller is not None and not caller.has_run and not caller.is_root:
            caller = caller.parent
        if caller is None or layer.sites["output"] not in self._selection:
            return
        inside = [each for each in caller.descendants() if each.is_hooked]
        if has_compiled() and len(inside) > 1 and not any(each.has_run for each in inside):
            self._notices.warn("compiled first", _ADVICE)
            self._reporter.skip(layer.sites["output"], "", _IN_OLD_GRAPH)
        # A layer that only borrows its children's weights, as attention does, stands for them.
        elif not (caller.has_run and caller.is_atomic):
            self._reporter.skip(layer.sites["output"], "", _NEVER_CALLED)
