"""All of one model's hooks, from putting them on to taking them off."""

from collections.abc import Callable, Sequence

from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layer_hooks import LayerHooks
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.passes import Passes
from layerwatch._torch.module_hooks import ModuleHooks, Placed

# Told the layers that have come and gone, before the new ones are hooked.
OnChange = Callable[[list[Layer], list[Layer]], None]


class ModelHooks:
    """Hooks the layers that any subscription wants, and those that join the model later."""

    def __init__(self, context: HookContext, loop: Loop, on_change: OnChange | None = None) -> None:
        self._context = context
        self._on_change = on_change
        self._key = loop.parking.key
        self._hooks: dict[Layer, ModuleHooks] = {}
        self._inside: dict[Layer, list[Placed]] = {}
        self._passes = Passes(context, loop, self._hooks_inside, self._follow_model)
        for layer in context.tree.layers:
            self._hook(layer)

    def remove(self) -> None:
        self._passes.close()
        hooks, self._hooks, self._inside = self._hooks, {}, {}
        for each in hooks.values():
            each.remove()

    def after_fork(self) -> None:
        self._passes.parking.after_fork()
        self.remove()

    def _hook(self, layer: Layer) -> None:
        module, everything = layer.module(), self._context.schedule.everything
        is_wanted = layer.is_root or everything.inputs[layer] or everything.outputs[layer]
        if module is None or not is_wanted:
            return
        if layer.parent is not None and layer.parent.is_scripted:
            self._context.reporter.skip(layer.sites["output"], "", "inside a TorchScript module")
            return
        hooks = LayerHooks(layer, self._context, self._passes)
        self._hooks[layer] = ModuleHooks(module, self._key, hooks.before, hooks.after)
        layer.is_hooked = True

    def _hooks_inside(self, entry: Layer) -> Sequence[Placed]:
        if entry not in self._inside:
            inner = [self._hooks[layer] for layer in entry.descendants() if layer in self._hooks]
            self._inside[entry] = [hook for each in inner for hook in each.hooks]
        return self._inside[entry]

    def _follow_model(self) -> None:
        """A sampled step begins."""
        added, removed = self._context.tree.refresh() if self._hooks else ([], [])
        if added or removed:
            for layer in removed:
                if hooks := self._hooks.pop(layer, None):
                    hooks.remove()
            if self._on_change is not None:
                self._on_change(added, removed)
            self._context.schedule.refresh()
            self._inside = {}
            for layer in self._context.tree.layers:
                if layer not in self._hooks:
                    self._hook(layer)
        for hooks in self._hooks.values():
            hooks.move_last()
