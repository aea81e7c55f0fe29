"""A module that is put into the model after `watch` has no hooks, and would go unnoticed."""

from layerwatch._base.notices import Notices, one_line
from layerwatch._hooks.layers import Layer, Site, unwrapped
from layerwatch._hooks.observer import Arguments, Moment, Observer
from layerwatch._hooks.walk import Named


class SurgeryCheck(Observer):
    def __init__(self, layers: list[Layer], recorder: Observer, notices: Notices) -> None:
        self._layers = layers
        self._recorder = recorder
        self._notices = notices
        self._known = {id(layer.module()): layer for layer in layers}
        self._children: list[int] = []
        self._reported: set[tuple[Layer, str]] = set()

    def wants(self, site: Site) -> bool:
        return site.kind == "output" and site.layer.is_root

    def activations(self, site: Site, tensors: Named, moment: Moment, call: Arguments) -> None:
        modules = [layer.module() for layer in self._layers]
        children = [
            id(child) for each in modules if each is not None for child in each._modules.values()
        ]
        if children == self._children:
            return
        self._children = children
        for layer, module in zip(self._layers, modules, strict=True):
            for name, child in module._modules.items() if module is not None else ():
                is_known = (
                    child is None or self._is_known(child) or self._is_known(unwrapped(child))
                )
                if not is_known and (layer, name) not in self._reported:
                    self._report(layer, name)

    def _is_known(self, module: object) -> bool:
        layer = self._known.get(id(module))
        return layer is not None and layer.module() is module

    def _report(self, layer: Layer, name: str) -> None:
        self._reported.add((layer, name))
        self._recorder.skipped(layer.sites["output"], name, "submodule added after `watch`")
        path = one_line(f"{layer.name}.{name}".removeprefix("."))
        self._notices.warn(
            "surgery",
            f"`{path}` was put into the model after `watch`, and is not recorded. Call `watch` "
            "again, with `id=run.id` and `start_step=run.step + 1` to continue the run.",
        )
