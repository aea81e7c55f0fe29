"""The watched modules, under the names that they have without wrappers."""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, jit, nn
from torch.nn.utils.parametrize import ParametrizationList

from layerwatch._hooks.roles import role_of
from layerwatch._hooks.walk import Named, named_inputs, named_outputs
from layerwatch_proto.messages import RECORD_KINDS, RecordKind

# The one child that each wrapper holds: torch.compile, FSDP and checkpointing.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FLAT_MARKS = frozenset({"_fsdp_flattened", "ds_id"})
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Proxy:
    """Stands for a module, without being one."""

    _proxied: Any


@dataclass(eq=False, frozen=True)
class Site:
    """One kind of tensor at one layer."""

    layer: "Layer"
    kind: RecordKind


class Layer:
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
        self.is_block = is_block
        self.children: list[Layer] = []
        self.sites = {kind: Site(self, kind) for kind in RECORD_KINDS}
        self.argument_names, self.rest_name = _signature(module)
        # Parametrizations compute a weight. They are not part of the flow of activations.
        self.computes_weight: bool = _is_parametrization(module) or bool(
            parent and parent.computes_weight
        )
        self.is_callable = (
            "forward" in vars(module) or type(module).forward is not nn.Module.forward
        ) and not self.computes_weight
        # Whether it never calls its children. None until its first call shows that.
        self.is_atomic: bool | None = None
        self.is_inside_unit = False
        self.has_run = False
        self.output_names: dict[str, str] = {}

    @property
    def is_scripted(self) -> bool:
        return issubclass(self.module_type, jit.ScriptModule)

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
        return named_inputs(self.argument_names, self.rest_name, args, kwargs)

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
            inner.is_callable, inner.is_inside_unit = False, True

    def own_parameters(self) -> Named:
        """Read afresh, since FSDP, lazy modules and `to` replace them; and with no side effects."""
        module = self.module()
        if module is None:
            return []
        return [(name, value) for name, value in module._parameters.items() if value is not None]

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
    layer: Layer
    name: str
    parameter: Tensor


def is_flat(parameter: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed holds its values elsewhere."""
    return not _FLAT_MARKS.isdisjoint(vars(parameter))


def any_flat(parameters: Iterable[Tensor]) -> bool:
    return not all(map(_FLAT_MARKS.isdisjoint, map(vars, parameters)))


def find_layers(model: object) -> list[Layer]:
    """Every module of a model, or of a dict of models, in the order of `named_modules`."""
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
    layers: dict[int, Layer] = {}
    for name, member in models.items():
        _visit(name, member, None, False, layers)
    return list(layers.values())


def _visit(
    name: str, module: nn.Module, parent: Layer | None, is_block: bool, layers: dict[int, Layer]
) -> None:
    module = unwrapped(module)
    if id(module) in layers:
        return
    layer = layers[id(module)] = Layer(name, module, parent, is_block)
    if parent:
        parent.children.append(layer)
    holds_blocks = isinstance(module, nn.ModuleList | nn.Sequential)
    children = {key: child for key, child in module._modules.items() if child is not None}
    for key, child in children.items():
        _visit(f"{name}.{key}" if name else key, child, layer, holds_blocks, layers)
    if isinstance(module, nn.MultiheadAttention) or all(
        map(_is_parametrization, children.values())
    ):
        layer.is_atomic = True
    elif isinstance(module, nn.Sequential):
        layer.is_atomic = False


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, Proxy):
        return unwrapped(module._proxied)
    for key in ("module",) if isinstance(module, _PARALLEL) else _WRAPPED:
        if key in module._modules and (inner := module._modules[key]) is not None:
            return unwrapped(inner)
    return module


def _is_parametrization(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict) and any(
        isinstance(member, ParametrizationList) for member in module.values()
    )


def _signature(module: nn.Module) -> tuple[tuple[str, ...], str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (ValueError, AttributeError):  # TorchScript methods have none.
        return (), "args"
    rest = [p.name for p in parameters if p.kind is inspect.Parameter.VAR_POSITIONAL]
    return tuple(p.name for p in parameters if p.kind in _POSITIONAL), rest[0] if rest else "args"
