"""All of one model's hooks, from putting them on to taking them off."""

from collections.abc import Callable, Sequence

from layerwatch._hooks.context import HookContext
from layerwatch._hooks.layer_hooks import LayerHooks
from layerwatch._hooks.layers import Layer
from layerwatch._hooks.loop import Loop
from layerwatch._hooks.passes import IdleHooks, Passes
from layerwatch._hooks.schedule import Memo
from layerwatch._torch.module_hooks import ModuleHooks, Placed, keys_on, move_last

# Told the layers that have come and gone, before the new ones are hooked.
OnChange = Callable[[list[Layer], list[Layer]], None]


class ModelHooks:
    """Hooks the layers that any subscription wants, and those that join the model later."""

    def __init__(self, context: HookContext, loop: Loop, on_change: OnChange | None = None) -> None:
        self._context = context
        self._on_change = on_change
        self._key = loop.parking.key
        self._hooks: dict[Layer, ModuleHooks] = {}
        self._inside = Memo(self._hooks_inside)
        self._idle = Memo(self._idle_hooks)
        self._passes = Passes(context, loop, self._idle, self._follow_model)
        for layer in context.tree.layers:
            self._hook(layer)
        context.schedule.refresh()

    def remove(self) -> None:
        self._passes.close()
        hooks, self._hooks = self._hooks, {}
        self._inside.clear()
        self._idle.clear()
        for each in hooks.values():
            each.remove()

    def refresh(self) -> None:
        """Ask the subscriptions again what they want."""
        self._context.schedule.refresh()
        self._idle.clear()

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
        if self._key in keys_on(module):
            self._context.reporter.skip(layer.sites["output"], "", "taken from another run's model")
            return
        layer.is_hooked, layer.has_pre_hook = True, self._needs_pre_hook(layer)
        hooks = LayerHooks(layer, self._context, self._passes)
        before = hooks.before if layer.has_pre_hook else None
        self._hooks[layer] = ModuleHooks(module, self._key, before, hooks.after)

    def _needs_pre_hook(self, layer: Layer) -> bool:
        """A leaf calls no other layer, so needs one only if its inputs are wanted first."""
        site, gradient_site = layer.sites["input"], layer.sites["grad_input"]
        return bool(layer.is_root or layer.children) or any(
            (each.needs_inputs_first and each.activations(site))
            or each.gradients(gradient_site)
            or each.calls(layer)
            for each in self._context.schedule.subscriptions
        )

    def _hooks_inside(self, entry: Layer) -> Sequence[Placed]:
        inner = [self._hooks[layer] for layer in entry.descendants() if layer in self._hooks]
        return [hook for each in inner for hook in each.hooks]

    def _idle_hooks(self, key: tuple[Layer, bool]) -> IdleHooks:
        entry, is_training = key
        layers = [each for each in entry.descendants() if each.is_boundary and is_training]
        busy = [hook for x in layers if x in self._hooks for hook in self._hooks[x].hooks[-1:]]
        kept = set(map(id, busy))
        return [hook for hook in self._inside[entry] if id(hook) not in kept], busy

    def _follow_model(self) -> None:
        """A sampled step begins."""
        added, removed = self._context.tree.refresh() if self._hooks else ([], [])
        if added or removed:
            grown = [x for x in self._hooks if x.children and not x.has_pre_hook]
            for layer in (*removed, *grown):
                if hooks := self._hooks.pop(layer, None):
                    hooks.remove()
            if self._on_change is not None:
                self._on_change(added, removed)
            self._context.schedule.refresh()
            self._inside.clear()
            for layer in self._context.tree.layers:
                if layer not in self._hooks:
                    self._hook(layer)
            self.refresh()
        for root in self._context.tree.roots if self._hooks else ():
            own = self._hooks[root].hooks if root in self._hooks else []
            move_last([*own, *self._inside[root]], self._key)
