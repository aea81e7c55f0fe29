"""The watched modules, under the names that they have without wrappers."""

import inspect
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from operator import attrgetter, call, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from layerwatch._hooks.roles import role_of
from layerwatch._hooks.walk import Named, named_inputs, named_outputs
from layerwatch._sharding.pipeline import Stage, stage_of
from layerwatch._sharding.slices import Slice
from layerwatch._torch import modules
from layerwatch_proto.messages import RECORD_KINDS, Phase, RecordKind

_module_of = attrgetter("module")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Proxy:
    """An object that stands for a module, without being one."""

    _proxied: Any


@dataclass(eq=False, frozen=True)
class Site:
    """One kind of tensor at one layer."""

    layer: "Layer"
    kind: RecordKind
    # The names of its tensors that have been looked at for being a view.
    checked_views: set[str] = field(default_factory=set)


class Layer:
    """One module of a watched model, under its name there."""

    def __init__(
        self, name: str, module: nn.Module, parent: "Layer | None", is_block: bool
    ) -> None:
        self.name = name
        # Weak, so that a run which is never closed does not keep its model's memory.
        self.module = weakref.ref(module)
        self.module_type = type(module)
        self.role = role_of(module)
        self.parent = parent
        self.is_root = parent is None
        self.root: Layer = parent.root if parent else self
        self.stage: Stage = parent.stage if parent else stage_of(module)
        self.is_block = is_block
        self.children: list[Layer] = []
        self.sites = {kind: Site(self, kind) for kind in RECORD_KINDS}
        self.argument_names, self.rest_name = _signature(module)
        # Parametrizations compute a weight. They are not part of the flow of activations.
        self.computes_weight: bool = _is_parametrization(module) or bool(
            parent and parent.computes_weight
        )
        self.is_callable = (
            inspect.getattr_static(module, "forward") is not nn.Module.forward
        ) and not self.computes_weight
        # Whether it never calls its children. None until its first call shows that.
        self.is_atomic: bool | None = None
        self.is_hooked = self.has_pre_hook = self.has_run = False
        # Whether its output is measured in every training pass.
        self.is_boundary = False
        # Of a boundary: those whose outputs reach its own through no other. None if unknown.
        self.upstream: set[Layer] | None = None
        # Of a root: the input that labels the rows, and is no data.
        self.label_column: str | None = None
        # Of a root: whether another method than `forward` has given its inputs.
        self.has_shown_inputs = False
        self.output_names: dict[str, str] = {}

    @property
    def phase(self) -> Phase:
        root = self.root.module()
        return "train" if root is None or root.training else "eval"

    @property
    def is_scripted(self) -> bool:
        return issubclass(self.module_type, modules.ScriptModule)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
        found = named_inputs(self.argument_names, self.rest_name, args, kwargs)
        return found if self.label_column is None else self.without_labels(found)

    def without_labels(self, inputs: Named) -> Named:
        return [each for each in inputs if each[0].rpartition(".")[2] != self.label_column]

    def outputs(self, output: Any) -> Named:
        found = named_outputs(output)
        return [(self.output_name(n), t) for n, t in found] if self.output_names else found

    def output_name(self, default: str) -> str:
        head, dot, rest = default.partition(".")
        return self.output_names.get(default) or self.output_names.get(head, head) + dot + rest

    def treat_as_unit(self) -> None:
        """Only the parameters of the layers inside it are still seen."""
        self.is_atomic = True
        for inner in self.descendants():
            inner.is_callable = False

    def own_parameters(self) -> Named:
        """Read afresh, since FSDP, lazy modules and `to` replace them; and with no side effects."""
        module = self.module()
        if module is None:
            return []
        own = modules.parameters(module).items()
        return [(name, value) for name, value in own if value is not None]

    def all_parameters(self) -> Named:
        """Those of the layers inside it too, named from here."""
        return [
            (f"{each.name[len(self.name) :]}.{name}".removeprefix("."), parameter)
            for each in (self, *self.descendants())
            for name, parameter in each.own_parameters()
        ]

    def descendants(self) -> Iterator["Layer"]:
        for child in self.children:
            yield child
            yield from child.descendants()


class Weight(NamedTuple):
    """A parameter, or its gradient, with the layer that owns it and its name there."""

    layer: Layer
    name: str
    parameter: Tensor
    # If it is kept elsewhere. `parameter` is then its holder, or a view of this rank's elements.
    piece: Slice | None = None


class LayerTree:
    """The layers of a model, or of a dict of models, in the order of `named_modules`."""

    def __init__(self, model: object) -> None:
        self.layers = _grow(members_of(model), {})
        self.roots = [layer for layer in self.layers if layer.is_root]
        self._outline = self._outlined()

    def weights(self) -> list[Weight]:
        """Read afresh, as `Layer.own_parameters` does."""
        layers, present = self._present()
        tables = list(map(modules.parameters, present))
        return [
            Weight(layer, name, parameter)
            for layer, table in compress(zip(layers, tables, strict=True), tables)
            for name, parameter in table.items()
            if parameter is not None
        ]

    @property
    def is_stage(self) -> bool:
        """Whether other ranks have the rest of the model."""
        return any(root.stage.stages > 1 for root in self.roots)

    def device(self) -> torch.device:
        """That of the first parameter."""
        return next((each.parameter.device for each in self.weights()), torch.device("cpu"))

    def refresh(self) -> tuple[list[Layer], list[Layer]]:
        """Follow the model's changes. Returns the layers that have come, and those that went."""
        roots = {
            layer.name: module for layer in self.roots if (module := layer.module()) is not None
        }
        if self._outlined() == self._outline or len(roots) < len(self.roots):
            return [], []
        before = self.layers
        self.layers = _grow(roots, {layer.name: layer for layer in before})
        self._outline = self._outlined()
        old, new = set(before), set(self.layers)
        return [x for x in self.layers if x not in old], [x for x in before if x not in new]

    def _present(self) -> tuple[list[Layer], list[nn.Module]]:
        """Those whose modules are alive. A sampled step asks often, so there is no Python loop."""
        layers = self.layers
        found: list[Any] = list(map(call, map(_module_of, layers)))
        is_alive = list(map(is_not, found, repeat(None)))
        if all(is_alive):
            return layers, found
        return list(compress(layers, is_alive)), list(compress(found, is_alive))

    def _outlined(self) -> list[int]:
        present = self._present()[1]
        tables = filter(None, map(modules.children, present))
        return [len(present), *map(id, chain.from_iterable(table.values() for table in tables))]


def members_of(model: object) -> Mapping[str, nn.Module]:
    models: Mapping[Any, Any] = model if isinstance(model, Mapping) else {"": model}
    if not models:
        raise ValueError("`model` is an empty dict")
    for name, member in models.items():
        if not isinstance(name, str):
            raise TypeError(f"the keys of `model` must be strings, not {name!r}")
        if not isinstance(member, nn.Module):
            raise TypeError(
                f"`model` must be a torch.nn.Module or a dict of them, not {type(member).__name__}"
            )
    return models


def _grow(roots: Mapping[str, nn.Module], known: Mapping[str, Layer]) -> list[Layer]:
    """A known layer stays, if its module still stands in the same place."""
    found: dict[int, Layer] = {}

    def visit(name: str, module: nn.Module, parent: Layer | None, is_block: bool) -> Layer | None:
        module = unwrapped(module)
        if id(module) in found:
            return None
        layer = known.get(name)
        if layer is None or layer.module() is not module or layer.parent is not parent:
            layer = Layer(name, module, parent, is_block)
        found[id(module)] = layer
        holds_blocks = isinstance(module, nn.ModuleList | nn.Sequential)
        members = {key: each for key, each in modules.children(module).items() if each is not None}
        children = [
            child
            for key, member in members.items()
            if (child := visit(f"{name}.{key}" if name else key, member, layer, holds_blocks))
        ]
        if layer is not known.get(name) or children != layer.children:
            layer.children, layer.has_run = children, False
            layer.is_atomic = _is_atomic(module, list(members.values()))
        return layer

    for name, root in roots.items():
        visit(name, root, None, False)
    return list(found.values())


def _is_atomic(module: nn.Module, children: list[nn.Module]) -> bool | None:
    if isinstance(module, nn.MultiheadAttention) or all(map(_is_parametrization, children)):
        return True
    return False if isinstance(module, nn.Sequential) else None


def unwrapped(module: nn.Module) -> nn.Module:
    inner = module._proxied if isinstance(module, Proxy) else modules.wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def _is_parametrization(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict) and any(
        isinstance(member, ParametrizationList) for member in module.values()
    )


def _signature(module: nn.Module) -> tuple[tuple[str, ...], str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (ValueError, AttributeError, RuntimeError):  # TorchScript methods have none.
        return (), "args"
    rest = [p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL]
    return tuple(p.name for p in parameters if p.kind in _POSITIONAL), rest[0] if rest else "args"
