"""A graph that was compiled before `watch`, or for an unwatched copy, ignores the hooks."""

from collections.abc import Sequence

from torch._dynamo.utils import counters

from layerwatch._base.notices import Notices
from layerwatch._hooks.layers import Layer, Site, Weight
from layerwatch._hooks.observer import Moment, Observer
from layerwatch._hooks.selection import Selection


class LateHooksCheck(Observer):
    """Warns if the first sampled step passed a whole part of the model by."""

    def __init__(self, layers: list[Layer], selection: Selection, notices: Notices) -> None:
        self._layers = layers
        self._selection = selection
        self._notices = notices
        self._is_due = self._is_done = False

    def wants(self, site: Site) -> bool:
        return site.kind == "param"

    def parameters(self, weights: Sequence[Weight], moment: Moment) -> None:
        self._is_due = not self._is_done

    def pause(self) -> None:
        if not self._is_due:
            return
        self._is_due, self._is_done = False, True
        ran = [layer for layer in self._layers if layer.has_run]
        has_compiled = counters["stats"]["unique_graphs"] > 0
        if has_compiled and (not ran or any(map(self._was_silent_inside, ran))):
            self._notices.warn(
                "compiled first",
                "the model's layers do not report. If it ran compiled before `watch`, call "
                "`torch.compiler.reset()` after `watch`, or watch it before its first call. If an "
                "unwatched copy is compiled too, first set "
                "`torch._dynamo.config.skip_nnmodule_hook_guards = False`.",
            )

    def _was_silent_inside(self, layer: Layer) -> bool:
        inside = [each for each in layer.descendants() if each.sites["output"] in self._selection]
        # A layer that only borrows its one child's weights, as attention does, is no sign.
        return len(inside) > 1 and not any(each.has_run for each in inside)
